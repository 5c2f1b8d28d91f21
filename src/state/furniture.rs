//! Reads and writes single files of a box home by the path that the box sees, following no link.

use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use camino::Utf8Path;

use super::BoxHome;
use crate::files::{Stamp, Tree, Unsynced, split, stamp_of};

impl BoxHome {
    /// The tree that the box sees at `place`, which lies in the home or in a root.
    pub fn tree(&self, place: &Utf8Path) -> Result<Tree> {
        let (dir, rest) =
            self.locate(place).with_context(|| format!("{place} is outside the box home"))?;
        Ok(Tree::untrusted(&dir, rest))
    }

    fn parent_and_name<'a>(&self, place: &'a Utf8Path) -> Result<(Tree, &'a str)> {
        let (parent, name) = split(place.as_str());
        Ok((self.tree(parent.into())?, name))
    }

    /// The stamp of a regular file.
    pub fn stamp(&self, place: &Utf8Path) -> Option<Stamp> {
        let (tree, name) = self.parent_and_name(place).ok()?;
        tree.metadata(name).ok()?.filter(|metadata| metadata.is_file()).as_ref().map(stamp_of)
    }

    pub fn read(&self, place: &Utf8Path, limit: u64) -> Option<Vec<u8>> {
        let (tree, name) = self.parent_and_name(place).ok()?;
        tree.read(name, limit).ok()?
    }

    /// Puts a private file in place at once, over whatever is there.
    pub fn put(&self, place: &Utf8Path, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let (tree, name) = self.parent_and_name(place)?;
        let staged = self.dir.join("staged-file");
        fill(&crate::files::private_file().truncate(true).open(&staged)?)?;
        let dir = tree.make_dir("", &mut Unsynced::default())?;
        Ok(rustix::fs::renameat(rustix::fs::CWD, staged.as_std_path(), &dir, name)?)
    }

    pub fn remove(&self, place: &Utf8Path) -> Result<()> {
        let (tree, name) = self.parent_and_name(place)?;
        Ok(tree.remove(name)?)
    }
}
