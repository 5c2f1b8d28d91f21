//! The runs that use a box home. A run is live for as long as its agbox holds the lock on its
//! record, so neither a reused process id nor a reboot can make an orphan look live, or the reverse.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::{BoxHome, children, read_record, to_record};
use crate::files::{Stamp, create_private_dir, found, private_file};

const RECORD_FILE: &str = "run.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunInfo {
    pub pid: u32,
    pub started: jiff::Timestamp,
    pub engine: crate::engine::Locator,
    pub grace_seconds: u64,
    pub guard: crate::plan::guard::Guard,
}

#[derive(Clone, Debug)]
pub struct RunRecord {
    pub dir: Utf8PathBuf,
    /// `None` when agbox died before it wrote the record, and so before it started a box.
    pub info: Option<RunInfo>,
    pub live: bool,
}

/// This process's own run.
pub struct LiveRun {
    /// In nanoseconds, by the clock that files get their times from.
    pub began: i64,
    record: RunRecord,
    lock: File,
}

impl LiveRun {
    pub fn end(self) -> RunRecord {
        let _ = fs2::FileExt::unlock(&self.lock);
        self.record
    }
}

/// The engine's part of a run's directory.
pub fn scratch_of(run_dir: &Utf8Path) -> Utf8PathBuf {
    run_dir.join("engine")
}

/// What stands in for a `TMPDIR` that the box must have at the host's path.
pub fn temp_of(run_dir: &Utf8Path) -> Utf8PathBuf {
    run_dir.join("temp")
}

impl RunRecord {
    /// Also the name of its container.
    pub fn name(&self) -> &str {
        self.dir.file_name().unwrap_or_default()
    }

    pub fn remove(&self) -> Result<()> {
        super::remove_all(&self.dir)
    }
}

impl BoxHome {
    /// The directory of a run that has not begun.
    pub fn new_run_dir(&self) -> Utf8PathBuf {
        self.dir.join(format!("runs/agbox-{:012x}", fastrand::u64(..1 << 48)))
    }

    /// Call it under the box home's lock.
    pub fn begin_run(&self, dir: Utf8PathBuf, info: RunInfo) -> Result<LiveRun> {
        self.set_unsettled(true)?;
        let bytes = to_record(&info)?;
        let record = RunRecord { dir, info: Some(info), live: true };
        create_private_dir(&scratch_of(&record.dir))?;
        let path = record.dir.join(RECORD_FILE);
        let write = || -> std::io::Result<File> {
            let mut file = private_file().open(&path)?;
            fs2::FileExt::lock_exclusive(&file)?;
            file.write_all(&bytes).map(|()| file)
        };
        let lock = write().with_context(|| format!("cannot write {path}"))?;
        Ok(LiveRun { began: Stamp::of(&lock.metadata()?).modified, record, lock })
    }

    pub fn runs(&self) -> Result<Vec<RunRecord>> {
        let read = |dir: Utf8PathBuf| {
            let path = dir.join(RECORD_FILE);
            let file = found(File::open(&path)).with_context(|| format!("cannot read {path}"))?;
            let live = file.is_some_and(|file| fs2::FileExt::try_lock_shared(&file).is_err());
            Ok(RunRecord {
                info: read_record(&path)
                    .or_else(|error| if live { Ok(None) } else { Err(error) })?,
                dir,
                live,
            })
        };
        children(&self.dir.join("runs"))?.into_iter().map(read).collect()
    }
}
