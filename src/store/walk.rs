//! Finds the files of one unit with their stamps, within the limits on size, count and depth.

use std::collections::BTreeMap;
use std::io;

use cap_std::fs::Dir;
use rustix::io::Errno;

use super::{Item, Unit, database};
use crate::files::{Entries, Revision, Sight, Stamp, Tree, found, split, stamp_in};
use crate::manifest::{Part, PartKind};

pub const MAX_FILE_BYTES: u64 = 8 << 30;
const MAX_PART_BYTES: u64 = 16 << 30;
const MAX_PART_ENTRIES: usize = 50_000;
const MAX_DEPTH: usize = 40;
const MAX_OPEN_PARENTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileEntry {
    /// For a database this covers its write-ahead log.
    pub stamp: Stamp,
    pub part: usize,
}

#[derive(Clone, Debug, Default)]
pub struct UnitFiles {
    pub files: BTreeMap<String, FileEntry>,
    /// Each as it was before it was listed, and after its parent.
    pub dirs: Vec<(String, Revision)>,
    /// Links and special files, which never cross.
    pub special: Vec<String>,
    /// Files that the manifest excludes as code.
    pub excluded: Vec<String>,
    /// Paths that are past a limit or cannot be read, with the cause.
    pub refused: Vec<(String, String)>,
}

impl UnitFiles {
    /// Whether `path` may exist although `files` does not have it.
    pub fn hides(&self, path: &str) -> bool {
        let covers = |refused: &str| camino::Utf8Path::new(path).starts_with(refused);
        self.refused.iter().any(|(refused, _)| covers(refused))
    }

    /// Forgets what was found below `item`, which could not be read to its end.
    fn refuse_whole(&mut self, item: &str, error: &io::Error) {
        let is_elsewhere = |path: &String| !camino::Utf8Path::new(path).starts_with(item);
        self.files.retain(|path, _| is_elsewhere(path));
        self.special.retain(is_elsewhere);
        self.excluded.retain(is_elsewhere);
        self.refused.retain(|(path, _)| is_elsewhere(path));
        self.refused.push((item.to_owned(), error.to_string()));
    }
}

/// Keeps the parents of items open, as thousands of units share a few.
pub struct Walker<'a> {
    tree: &'a Tree,
    parts: &'a [Part],
    parents: Vec<(String, Dir)>,
}

impl<'a> Walker<'a> {
    pub fn new(tree: &'a Tree, parts: &'a [Part]) -> Self {
        Self { tree, parts, parents: Vec::new() }
    }

    pub fn files(&mut self, unit: &Unit) -> UnitFiles {
        let mut all = UnitFiles::default();
        for item in &unit.items {
            if let Err(error) = found(self.add_item(item, &mut all)) {
                all.refuse_whole(&item.path, &error);
            }
        }
        all
    }

    /// The stamp of an item that is one file, or `None` when no regular file is there.
    pub fn stamp(&mut self, item: &Item) -> io::Result<Option<Stamp>> {
        let is_database = self.parts[item.part].kind == PartKind::Sqlite;
        let (parent, name) = split(&item.path);
        let Some(dir) = found(self.parent(parent))? else { return Ok(None) };
        let stamp = |name: &str| stamp_in(dir, name);
        match stamp(name)? {
            Some(own) if is_database => Ok(Some(own.with_log(stamp(&database::log_of(name))?))),
            own => Ok(own),
        }
    }

