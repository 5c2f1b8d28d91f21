//! Groups the paths that a manifest's mounts match into units, reading directories only.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, FileType};

use crate::files::{Tree, entries, found};
use crate::manifest::{Part, PartKind};

/// Names that agbox gives to files it has not finished writing.
pub const STAGING_PREFIX: &str = ".agbox-";

/// For a directory that a box wrote. The user's own may be any size.
pub const MAX_DIRECTORY_ENTRIES: usize = 100_000;
const MAX_STRAYS: usize = 100;

/// One path that a mount matched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub path: String,
    /// The index of its `[[mount]]`.
    pub part: usize,
    /// It is a file or directory as the mount says, rather than a link or a special file.
    pub regular: bool,
}

/// What moves together: a conversation with all its parts, or one path that belongs to none.
#[derive(Clone, Debug, Default)]
pub struct Unit {
    pub items: Vec<Item>,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// By conversation id, or by path for what has no id. Only a path contains `/`.
    pub units: BTreeMap<String, Unit>,
    /// The first few paths in the mounted directories that no mount describes.
    pub strays: Vec<String>,
    /// Directories of a box that could not be read, with the cause.
    pub unreadable: Vec<(String, String)>,
}

impl Unit {
    pub fn is_conversation(key: &str) -> bool {
        !key.contains('/')
    }

    /// The file that names the conversation's workspace; of several, the manifest's first.
    pub fn main(&self, parts: &[Part]) -> Option<&Item> {
        self.mains(parts).min_by_key(|item| (item.part, &item.path))
    }

    pub fn mains<'a>(&'a self, parts: &[Part]) -> impl Iterator<Item = &'a Item> {
        self.items.iter().filter(|item| item.regular && parts[item.part].main)
    }
}

impl Item {
    /// What is at `path` now, if anything.
    pub fn probe(tree: &Tree, parts: &[Part], part: usize, path: String) -> Result<Option<Self>> {
        let metadata =
            tree.metadata(&path).with_context(|| format!("cannot read {}", tree.path(&path)))?;
        Ok(metadata.map(|metadata| Self {
            regular: is_regular(&parts[part], metadata.file_type()),
            path,
            part,
        }))
    }
}

fn is_regular(part: &Part, file_type: FileType) -> bool {
    match part.kind {
        PartKind::Directory => file_type.is_dir(),
        _ => file_type.is_file(),
    }
}

impl Listing {
    /// Lists the mounts that `wanted` accepts.
    pub fn read(tree: &Tree, parts: &[Part], wanted: impl Fn(&Part) -> bool) -> Result<Self> {
        let mut by_top = BTreeMap::<&str, Vec<usize>>::new();
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| wanted(part)) {
            by_top.entry(part.path.top()).or_default().push(index);
        }
        let mut listing = Self::default();
        let mut matches = Vec::new();
        for (top, candidates) in by_top {
            let before = matches.len();
            let mut reader = Reader { tree, parts, listing: &mut listing, matches: &mut matches };
            let read = found(tree.dir(top)).and_then(|dir| match dir {
                Some(dir) => reader.read(&dir, top, 1, &candidates),
                None => Ok(()),
            });
            match read {
                Err(error) if !tree.is_user_store() => {
                    matches.truncate(before);
                    listing.unreadable.push((top.to_owned(), error.to_string()));
                }
                read => read.with_context(|| format!("cannot list {}", tree.path(top)))?,
            }
        }
        for (key, item) in matches {
            listing.units.entry(key).or_default().items.push(item);
        }
        Ok(listing)
    }
}

struct Reader<'a> {
    tree: &'a Tree,
    parts: &'a [Part],
    listing: &'a mut Listing,
    matches: &'a mut Vec<(String, Item)>,
}

impl Reader<'_> {
    fn read(
        &mut self,
        dir: &Dir,
        at: &str,
        level: usize,
        candidates: &[usize],
    ) -> std::io::Result<()> {
        let before = self.matches.len();
        for entry in entries(dir)? {
            let (name, file_type) = entry?;
            if self.matches.len() - before > MAX_DIRECTORY_ENTRIES && !self.tree.is_user_store() {
                let cause = format!("it has more than {MAX_DIRECTORY_ENTRIES} entries");
                return Err(std::io::Error::other(cause));
            }
            let path = [at, "/", &name].concat();
            if name.starts_with(STAGING_PREFIX) {
                continue;
            }
            let fits = |index: &usize| self.parts[*index].path.match_name(level, &name).is_some();
            let ends_here = |index: &usize| self.parts[*index].path.depth() == level + 1;
            let whole = || candidates.iter().copied().filter(ends_here).filter(fits);
            if let Some(part) = whole()
                .find(|part| is_regular(&self.parts[*part], file_type))
                .or_else(|| whole().next())
            {
                let id = self.parts[part].path.match_start(&path).and_then(|found| found.id);
                let key = id.unwrap_or(&path).to_owned();
                let regular = is_regular(&self.parts[part], file_type);
                self.matches.push((key, Item { path, part, regular }));
                continue;
            }
            let deeper: Vec<usize> = candidates.iter().copied().filter(fits).collect();
            if file_type.is_dir() && !deeper.is_empty() {
                if let Some(child) = found(dir.open_dir_nofollow(&name))? {
                    self.read(&child, &path, level + 1, &deeper)?;
                }
            } else if self.listing.strays.len() < MAX_STRAYS && !self.is_sidecar(&path, candidates)
            {
                self.listing.strays.push(path);
            }
        }
        Ok(())
    }

    fn is_sidecar(&self, path: &str, candidates: &[usize]) -> bool {
        let mut databases = candidates.iter().map(|index| &self.parts[*index]);
        super::database::without_sidecar_suffix(path).is_some_and(|database| {
            databases.any(|part| {
                part.kind == PartKind::Sqlite && part.path.match_start(database).is_some()
            })
        })
    }
}
