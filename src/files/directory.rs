//! Reads directories and stamps with the fewest system calls, as a run does so thousands of times.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};

use super::{Stamp, found};

/// The names in a directory, with their types. A name that is not UTF-8 is spelt approximately and
/// given the unknown type, so that it is treated like a special file.
pub struct Entries(rustix::fs::Dir);

pub fn entries(dir: impl AsFd) -> io::Result<Entries> {
    Entries::of(dir, ".")
}

impl Entries {
    /// Of the directory that is one `name` below `parent`. A link is not followed.
    pub fn of(parent: impl AsFd, name: &str) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = rustix::fs::openat(parent, one_name(name)?, flags, Mode::empty())?;
        Ok(Self(rustix::fs::Dir::new(dir)?))
    }

    pub fn dir(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.0.fd()?)
    }

    pub fn revision(&self) -> io::Result<Revision> {
        Sight(self.0.stat()?).revision().ok_or(io::ErrorKind::NotADirectory.into())
    }

    fn describe(&self, entry: &rustix::fs::DirEntry) -> io::Result<(String, FileType)> {
        let Ok(name) = entry.file_name().to_str() else {
            return Ok((entry.file_name().to_string_lossy().into_owned(), FileType::Unknown));
        };
        let file_type = match entry.file_type() {
            // Some file systems leave the type out of their listings.
            FileType::Unknown => FileType::from_raw_mode(stat(self.dir()?, name)?.st_mode),
            known => known,
        };
        Ok((name.to_owned(), file_type))
    }
}

impl Iterator for Entries {
    type Item = io::Result<(String, FileType)>;

    fn next(&mut self) -> Option<Self::Item> {
        let is_dots = |entry: &rustix::fs::DirEntry| [c".", c".."].contains(&entry.file_name());
        let entry = self.0.find(|entry| !entry.as_ref().is_ok_and(is_dots))?;
        Some(entry.map_err(io::Error::from).and_then(|entry| self.describe(&entry)))
    }
}

/// Which directory this is, and when its names last changed. No program can set that time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    pub inode: u64,
    /// Nanoseconds since 1970.
    pub changed: i64,
}

/// What a name stands for, itself not followed.
pub struct Sight(Stat);

#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
impl Sight {
    /// Links on the way are followed, so look at each directory before what is in it.
    pub fn below(parent: impl AsFd, path: &str) -> io::Result<Self> {
        Ok(Self(rustix::fs::statat(parent, path, AtFlags::SYMLINK_NOFOLLOW)?))
    }

    /// For a regular file.
    pub fn stamp(self) -> Option<Stamp> {
        let Self(stat) = self;
        let stamp =
            Stamp::new(stat.st_size as u64, stat.st_mtime as i64, stat.st_mtime_nsec as i64);
        FileType::from_raw_mode(stat.st_mode).is_file().then_some(stamp)
    }

    /// For a directory.
    pub fn revision(self) -> Option<Revision> {
        let Self(stat) = self;
        let changed = Stamp::new(0, stat.st_ctime as i64, stat.st_ctime_nsec as i64).modified;
        FileType::from_raw_mode(stat.st_mode)
            .is_dir()
            .then_some(Revision { inode: stat.st_ino as u64, changed })
    }
}

/// The stamp of the regular file that is one `name` below `parent`, if there is one.
pub fn stamp_in(parent: impl AsFd, name: &str) -> io::Result<Option<Stamp>> {
    Ok(found(stat(parent, name))?.and_then(|stat| Sight(stat).stamp()))
}

fn stat(parent: impl AsFd, name: &str) -> io::Result<Stat> {
    Ok(Sight::below(parent, one_name(name)?)?.0)
}

/// A longer path could pass through a link, or leave the tree.
fn one_name(name: &str) -> io::Result<&str> {
    if name == ".." || name.contains('/') {
        Err(io::ErrorKind::InvalidInput.into())
    } else {
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::testing::{scratch, write};

    #[test]
    fn nothing_is_reached_through_a_link_or_a_path() {
        let root = scratch();
        write(&root.path.join("real/file"), "abc");
        std::os::unix::fs::symlink("real", root.path.join("link")).unwrap();
        std::os::unix::fs::symlink("real/file", root.path.join("alias")).unwrap();
        let top = File::open(&root.path).unwrap();
        for name in ["link", "link/.", ".."] {
            assert!(Entries::of(&top, name).is_err(), "{name}");
        }
        assert!(stamp_in(&top, "link/file").is_err());
        assert_eq!(stamp_in(&top, "alias").unwrap(), None);

        let real = Entries::of(&top, "real").unwrap();
        assert_eq!(stamp_in(real.dir().unwrap(), "file").unwrap().unwrap().size, 3);
        let listed: Vec<_> = real.flatten().collect();
        assert_eq!(listed, [("file".to_owned(), FileType::RegularFile)]);
    }
}
