//! One end of a sync. Every write to a host's store goes through here.

mod staging;

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use cap_std::fs::{MetadataExt, OpenOptions};
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};

use self::staging::Staging;
use crate::files::{
    Digest, Stamp, Tree, Unsynced, found, fresh_private_file, private_file, split, write_step,
};
use crate::manifest::Part;
use crate::store::database;

const MAX_LINKS: usize = 40;
const DATABASE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    ToHost,
    ToBox,
}

pub struct Side {
    pub tree: Tree,
    staging: Staging,
}

impl Side {
    /// `writer` tells this writer's unfinished files from those of others.
    pub fn host(store: &Utf8Path, writer: &str) -> Self {
        Self { tree: Tree::user_store(store), staging: Staging::in_store(writer) }
    }

    pub fn boxed(tree: Tree, staging: Utf8PathBuf) -> Self {
        Self { tree, staging: Staging::private(staging) }
    }

    pub fn is_host(&self) -> bool {
        self.tree.is_user_store()
    }

    /// A new name from which a file can be renamed to `path`.
    pub fn staging_path(&self, path: &str, unsynced: &mut Unsynced) -> Result<Utf8PathBuf> {
        self.staging.next_path(&self.tree, path, unsynced)
    }

    pub fn clear_staging(&self) -> io::Result<()> {
        self.staging.clear()
    }

    pub fn sweep_staging(&self, parts: &[Part]) -> io::Result<()> {
        self.staging.sweep(&self.tree, parts)
    }

    /// Opens a file so that each write lands at its end, whoever else is writing.
    pub fn open_to_append(&self, path: &str) -> io::Result<File> {
        self.tree.open_with(path, OpenOptions::new().read(true).append(true))
    }

    /// Folds a host database's log into it, which changes no content. False if it is still open.
    pub fn close_database(&self, path: &str) -> Result<bool> {
        let has_sidecar = || -> io::Result<bool> {
            let exists = |suffix| {
                Ok::<_, io::Error>(self.tree.metadata(&format!("{path}{suffix}"))?.is_some())
            };
            Ok(exists("-wal")? || exists("-journal")?)
        };
        if has_sidecar()? {
            // The last connection to close removes the log, so one that stays has another user.
            let connection = Connection::open_with_flags(
                self.tree.path(path),
                OpenFlags::SQLITE_OPEN_READ_WRITE,
            )?;
            let _ = connection.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(()));
            drop(connection);
            write_step();
        }
        Ok(!has_sidecar()?)
    }

    /// A file that all workspaces share. On the host it may be the user's link, which is kept.
    pub fn shared(&self, path: &str) -> SharedFile<'_> {
        if !self.is_host() {
            return SharedFile { side: self, tree: self.tree.clone(), name: path.to_owned() };
        }
        let next = |path: &Utf8PathBuf| Some(path.parent()?.join(path.read_link_utf8().ok()?));
        let target = std::iter::successors(Some(self.tree.path(path)), next).take(MAX_LINKS).last();
        let target = target.unwrap_or_default();
        let (dir, name) = split(target.as_str());
        SharedFile { side: self, tree: Tree::user_store(dir.into()), name: name.to_owned() }
    }
}

/// Renames a staged file into place. A host database must have been closed first.
pub fn put(
    tree: &Tree,
    staged: &Utf8Path,
    path: &str,
    is_database: bool,
    unsynced: &mut Unsynced,
) -> Result<()> {
    let (parent, name) = split(path);
    let dir = tree.make_dir(parent, unsynced)?;
    let existing = found(dir.symlink_metadata(name))?;
    if let Some(old) = existing.as_ref().filter(|old| old.is_file() && tree.is_user_store()) {
        std::fs::set_permissions(staged, Permissions::from_mode(old.mode() & 0o666))?;
    }
    // A log must never meet another database than its own, so in a box the database goes first.
    if !tree.is_user_store() && existing.is_some_and(|old| is_database || old.is_dir()) {
        tree.remove(path)?;
    }
    if is_database {
        for suffix in database::SIDECAR_SUFFIXES {
            found(dir.remove_file(format!("{name}{suffix}")))?;
        }
    }
    write_step();
    rustix::fs::renameat(rustix::fs::CWD, staged.as_std_path(), &dir, name)?;
    write_step();
    if tree.is_user_store() {
        unsynced.add_dir(&dir)?;
    }
    Ok(())
}

pub struct SharedFile<'a> {
    side: &'a Side,
    pub tree: Tree,
    pub name: String,
}

impl SharedFile<'_> {
    pub fn path(&self) -> Utf8PathBuf {
        self.tree.path(&self.name)
    }

    pub fn stamp(&self) -> io::Result<Option<Stamp>> {
        database::stamp(&self.tree, &self.name)
    }

    pub fn open(&self) -> io::Result<Option<File>> {
        found(self.tree.open(&self.name))
    }

    /// Opens the file for appending, and makes it if need be.
    pub fn open_to_append(&self, unsynced: &mut Unsynced) -> io::Result<File> {
        let dir = self.tree.make_dir(split(&self.name).0, unsynced)?;
        if self.side.is_host() && self.stamp()?.is_none() {
            unsynced.add_dir(&dir)?;
        }
        self.tree.open_with(&self.name, OpenOptions::new().read(true).append(true).create(true))
    }

    /// Replaces the file with what `fill` writes at the path it is given, unless the file no longer
    /// has the stamp `expected`. A crash leaves the old content or the new.
    pub fn replace(
        &self,
        expected: Option<Stamp>,
        fill: impl FnOnce(&Utf8Path) -> Result<()>,
    ) -> Result<bool> {
        let mut unsynced = Unsynced::default();
        self.tree.make_dir(split(&self.name).0, &mut unsynced)?;
        let staged = match self.side.staging.name_in_store() {
            Some(name) => {
                self.path().with_file_name(format!("{name}-{}", Digest::of(self.name.as_bytes())))
            }
            None => self.side.staging_path(&self.name, &mut unsynced)?,
        };
        let install = || {
            fresh_private_file(&staged)?;
            fill(&staged)?;
            if self.side.is_host() {
                unsynced.add(File::open(&staged)?)?;
                unsynced.sync()?;
            }
            if self.stamp()? != expected {
                return Ok(false);
            }
            put(&self.tree, &staged, &self.name, !self.side.is_host(), &mut unsynced)?;
            unsynced.sync()?;
            Ok(true)
        };
        let outcome = install();
        let _ = std::fs::remove_file(&staged);
        outcome
    }

    pub fn replace_with(&self, expected: Option<Stamp>, content: &[u8]) -> Result<bool> {
        self.replace(expected, |staged| Ok(private_file().open(staged)?.write_all(content)?))
    }

    /// Opens the host's own database in place, so that SQLite's locks hold off the harness.
    pub fn open_database(&self) -> Result<Connection> {
        let connection =
            Connection::open_with_flags(self.path(), OpenFlags::SQLITE_OPEN_READ_WRITE)
                .with_context(|| format!("cannot open {}", self.path()))?;
        connection.busy_timeout(DATABASE_PATIENCE)?;
        connection.pragma_update(None, "synchronous", "FULL")?;
        Ok(connection)
    }
}
