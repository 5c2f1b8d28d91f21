//! A directory tree whose links are never followed and whose devices and FIFOs are never opened.

use std::fs::File;
use std::io::{self, Read};

use camino::{Utf8Path, Utf8PathBuf};
use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::ambient_authority;
use cap_std::fs::{Dir, DirBuilder, DirBuilderExt, Metadata, MetadataExt};
use cap_std::fs::{OpenOptions, OpenOptionsExt};

use super::{Stamp, Unsynced, found};

/// Ends the name of something that agbox moved out of the way.
pub const SET_ASIDE: &str = "set-aside-by-agbox";

#[derive(Clone, Debug)]
pub struct Tree {
    /// Trusted, and resolved like any path.
    root: Utf8PathBuf,
    /// Untrusted names between the root and the tree.
    prefix: String,
    /// The user's store: its top directories may be the user's own links. Anything deeper may
    /// have been made by an agent, and a link there could lead to a key.
    user_store: bool,
}

impl Tree {
    pub fn user_store(root: &Utf8Path) -> Self {
        Self { root: root.to_owned(), prefix: String::new(), user_store: true }
    }

    /// The tree at `prefix` below `root`, all of which a box can write.
    pub fn untrusted(root: &Utf8Path, prefix: &str) -> Self {
        Self { root: root.to_owned(), prefix: prefix.to_owned(), user_store: false }
    }

    pub fn is_user_store(&self) -> bool {
        self.user_store
    }

    /// The whole path. For an untrusted tree it is fit for messages only.
    pub fn path(&self, relative: &str) -> Utf8PathBuf {
        self.root.iter().chain(names(&self.prefix)).chain(names(relative)).collect()
    }

    pub fn dir(&self, relative: &str) -> io::Result<Dir> {
        let (start, mut rest) = self.start(relative);
        let dir = Dir::open_ambient_dir(start, ambient_authority())?;
        rest.try_fold(dir, |dir, name| dir.open_dir_nofollow(name))
    }

    /// Opens a directory, first making what is missing. In an untrusted tree a link or a file in the
    /// way is set aside. The user's directories that gained an entry are added to `unsynced`.
    pub fn make_dir(&self, relative: &str, unsynced: &mut Unsynced) -> io::Result<Dir> {
        let (start, rest) = self.start(relative);
        let existing = start.ancestors().find(|dir| dir.exists()).unwrap_or(&start);
        let mut dir = Dir::open_ambient_dir(existing, ambient_authority())?;
        for name in names(&start.as_str()[existing.as_str().len()..]).chain(rest) {
            if let Ok(child) = dir.open_dir_nofollow(name) {
                dir = child;
                continue;
            }
            match found(dir.symlink_metadata(name))? {
                Some(other) if !other.is_dir() && !self.user_store => {
                    dir.rename(name, &dir, format!("{name}.{SET_ASIDE}"))?
                }
                Some(other) if !other.is_dir() => {
                    let cause = format!("`{name}` is a link or a file, not a directory");
                    return Err(io::Error::other(cause));
                }
                _ => {}
            }
            match dir.create_dir_with(name, DirBuilder::new().mode(0o700)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ if self.user_store => unsynced.add_dir(&dir)?,
                _ => {}
            }
            dir = dir.open_dir_nofollow(name)?;
        }
        Ok(dir)
    }

    fn start<'a>(&'a self, relative: &'a str) -> (Utf8PathBuf, impl Iterator<Item = &'a str>) {
        let mut rest = names(&self.prefix).chain(names(relative));
        let top = if self.user_store { rest.next() } else { None };
        (top.map_or(self.root.clone(), |top| self.root.join(top)), rest)
    }

    pub fn open(&self, relative: &str) -> io::Result<File> {
        self.open_with(relative, OpenOptions::new().read(true))
    }

    /// Opens a regular file; one that `options` create is private.
    pub fn open_with(&self, relative: &str, options: &mut OpenOptions) -> io::Result<File> {
        let (parent, name) = split(relative);
        let dir = self.dir(parent)?;
        let irregular = || io::Error::other("it is a link, a directory or a special file");
        if found(dir.symlink_metadata(name))?.is_some_and(|metadata| !metadata.is_file()) {
            return Err(irregular());
        }
        // It can be swapped meanwhile, so neither follow nor block, and look again.
        options.follow(FollowSymlinks::No).nonblock(true).mode(0o600);
        let file = dir.open_with(name, options)?.into_std();
        if file.metadata()?.is_file() { Ok(file) } else { Err(irregular()) }
    }

    /// A whole file of at most `limit` bytes, or `None` when it is missing.
    pub fn read(&self, relative: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = found(self.open(relative))? else { return Ok(None) };
        if file.metadata()?.len() > limit {
            return Err(io::Error::other(format!("it is over the limit of {} MiB", limit >> 20)));
        }
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// What is at a path, itself not followed.
    pub fn metadata(&self, relative: &str) -> io::Result<Option<Metadata>> {
        let (parent, name) = split(relative);
        found(self.dir(parent).and_then(|dir| dir.symlink_metadata(name)))
    }

    /// Removes a file, link or whole directory, if it is there.
    pub fn remove(&self, relative: &str) -> io::Result<()> {
        let (parent, name) = split(relative);
        match self.metadata(relative)? {
            Some(metadata) if metadata.is_dir() => self.dir(parent)?.remove_dir_all(name),
            Some(_) => self.dir(parent)?.remove_file(name),
            None => Ok(()),
        }
    }
}

fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !name.is_empty())
}

/// The directory and the last name of a relative path.
pub fn split(relative: &str) -> (&str, &str) {
    relative.rsplit_once('/').unwrap_or(("", relative))
}

pub fn stamp_of(metadata: &Metadata) -> Stamp {
    Stamp::new(metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::testing::{scratch, write};

    #[test]
    fn links_are_not_followed_even_inside_the_tree() {
        let root = scratch();
        write(&root.path.join("real/token"), "secret");
        symlink("real/token", root.path.join("file")).unwrap();
        symlink("real", root.path.join("dir")).unwrap();
        let tree = Tree::untrusted(&root.path, "");
        assert!(tree.open("real/token").is_ok());
        assert!(tree.open("file").is_err());
        assert!(tree.open("dir/token").is_err());
    }

    #[test]
    fn only_the_top_of_the_users_store_may_be_a_link() {
        let root = scratch();
        write(&root.path.join("real/a/file"), "x");
        symlink(root.path.join("real"), root.path.join("top")).unwrap();
        symlink("a", root.path.join("real/b")).unwrap();
        let tree = Tree::user_store(&root.path);
        assert!(tree.open("top/a/file").is_ok());
        assert!(tree.open("top/b/file").is_err());
    }
}
