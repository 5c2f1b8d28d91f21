//! Reads a harness's SQLite files without changing them, and without trusting them.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, OpenFlags};

use crate::files::{Stamp, Tree, copy, create_private_dir, found, private_file, stamp_of};

pub const SIDECAR_SUFFIXES: [&str; 3] = ["-wal", "-shm", "-journal"];

/// A schema can hide a query that never ends.
const PATIENCE: Duration = Duration::from_secs(120);
const MAX_VALUE_BYTES: i32 = 256 << 20;
const SNAPSHOT_TRIES: usize = 4;

/// The file was being written every time that agbox tried to copy it.
#[derive(Debug)]
pub struct InUse;

impl std::fmt::Display for InUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it is still being written")
    }
}

impl std::error::Error for InUse {}

pub fn log_of(path: &str) -> String {
    format!("{path}-wal")
}

/// A file's own name first, and then those that SQLite would put beside it.
pub fn with_sidecars(path: &str) -> impl Iterator<Item = String> {
    [""].into_iter().chain(SIDECAR_SUFFIXES).map(move |suffix| format!("{path}{suffix}"))
}

pub fn without_sidecar_suffix(path: &str) -> Option<&str> {
    SIDECAR_SUFFIXES.iter().find_map(|suffix| path.strip_suffix(suffix))
}

/// The stamp of a database together with its log.
pub fn stamp(tree: &Tree, path: &str) -> std::io::Result<Option<Stamp>> {
    let one = |path: &str| Ok::<_, std::io::Error>(tree.metadata(path)?.as_ref().map(stamp_of));
    let log = one(&log_of(path))?;
    Ok(one(path)?.map(|own| own.with_log(log)))
}

pub fn has_log(tree: &Tree, path: &str) -> std::io::Result<bool> {
    Ok(tree.metadata(&log_of(path))?.is_some_and(|log| log.len() > 0))
}

/// Copies a database to `target` as one complete file, and returns the stamp that the original had.
/// After a kill everything can be in the log, which is folded in. That copies pages as they are, so
/// the result has the bytes that the original will have after its own checkpoint.
pub fn snapshot(tree: &Tree, path: &str, target: &Utf8Path) -> Result<Stamp> {
    for _ in 0..SNAPSHOT_TRIES {
        let before = stamp(tree, path)?.context("it is gone")?;
        ensure!(before.size <= super::MAX_FILE_BYTES, "it is over the limit on a file's size");
        let mut needs_recovery = false;
        for suffix in ["", "-wal", "-journal"] {
            let copy_path = format!("{target}{suffix}");
            found(std::fs::remove_file(&copy_path))?;
            let source = found(tree.open(&format!("{path}{suffix}")))?;
            let has_content = |file: &File| file.metadata().is_ok_and(|meta| meta.len() > 0);
            if let Some(source) = source.filter(|file| suffix.is_empty() || has_content(file)) {
                ensure!(
                    suffix != "-journal" || is_plain_journal(&source)?,
                    "its journal is unsafe"
                );
                copy(&source, &private_file().create_new(true).open(copy_path)?)?;
                needs_recovery |= !suffix.is_empty();
            }
        }
        if stamp(tree, path)? == Some(before) {
            if needs_recovery {
                // A failure shows in the integrity check, where the copy is judged as damaged.
                let _ = open_private(target).and_then(|copy| checkpoint(&copy));
                remove_sidecars(target)?;
            }
            return Ok(before);
        }
    }
    bail!(InUse)
}

/// A rollback journal that ends in its magic number names a second file, which SQLite deletes.
fn is_plain_journal(journal: &File) -> Result<bool> {
    use std::os::unix::fs::FileExt;
    const MAGIC: [u8; 8] = [0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];
    let (mut end, size) = ([0; 8], journal.metadata()?.len());
    journal.read_at(&mut end, size.saturating_sub(8))?;
    Ok(end != MAGIC && size <= super::MAX_FILE_BYTES)
}

pub fn remove_sidecars(path: &Utf8Path) -> std::io::Result<()> {
    let remove = |suffix: &&str| found(std::fs::remove_file(format!("{path}{suffix}"))).map(drop);
    SIDECAR_SUFFIXES.iter().try_for_each(remove)
}

pub fn checkpoint(connection: &Connection) -> Result<()> {
    connection.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(()))?;
    Ok(connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
}

/// Opens a copy that only agbox can reach, for writing.
pub fn open_private(path: &Utf8Path) -> Result<Connection> {
    let connection = defended(Connection::open(path)?)?;
    connection.pragma_update(None, "synchronous", "OFF")?;
    Ok(connection)
}

/// Opens a file as it is, ignoring any log. Even a read-only connection would leave a log behind.
pub fn open_immutable(path: &Utf8Path) -> Result<Connection> {
    let uri = format!("file:{}?immutable=1", utf8_percent_encode(path.as_str(), NON_ALPHANUMERIC));
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    defended(Connection::open_with_flags(uri, flags)?)
}

fn defended(mut connection: Connection) -> Result<Connection> {
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)?;
    let deadline = Instant::now() + PATIENCE;
    connection.progress_handler(100_000, Some(move || Instant::now() > deadline))?;
    Ok(connection)
}

pub fn check_integrity(connection: &Connection) -> Result<()> {
    // It reads each page once, so a cache would only be memory to clear and fill.
    connection.pragma_update(None, "cache_size", 2)?;
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "{}", verdict.replace('\n', " "));
    Ok(())
}

pub fn is_blank(connection: &Connection) -> bool {
    connection.query_row("SELECT count(*) FROM sqlite_schema", [], |row| row.get(0)) == Ok(0)
}

/// Runs `read` on the complete content of a database. `work` is a private directory, used for a
/// copy when there is a log or the tree is not the user's.
pub fn read<T>(
    tree: &Tree,
    path: &str,
    work: &Utf8Path,
    read: impl FnOnce(&Connection) -> Result<T>,
) -> Result<T> {
    if tree.is_user_store() && !has_log(tree, path)? {
        return read(&open_immutable(&tree.path(path))?);
    }
    with_snapshot(tree, path, work, |copy| read(&open_immutable(copy)?))
}

pub fn with_snapshot<T>(
    tree: &Tree,
    path: &str,
    work: &Utf8Path,
    read: impl FnOnce(&Utf8Path) -> Result<T>,
) -> Result<T> {
    create_private_dir(work)?;
    let dir = tempfile::tempdir_in(work)?;
    let copy = Utf8PathBuf::try_from(dir.path().join("copy"))?;
    snapshot(tree, path, &copy)?;
    read(&copy)
}

/// A table's or column's name as SQL.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
