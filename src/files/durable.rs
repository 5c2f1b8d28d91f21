//! Making writes survive a power cut, with as few waits for the disk as possible.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};

use anyhow::{Context, Result};
use camino::Utf8Path;

use super::Pending;

/// Also keeps a batch well below the usual limit on open files.
const SYNCS_AT_ONCE: usize = 32;

/// Files and directories that were written and not yet synced. They are synced side by side,
/// which a journalling file system answers with one commit.
#[derive(Debug, Default)]
pub struct Unsynced {
    waiting: Vec<File>,
    started: Vec<Pending<io::Result<()>>>,
    /// Every later sync fails too, as whoever heard first may not be whose file it was.
    failure: Option<io::Error>,
}

impl Unsynced {
    pub fn add(&mut self, file: File) -> io::Result<()> {
        self.waiting.push(file);
        if self.waiting.len() + self.started.len() >= SYNCS_AT_ONCE { self.sync() } else { Ok(()) }
    }

    pub fn add_dir(&mut self, dir: &cap_std::fs::Dir) -> io::Result<()> {
        // The handle itself may be a bare path, which cannot be synced.
        let dir = dir.open(".")?.into_std();
        let place = |file: &File| file.metadata().map(|found| (found.dev(), found.ino())).ok();
        // A unit's files land one after the other, so a directory mostly repeats the last.
        if self
            .waiting
            .last()
            .is_some_and(|last| place(last).is_some() && place(last) == place(&dir))
        {
            return Ok(());
        }
        self.add(dir)
    }

    /// Lets the disk work on what has been added, while the caller does something else.
    pub fn start(&mut self) {
        let sync = |file: File| Pending::start(move || file.sync_all());
        self.started.extend(self.waiting.drain(..).map(sync));
    }

    pub fn sync(&mut self) -> io::Result<()> {
        let last = self.waiting.pop();
        self.start();
        let own = last.map_or(Ok(()), |file| file.sync_all());
        let failure = self.started.drain(..).map(Pending::wait).fold(own, io::Result::and).err();
        self.failure = self.failure.take().or(failure);
        self.failure
            .as_ref()
            .map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }
}

pub fn create_private_dir(path: &Utf8Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("cannot create {path}"))
}

/// Options that create a missing file for its owner alone.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

/// A new file in place of whatever has its name. A link there is not followed.
pub fn fresh_private_file(path: &Utf8Path) -> io::Result<File> {
    super::found(std::fs::remove_file(path))?;
    private_file().create_new(true).open(path)
}

/// Replaces one of agbox's own files. A crash leaves the old content or the new.
pub fn replace_file(path: &Utf8Path, content: &[u8]) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    create_private_dir(dir)?;
    let replace = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {path}"))
}

/// Marks a point between two writes. In a debug build, `AGBOX_CRASH_AT=N` kills the process at
/// the Nth, so that tests can crash at every one in turn.
pub fn write_step() {
    #[cfg(test)]
    crate::testing::maybe_crash();
    #[cfg(debug_assertions)]
    {
        use std::sync::LazyLock;
        use std::sync::atomic::{AtomicU64, Ordering};

        static STEPS: AtomicU64 = AtomicU64::new(0);
        static CRASH_AT: LazyLock<Option<u64>> =
            LazyLock::new(|| std::env::var("AGBOX_CRASH_AT").ok()?.parse().ok());
        if *CRASH_AT == Some(STEPS.fetch_add(1, Ordering::Relaxed) + 1) {
            let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sync_is_never_forgotten() {
        let mut unsynced = Unsynced::default();
        let (unsyncable, _) = io::pipe().unwrap();
        unsynced.add(std::os::fd::OwnedFd::from(unsyncable).into()).unwrap();
        unsynced.start();
        assert!(unsynced.sync().is_err());
        unsynced.add(tempfile::tempfile().unwrap()).unwrap();
        assert!(unsynced.sync().is_err());
    }
}
