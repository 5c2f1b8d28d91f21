//! The lock that the harness itself takes on the host before it writes a shared file.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use camino::Utf8PathBuf;

use super::Job;
use crate::files::{Unsynced, create_private_dir};
use crate::manifest::{Lock, LockKind};

const POLL: Duration = Duration::from_millis(10);
/// Beyond the time after which a lock is stale.
const EXTRA_PATIENCE: Duration = Duration::from_secs(5);

pub enum Guard {
    Flock { _lock: crate::state::Lock },
    Directory(Utf8PathBuf),
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Self::Directory(path) = self {
            let _ = std::fs::remove_dir(path);
        }
    }
}

impl Job<'_> {
    pub(super) fn lock_host(&self) -> Result<Option<Guard>> {
        let Some(lock) = &self.merge.lock else { return Ok(None) };
        let deadline =
            Instant::now() + Duration::from_secs(lock.stale_seconds.min(3600)) + EXTRA_PATIENCE;
        while Instant::now() < deadline {
            match self
                .try_lock(lock)
                .with_context(|| format!("cannot take the lock {}", lock.path))?
            {
                Some(guard) => return Ok(Some(guard)),
                None => std::thread::sleep(POLL),
            }
        }
        bail!("another process does not let go of the lock {}", lock.path)
    }

    fn try_lock(&self, lock: &Lock) -> Result<Option<Guard>> {
        let file = self.syncer.host.shared(lock.path.as_str());
        if lock.kind == LockKind::Flock {
            let mut unsynced = Unsynced::default();
            let file = file.open_to_append(&mut unsynced)?;
            unsynced.sync()?;
            return Ok(crate::state::Lock::try_take(file).map(|_lock| Guard::Flock { _lock }));
        }
        create_private_dir(&file.tree.path(""))?;
        let path = file.path();
        match std::fs::create_dir(&path) {
            Ok(()) => Ok(Some(Guard::Directory(path))),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let age = path
                    .metadata()
                    .and_then(|lock| lock.modified())
                    .ok()
                    .and_then(|time| time.elapsed().ok());
                if age.is_some_and(|age| age.as_secs() >= lock.stale_seconds) {
                    let _ = std::fs::remove_dir(&path);
                }
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }
}