    pub(super) fn parts(&self) -> &'a [Part] {
        self.parts
    }

    /// `path` is the item's own, or lies below it.
    pub(super) fn revision_below(&mut self, item: &Item, path: &str) -> Option<Revision> {
        self.look_below(item, path).ok()?.revision()
    }

    pub(super) fn stamp_below(&mut self, item: &Item, path: &str) -> Option<Stamp> {
        if path == item.path {
            self.stamp(item).ok()?
        } else {
            self.look_below(item, path).ok()?.stamp()
        }
    }

    pub(super) fn is_absent(&mut self, item: &Item) -> bool {
        found(self.look_below(item, &item.path)).is_ok_and(|sight| sight.is_none())
    }

    fn look_below(&mut self, item: &Item, path: &str) -> io::Result<Sight> {
        let parent = split(&item.path).0;
        Sight::below(self.parent(parent)?, &path[parent.len() + 1..])
    }

    fn parent(&mut self, path: &str) -> io::Result<&Dir> {
        if let Some(at) = self.parents.iter().position(|(open, _)| open == path) {
            return Ok(&self.parents[at].1);
        }
        if self.parents.len() >= MAX_OPEN_PARENTS {
            self.parents.clear();
        }
        self.parents.push((path.to_owned(), self.tree.dir(path)?));
        Ok(&self.parents[self.parents.len() - 1].1)
    }

    fn add_item(&mut self, item: &Item, out: &mut UnitFiles) -> io::Result<()> {
        let part = &self.parts[item.part];
        let mut walk = Walk { item, part, out, entries: 0, bytes: 0 };
        if !item.regular {
            walk.out.special.push(item.path.clone());
        } else if part.kind == PartKind::Directory {
            let (parent, name) = split(&item.path);
            match Entries::of(self.parent(parent)?, name) {
                // An item can be older than this look, or only presumed.
                Err(error) if is_no_directory(&error) => walk.out.special.push(item.path.clone()),
                entries => walk.descend(entries?, &item.path, 1)?,
            }
        } else if let Some(stamp) = self.stamp(item)? {
            walk.add_file(item.path.clone(), stamp)?;
        }
        Ok(())
    }
}

/// Systems differ in what they say of a link.
fn is_no_directory(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOTDIR | Errno::LOOP))
}

struct Walk<'a> {
    item: &'a Item,
    part: &'a Part,
    out: &'a mut UnitFiles,
    entries: usize,
    bytes: u64,
}

impl Walk<'_> {
    fn descend(&mut self, mut entries: Entries, at: &str, depth: usize) -> io::Result<()> {
        self.out.dirs.push((at.to_owned(), entries.revision()?));
        while let Some(entry) = entries.next() {
            let (name, file_type) = entry?;
            self.entries += 1;
            if self.entries > MAX_PART_ENTRIES {
                return Err(io::Error::other(format!(
                    "it has more than {MAX_PART_ENTRIES} entries"
                )));
            }
            let path = [at, "/", &name].concat();
            if self.is_excluded(&path) {
                self.out.excluded.push(path);
            } else if file_type.is_dir() && depth >= MAX_DEPTH {
                self.out
                    .refused
                    .push((path, format!("it is more than {MAX_DEPTH} directories deep")));
            } else if file_type.is_dir() {
                if let Some(child) = found(Entries::of(entries.dir()?, &name))? {
                    self.descend(child, &path, depth + 1)?;
                }
            } else if !file_type.is_file() {
                self.out.special.push(path);
            } else if let Some(stamp) = stamp_in(entries.dir()?, &name)? {
                self.add_file(path, stamp)?;
            }
        }
        Ok(())
    }

    fn is_excluded(&self, path: &str) -> bool {
        // In lower case, because a file system that ignores case reads `.GIT/Config` too.
        let below = || path[self.item.path.len() + 1..].to_lowercase();
        !self.part.exclude.is_empty() && {
            let below = below();
            self.part.exclude.iter().any(|glob| fast_glob::glob_match(glob, &below))
        }
    }

    fn add_file(&mut self, path: String, stamp: Stamp) -> io::Result<()> {
        if stamp.size > MAX_FILE_BYTES {
            self.out.refused.push((path, format!("it is over {} GiB", MAX_FILE_BYTES >> 30)));
            return Ok(());
        }
        self.bytes += stamp.size;
        if self.bytes > MAX_PART_BYTES {
            return Err(io::Error::other(format!("it holds over {} GiB", MAX_PART_BYTES >> 30)));
        }
        self.out.files.insert(path, FileEntry { stamp, part: self.item.part });
        Ok(())
    }
}
