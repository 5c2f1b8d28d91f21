//! What must be true before a host file is changed: nobody has it open, and its old version is kept.

use anyhow::{Result, anyhow, bail};
use camino::Utf8Path;

use super::hold::Refusal;
use super::kept::{About, Version, Why};
use super::ledger::HoldKind;
use super::side::Side;
use super::transfer::{Overtaken, Staged, land, stamp};
use crate::files::{Tree, Unsynced, found};
use crate::manifest::{Harness, PartKind};
use crate::state::Lock;
use crate::store::database;

pub enum Presence {
    Open,
    /// With the harness's lock, if there is one, which keeps the conversation closed while held.
    Closed(Option<Lock>),
}

pub fn presence(harness: &Harness, tree: &Tree, id: &str) -> Presence {
    let path = harness.manifest.conversation.lock.as_ref().and_then(|lock| lock.path_of(id));
    match path.and_then(|path| tree.open(&path).ok()).map(Lock::try_take) {
        Some(None) => Presence::Open,
        lock => Presence::Closed(lock.flatten()),
    }
}

/// Makes the host ready for `files`, and returns the lock to hold until they have landed.
/// `precious` keeps the old version for good, even if the new one is larger.
pub fn make_way(
    harness: &Harness,
    store_dir: &Utf8Path,
    host: &Side,
    key: &str,
    files: &mut [Staged<'_>],
    mut precious: bool,
    unsynced: &mut Unsynced,
) -> Result<Option<Lock>> {
    let open = || anyhow!(Refusal::new(HoldKind::OpenOnHost, "it is open on the host"));
    let Presence::Closed(lock) = presence(harness, &host.tree, key) else { return Err(open()) };
    for file in files.iter_mut().filter(|file| file.replaces.is_some()) {
        if !file.is_destination_unchanged(host)? {
            bail!(Overtaken);
        }
        let path = host.tree.path(&file.path);
        if file.part.kind == PartKind::Sqlite {
            if !host.close_database(&file.path)? {
                return Err(open());
            }
            file.replaces = stamp(&host.tree, &file.path, file.part)?;
            precious |= row_count(&file.copy) < row_count(&path);
        } else if file.part.main && lock.is_none() && is_open_for_writing(&path) {
            return Err(open());
        }
        precious |= file.replaces.is_some_and(|old| file.stamp.size < old.size);
    }
    let replaced = files.iter().filter(|file| file.replaces.is_some() && !file.extends);
    let replaced: Vec<_> = replaced.map(|file| (file.path.as_str(), file.part.kind)).collect();
    if !replaced.is_empty() {
        let about = About { precious, ..About::new(harness, key, Why::Replaced) };
        Version::keep(store_dir, about, &host.tree, replaced, unsynced)?;
        Version::drop_expired(store_dir)?;
    }
    Ok(lock)
}

/// Puts a kept version back on the host, and keeps what it replaces in turn.
pub fn restore(harness: &Harness, store_dir: &Utf8Path, version: &Version) -> Result<()> {
    let _store_lock = crate::state::lock(&store_dir.join("lock"))?;
    let parts = &harness.manifest.parts;
    let host = Side::host(harness.store(), "restore");
    let mut unsynced = Unsynced::default();
    let mut put_back = || {
        let mut files = Vec::new();
        for path in &version.about.files {
            let Some(part) = parts.iter().find(|part| part.path.match_start(path).is_some()) else {
                bail!("the manifest has no mount for {path}");
            };
            let replaces = stamp(&host.tree, path, part)?;
            files.push(Staged::new(&version.tree(), &host, path, part, replaces, &mut unsynced)?);
        }
        let _lock = make_way(
            harness,
            store_dir,
            &host,
            &version.about.key,
            &mut files,
            true,
            &mut unsynced,
        )?;
        unsynced.sync()?;
        land(&files, &host, &mut unsynced)?;
        unsynced.sync()?;
        files.iter().try_for_each(|file| file.verify(&host))
    };
    let outcome = put_back();
    let _ = host.sweep_staging(parts);
    outcome
}

/// A database that lost rows keeps its size, so size alone does not show that it has less in it.
fn row_count(path: &Utf8Path) -> i64 {
    let count = || -> Result<i64> {
        let connection = database::open_immutable(path)?;
        let mut tables = connection
            .prepare("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0")?;
        let mut total = 0;
        for name in tables.query_map([], |row| row.get::<_, String>(0))? {
            let query = format!("SELECT count(*) FROM {}", database::quoted(&name?));
            total += connection.query_row(&query, [], |row| row.get::<_, i64>(0))?;
        }
        Ok(total)
    };
    count().unwrap_or(0)
}

/// For a harness that has no lock. Only Linux can tell; elsewhere there is no `/proc`.
fn is_open_for_writing(path: &Utf8Path) -> bool {
    let Ok(Some(path)) = found(path.canonicalize()) else { return false };
    let list = |dir: std::path::PathBuf| dir.read_dir().into_iter().flatten().flatten();
    let is_process = |entry: &std::fs::DirEntry| {
        entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok())
    };
    let mut descriptors =
        list("/proc".into()).filter(is_process).flat_map(|process| list(process.path().join("fd")));
    let is_writable = |link: std::fs::Metadata| !link.permissions().readonly();
    descriptors.any(|descriptor| {
        descriptor.path().read_link().is_ok_and(|target| target == path)
            && descriptor.metadata().is_ok_and(is_writable)
    })
}
