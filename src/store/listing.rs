//! Groups the paths that a manifest's mounts match into units, reading directories only.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use rayon::prelude::*;
use rustix::fs::FileType;

use crate::files::{Entries, Tree, entries, found};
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
    /// Sorted by conversation id, or by path for what has no id. Only a path contains `/`.
    pub units: IndexMap<String, Unit, foldhash::fast::RandomState>,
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
            regular: is_regular(&parts[part], metadata.is_dir(), metadata.is_file()),
            path,
            part,
        }))
    }
}

fn is_regular(part: &Part, is_dir: bool, is_file: bool) -> bool {
    if part.kind == PartKind::Directory { is_dir } else { is_file }
}

impl Listing {
    /// Lists the mounts that `wanted` accepts.
    pub fn read<'p>(
        tree: &Tree,
        parts: &'p [Part],
        wanted: impl Fn(&Part) -> bool,
    ) -> Result<Self> {
        let mut by_top = BTreeMap::<&str, Vec<usize>>::new();
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| wanted(part)) {
            by_top.entry(part.path.top()).or_default().push(index);
        }
        let read_top = |(top, candidates): (&'p str, Vec<usize>)| {
            let mut reader = Reader { tree, parts, matches: Vec::new(), strays: Vec::new() };
            let read = found(tree.dir(top)).and_then(|dir| match dir {
                Some(dir) => reader.read(entries(dir)?, top, 1, &candidates),
                None => Ok(()),
            });
            (top, read.map(|()| reader))
        };
        let tops: Vec<_> = by_top.into_par_iter().map(read_top).collect();
        let mut listing = Self::default();
        for (top, read) in tops {
            match read {
                Err(error) if !tree.is_user_store() => {
                    listing.unreadable.push((top.to_owned(), error.to_string()));
                }
                read => {
                    listing.add(read.with_context(|| format!("cannot list {}", tree.path(top)))?)
                }
            }
        }
        listing.units.sort_unstable_keys();
        listing.strays.truncate(MAX_STRAYS);
        Ok(listing)
    }

    fn add(&mut self, Reader { matches, strays, .. }: Reader<'_>) {
        self.strays.extend(strays);
        self.units.reserve(matches.len().saturating_sub(self.units.len()));
        for (key, item) in matches {
            let key = &item.path[key];
            match self.units.get_mut(key) {
                Some(unit) => unit.items.push(item),
                None => drop(self.units.insert(key.to_owned(), Unit { items: vec![item] })),
            }
        }
    }
}

/// Reads one of the directories at the top of a store.
struct Reader<'a> {
    tree: &'a Tree,
    parts: &'a [Part],
    /// Each with the part of its path that is its unit's key.
    matches: Vec<(Range<usize>, Item)>,
    strays: Vec<String>,
}

impl Reader<'_> {
    fn read(
        &mut self,
        mut entries: Entries,
        at: &str,
        level: usize,
        candidates: &[usize],
    ) -> std::io::Result<()> {
        let before = self.matches.len();
        while let Some(entry) = entries.next() {
            let (name, file_type) = entry?;
            if self.matches.len() - before > MAX_DIRECTORY_ENTRIES && !self.tree.is_user_store() {
                let cause = format!("it has more than {MAX_DIRECTORY_ENTRIES} entries");
                return Err(std::io::Error::other(cause));
            }
            if name.starts_with(STAGING_PREFIX) {
                continue;
            }
            let path = [at, "/", &name].concat();
            if let Some((key, part, regular)) =
                self.whole_match(&path, level, file_type, candidates)
            {
                self.matches.push((key, Item { path, part, regular }));
                continue;
            }
            let fits = |index: &usize| self.parts[*index].path.match_name(level, &name).is_some();
            let deeper: Vec<usize> = candidates.iter().copied().filter(fits).collect();
            if file_type.is_dir() && !deeper.is_empty() {
                if let Some(child) = found(Entries::of(entries.dir()?, &name))? {
                    self.read(child, &path, level + 1, &deeper)?;
                }
            } else if self.strays.len() < MAX_STRAYS && !self.is_sidecar(&path, candidates) {
                self.strays.push(path);
            }
        }
        Ok(())
    }

    /// The key, the mount and whether the type suits it. Of several mounts, the first that it suits.
    fn whole_match(
        &self,
        path: &str,
        level: usize,
        file_type: FileType,
        candidates: &[usize],
    ) -> Option<(Range<usize>, usize, bool)> {
        let mut whole = candidates.iter().filter_map(|&index| {
            let part = &self.parts[index];
            let found = (part.path.depth() == level + 1).then(|| part.path.match_start(path))??;
            let key = found.id.unwrap_or(path);
            let start = key.as_ptr().addr() - path.as_ptr().addr();
            Some((
                start..start + key.len(),
                index,
                is_regular(part, file_type.is_dir(), file_type.is_file()),
            ))
        });
        let first = whole.next()?;
        Some(if first.2 { first } else { whole.find(|other| other.2).unwrap_or(first) })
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
