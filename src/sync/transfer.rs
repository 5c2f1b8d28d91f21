//! Copies the files of a unit from one side to the other in two steps: stage them all, then land
//! them. Nothing at the destination changes before the second.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use camino::{Utf8Path, Utf8PathBuf};

use super::compare::is_log;
use super::side::{Side, put};
use crate::files::{
    Digest, Stamp, Tree, Unsynced, copy, digest, fresh_private_file, stamp_of, write_step,
};
use crate::manifest::{Part, PartKind};
use crate::store::database::{self, InUse};

/// A consistent copy of one file, ready to land.
pub struct Staged<'a> {
    pub path: String,
    pub part: &'a Part,
    pub copy: Utf8PathBuf,
    pub digest: Digest,
    pub inode: u64,
    pub source_stamp: Stamp,
    /// The copy's own, which the destination will have.
    pub stamp: Stamp,
    /// The destination's when it was compared. It does not land on anything else.
    pub replaces: Option<Stamp>,
    /// The destination is the start of the copy, so nothing of it is lost.
    pub extends: bool,
}

/// The destination changed after it was compared.
#[derive(Debug)]
pub struct Overtaken;

impl std::fmt::Display for Overtaken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it changed while agbox was working")
    }
}

impl std::error::Error for Overtaken {}

pub fn stamp(tree: &Tree, path: &str, part: &Part) -> Result<Option<Stamp>> {
    Ok(match (tree.metadata(path)?, part.kind) {
        (Some(metadata), _) if !metadata.is_file() => None,
        (Some(_), PartKind::Sqlite) => database::stamp(tree, path)?,
        (metadata, _) => metadata.as_ref().map(stamp_of),
    })
}

/// Copies a file, complete and with its time, and returns the stamp that the original had.
pub fn copy_consistently(
    from: &Tree,
    path: &str,
    kind: PartKind,
    target: &Utf8Path,
) -> Result<(Stamp, File)> {
    let (stamp, mut file) = if kind == PartKind::Sqlite {
        (database::snapshot(from, path, target)?, File::open(target)?)
    } else {
        let source = from.open(path)?;
        let before = Stamp::of(&source.metadata()?);
        ensure!(
            before.size <= crate::store::MAX_FILE_BYTES,
            "it is over the limit on a file's size"
        );
        let file = fresh_private_file(target)?;
        copy(&source, &file)?;
        ensure!(Stamp::of(&source.metadata()?) == before, InUse);
        (before, file)
    };
    file.rewind()?;
    // A time in the future would outrank every real conversation in a harness's clean-up.
    file.set_modified(stamp.time().min(std::time::SystemTime::now()))?;
    Ok((stamp, file))
}

impl<'a> Staged<'a> {
    pub fn new(
        from: &Tree,
        to: &Side,
        path: &str,
        part: &'a Part,
        replaces: Option<Stamp>,
        unsynced: &mut Unsynced,
    ) -> Result<Self> {
        let mut stage = || {
            let copy = to.staging_path(path, unsynced)?;
            let (source_stamp, mut file) = copy_consistently(from, path, part.kind, &copy)?;
            write_step();
            let metadata = file.metadata()?;
            let extends = match replaces {
                Some(old) if part.kind != PartKind::Sqlite && old.size <= metadata.len() => {
                    digest((&file).take(old.size))? == digest(to.tree.open(path)?)?
                }
                _ => false,
            };
            file.rewind()?;
            let (digest, inode, stamp) = (digest(&file)?, metadata.ino(), Stamp::of(&metadata));
            let staged = Self {
                path: path.to_owned(),
                part,
                copy,
                digest,
                inode,
                source_stamp,
                stamp,
                replaces,
                extends,
            };
            if to.is_host() && !staged.is_appended() {
                unsynced.add(file)?;
            }
            anyhow::Ok(staged)
        };
        stage().with_context(|| format!("cannot copy {path} to {}", to.tree.path("")))
    }

    /// A log that grew is appended to in place, as a harness may have it open.
    pub fn is_appended(&self) -> bool {
        self.extends && is_log(self.part, &self.path)
    }

    pub fn is_destination_unchanged(&self, to: &Side) -> Result<bool> {
        Ok(stamp(&to.tree, &self.path, self.part)? == self.replaces)
    }

    fn land(&self, to: &Side, unsynced: &mut Unsynced) -> Result<()> {
        let Some(old) = self.replaces.filter(|_| self.is_appended()) else {
            return put(
                &to.tree,
                &self.copy,
                &self.path,
                self.part.kind == PartKind::Sqlite,
                unsynced,
            );
        };
        let mut rest = File::open(&self.copy)?;
        rest.seek(SeekFrom::Start(old.size))?;
        let mut destination = to.open_to_append(&self.path)?;
        write_step();
        std::io::copy(&mut rest, &mut destination)?;
        write_step();
        destination.set_modified(self.stamp.time())?;
        if to.is_host() {
            unsynced.add(destination)?;
        }
        Ok(())
    }

    /// Reads the destination back. A harness may have added to it already.
    pub fn verify(&self, to: &Side) -> Result<()> {
        let arrived = digest(to.tree.open(&self.path)?.take(self.stamp.size))?;
        ensure!(
            arrived == self.digest,
            "{} does not hold what was written",
            to.tree.path(&self.path)
        );
        Ok(())
    }
}

/// Lands a unit's files with the main one last, so that a harness never lists half a conversation.
pub fn land(files: &[Staged<'_>], to: &Side, unsynced: &mut Unsynced) -> Result<()> {
    for file in files {
        if !file.is_destination_unchanged(to)? {
            bail!(Overtaken);
        }
    }
    let (main, others): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.part.main);
    others.into_iter().chain(main).try_for_each(|file| {
        file.land(to, unsynced)
            .with_context(|| format!("cannot write {}", to.tree.path(&file.path)))
    })
}
