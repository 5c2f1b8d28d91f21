//! What agbox keeps under `$XDG_STATE_HOME/agbox`. `docs/sync.md` describes the layout.

mod box_home;
mod furniture;
mod passed;
mod runs;

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use box_home::{BoxHome, Identity};
pub use runs::{LiveRun, RunInfo, RunRecord, scratch_of, temp_of};

use crate::environment::Environment;
use crate::error::Hint;
use crate::files::{Digest, found, private_file, replace_file};
use crate::manifest::Harness;
use crate::plan::workspace::resolve;

/// The version of every file that agbox stores.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug)]
pub struct State {
    pub root: Utf8PathBuf,
}

impl State {
    pub fn new(env: &Environment) -> Self {
        Self { root: env.state_dir() }
    }

    /// What agbox remembers about one host store, whichever workspace it was learnt in.
    pub fn store_dir(&self, harness: &Harness) -> Utf8PathBuf {
        let key = Digest::of(resolve(harness.store()).as_str().as_bytes());
        self.root.join(format!("stores/{}-{key}", harness.name()))
    }

    pub fn store_dirs(&self) -> Result<Vec<Utf8PathBuf>> {
        children(&self.root.join("stores"))
    }

    /// Where a profile's login waits between boxes.
    pub fn login_dir(&self, profile: &str, harness: &Harness) -> Utf8PathBuf {
        self.root.join("logins").join(profile).join(harness.name())
    }
}

/// The directories in one of agbox's own, in order.
pub fn children(dir: &Utf8Path) -> Result<Vec<Utf8PathBuf>> {
    let mut children = Vec::new();
    let entries = found(dir.read_dir_utf8()).with_context(|| format!("cannot list {dir}"))?;
    for entry in entries.into_iter().flatten() {
        children.extend(Some(entry?.into_path()).filter(|path| path.is_dir()));
    }
    children.sort();
    Ok(children)
}

/// An exclusive lock, which lasts until it is dropped or the process dies.
pub struct Lock(std::fs::File);

impl Lock {
    /// `None` when someone else has the file locked.
    pub fn try_take(file: std::fs::File) -> Option<Self> {
        fs2::FileExt::try_lock_exclusive(&file).ok().map(|()| Self(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child still has the descriptor.
        let _ = fs2::FileExt::unlock(&self.0);
    }
}

pub fn lock(path: &Utf8Path) -> Result<Lock> {
    crate::files::create_private_dir(path.parent().unwrap_or(path))?;
    let locked = private_file()
        .open(path)
        .and_then(|file| fs2::FileExt::lock_exclusive(&file).map(|()| Lock(file)));
    locked.with_context(|| format!("cannot lock {path}"))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    value: T,
}

pub fn check_format(format: u32, path: &Utf8Path) -> Result<()> {
    let check = || {
        ensure!(
            format == FORMAT,
            "{path} has format {format}, and this agbox reads format {FORMAT}"
        );
        Ok(())
    };
    check().hint("nothing was changed; upgrade agbox")
}

pub fn to_record(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: FORMAT, value })?)
}

pub fn write_record(path: &Utf8Path, value: &impl Serialize) -> Result<()> {
    replace_file(path, &to_record(value)?)
}

/// A JSON file that carries its format. `None` when it is missing or was never filled.
pub fn read_record<T: DeserializeOwned>(path: &Utf8Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Anything {}
    let context = || format!("cannot read {path}");
    let bytes = found(std::fs::read(path)).with_context(context)?;
    let Some(bytes) = bytes.filter(|bytes| !bytes.is_empty()) else { return Ok(None) };
    check_format(
        serde_json::from_slice::<Versioned<Anything>>(&bytes).with_context(context)?.format,
        path,
    )?;
    Ok(Some(serde_json::from_slice::<Versioned<T>>(&bytes).with_context(context)?.value))
}

/// Removes one of agbox's directories, also where a tool such as Go's made parts of it read-only.
pub fn remove_all(dir: &Utf8Path) -> Result<()> {
    fn unlock(dir: &std::path::Path) -> std::io::Result<()> {
        std::fs::set_permissions(dir, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let mut entries = dir.read_dir()?.flatten();
        entries.try_for_each(|entry| {
            if entry.file_type()?.is_dir() { unlock(&entry.path()) } else { Ok(()) }
        })
    }
    let remove = || found(std::fs::remove_dir_all(dir)).map(drop);
    let removed = remove().or_else(|_| unlock(dir.as_std_path()).and_then(|()| remove()));
    removed.with_context(|| format!("cannot remove {dir}"))
}
