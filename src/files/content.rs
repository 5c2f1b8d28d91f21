//! Telling whether a file changed: cheaply by its stamp, and for certain by its digest.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

const NANOS: i64 = 1_000_000_000;

/// Size and modification time. Inode and change time are left out, so that a home restored from
/// a backup is still in step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, i64)", into = "(u64, i64)")]
pub struct Stamp {
    pub size: u64,
    /// Nanoseconds since 1970.
    pub modified: i64,
}

impl Stamp {
    pub fn new(size: u64, seconds: i64, nanoseconds: i64) -> Self {
        Self { size, modified: seconds.saturating_mul(NANOS).saturating_add(nanoseconds) }
    }

    pub fn of(metadata: &std::fs::Metadata) -> Self {
        Self::new(metadata.len(), metadata.mtime(), metadata.mtime_nsec())
    }

    /// A database and its write-ahead log as one file. Readers leave empty logs behind.
    pub fn with_log(self, log: Option<Self>) -> Self {
        match log.filter(|log| log.size > 0) {
            Some(log) => Self {
                size: self.size.saturating_add(log.size),
                modified: self.modified.max(log.modified),
            },
            None => self,
        }
    }

    pub fn time(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.modified.try_into().unwrap_or(0))
    }
}

impl From<(u64, i64)> for Stamp {
    fn from((size, modified): (u64, i64)) -> Self {
        Self { size, modified }
    }
}

impl From<Stamp> for (u64, i64) {
    fn from(stamp: Stamp) -> Self {
        (stamp.size, stamp.modified)
    }
}

/// Not cryptographic: a box that forges a match only hides its own change.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Digest(pub u64);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes))
    }

    /// The digest of several values, kept apart so that `ab`,`c` differs from `a`,`bc`.
    pub fn of_all<B: AsRef<[u8]>>(values: impl IntoIterator<Item = B>) -> Self {
        let chain = |seed, value: B| xxhash_rust::xxh3::xxh3_64_with_seed(value.as_ref(), seed);
        Self(values.into_iter().fold(0, chain))
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

pub fn digest(reader: impl Read) -> io::Result<Digest> {
    let mut hasher = Xxh3::new();
    io::copy(&mut io::BufReader::with_capacity(64 << 10, reader), &mut hasher)?;
    Ok(Digest(hasher.digest()))
}

/// Copies what `source` holds now and no more, as it may be growing. The standard library makes
/// this a reflink where the file system has them.
pub fn copy(source: &File, mut destination: &File) -> io::Result<u64> {
    io::copy(&mut source.take(source.metadata()?.len()), &mut destination)
}
