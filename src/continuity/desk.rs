//! A workspace's files, read and written without following links.

use std::io::{self, Write};

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};

use crate::environment::Environment;
use crate::error::Hint;
use crate::files::{Digest, Tree, found, split};
use crate::plan::workspace::Workspace;
use crate::store::STAGING_PREFIX;

/// For rules files and the sources of knowledge.
pub const MAX_NOTE_BYTES: u64 = 1 << 20;
pub const PRIVATE: u32 = 0o600;
/// The umask decides.
pub const ORDINARY: u32 = 0o666;

pub struct Desk<'a> {
    pub env: &'a Environment,
    pub workspace: Workspace,
    pub(super) tree: Tree,
}

impl<'a> Desk<'a> {
    pub fn find(env: &'a Environment) -> Result<Self> {
        let workspace = Workspace::find(env)?;
        Ok(Self { env, tree: Tree::untrusted(&workspace.resolved, ""), workspace })
    }

    pub(super) fn key(&self) -> Digest {
        Digest::of(self.workspace.resolved.as_str().as_bytes())
    }

    pub fn path(&self, relative: &str) -> Utf8PathBuf {
        self.workspace.logical.join(relative)
    }

    pub(super) fn read(&self, relative: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        (self.tree.read(relative, limit))
            .with_context(|| format!("cannot read {}", self.path(relative)))
            .hint("agbox follows no link in a workspace: put a plain file there, or move it away")
    }

    /// A rules file, which is often a link to another harness's beside it.
    pub(super) fn rules(&self, name: &str) -> Option<String> {
        let target = self.tree.dir("").and_then(|dir| dir.read_link(name)).ok();
        let name = target.as_ref().and_then(|target| target.to_str()).unwrap_or(name);
        let bytes = self.tree.read(name, MAX_NOTE_BYTES).ok()??;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Opens a directory, making what is missing. A link in the way is an error and stays.
fn make_dir(tree: &Tree, relative: &str) -> io::Result<Dir> {
    let mut names = relative.split('/').filter(|name| !name.is_empty());
    names.try_fold(tree.dir("")?, |dir, name| {
        match found(dir.symlink_metadata(name))? {
            None => dir.create_dir(name)?,
            Some(other) if !other.is_dir() => {
                return Err(io::Error::other(format!("`{name}` is a link or a file")));
            }
            Some(_) => {}
        }
        dir.open_dir_nofollow(name)
    })
}

/// Puts a whole file in place, or nothing.
pub fn put(tree: &Tree, relative: &str, content: &[u8], mode: u32) -> Result<()> {
    let (parent, name) = split(relative);
    let write = || -> io::Result<()> {
        let dir = make_dir(tree, parent)?;
        let staged = format!("{STAGING_PREFIX}{:016x}", fastrand::u64(..));
        let mut file =
            dir.open_with(&staged, OpenOptions::new().write(true).create_new(true).mode(mode))?;
        let written = file.write_all(content).and_then(|()| file.sync_all());
        let placed = written.and_then(|()| dir.rename(&staged, &dir, name));
        placed.inspect_err(|_| drop(dir.remove_file(&staged)))
    };
    write().with_context(|| format!("cannot write {}", tree.path(relative)))
}

/// Adds lines to a file that is someone else's, in its own line endings. `existing` is its content.
pub fn append(tree: &Tree, relative: &str, existing: Option<&[u8]>, lines: &str) -> Result<()> {
    let Some(existing) = existing else { return put(tree, relative, lines.as_bytes(), ORDINARY) };
    let open = if existing.is_empty() || existing.ends_with(b"\n") { "" } else { "\n" };
    let is_crlf = memchr::memmem::find(existing, b"\r\n").is_some();
    let lines = [open, lines].concat().replace('\n', if is_crlf { "\r\n" } else { "\n" });
    let file = tree.open_with(relative, OpenOptions::new().append(true));
    file.and_then(|mut file| file.write_all(lines.as_bytes()))
        .with_context(|| format!("cannot add to {}", tree.path(relative)))
}
