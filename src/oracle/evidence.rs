//! Reads what the runs left in the scratch store and in the box homes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use rusqlite::types::ValueRef;
use serde_json::Value;

use super::stage::{Seat, Stage};
use crate::files::{Digest, Lines, Tree};
use crate::manifest::{Merge, MergeFormat, Table};
use crate::state::{BoxHome, State};
use crate::store::records::{LogLine, MAX_MAP_BYTES, Names, map_entries};
use crate::store::{Catalog, database};
use crate::ui::Ui;

/// One turn is far smaller. Larger files are programs that a harness unpacked.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// One record of a merged file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub names: Names<'static>,
    pub json: String,
}

impl Stage {
    pub fn store(&self) -> Tree {
        Tree::user_store(self.harness.store())
    }

    /// Read afresh each time, with no memory of owners.
    pub fn catalog(&self) -> Result<Catalog> {
        crate::state::remove_all(&self.work_dir())?;
        Catalog::open(&self.harness, &self.work_dir(), |_| true, Ui::default())
    }

    /// The host's conversations that no other started.
    pub fn conversations(&self) -> Result<BTreeSet<String>> {
        let (catalog, parts) = (self.catalog()?, &self.harness.manifest.parts);
        let started = catalog
            .conversations()
            .filter(|(_, unit, owner)| owner.parent.is_none() && unit.main(parts).is_some());
        Ok(started.map(|(id, ..)| id.to_owned()).collect())
    }

    /// Every file in the scratch home.
    pub fn host_files(&self) -> BTreeMap<Utf8PathBuf, Digest> {
        files(self.home()).map(|(path, content)| (path, Digest::of(&content))).collect()
    }

    /// The records of a merged file; `None` if there is no file. An error names what is misshapen.
    pub fn records(&self, tree: &Tree, merge: &Merge) -> Result<Option<Vec<Record>>> {
        let path = merge.path.as_str();
        if tree.metadata(path)?.is_none() {
            return Ok(None);
        }
        let content = || anyhow::Ok(tree.read(path, MAX_MAP_BYTES)?.unwrap_or_default());
        let records = match (&merge.table, merge.format) {
            (Some(table), _) => {
                let rows = |database: &_| rows_as_lines(database, merge, table);
                log_records(merge, database::read(tree, path, &self.work_dir(), rows)?.as_bytes())?
            }
            (None, MergeFormat::JsonMap) => {
                Vec::from_iter(map_entries(merge, &content()?)?.into_iter().map(|entry| Record {
                    json: format!("{:?}:{}", entry.key, entry.value),
                    names: entry.names.into_owned(),
                }))
            }
            (None, _) => log_records(merge, &content()?)?,
        };
        Ok(Some(records))
    }
}

impl Seat {
    /// `None` until a box has been launched from here.
    pub fn box_home(&self) -> Option<BoxHome> {
        State::new(&self.env).box_homes().ok()?.into_iter().find_map(Result::ok)
    }

    /// The files of the box home that hold `word`, by the paths that the box sees.
    pub fn box_files_with(&self, word: &str) -> Vec<Utf8PathBuf> {
        let mut paths = Vec::new();
        for (target, dir) in self.box_home().iter().flat_map(BoxHome::areas) {
            let seen = |path: &Utf8PathBuf| Some(target.join(path.strip_prefix(&dir).ok()?));
            paths.extend(files_with(&dir, word).iter().filter_map(seen));
        }
        paths
    }
}

pub fn files_with(dir: &Utf8Path, word: &str) -> Vec<Utf8PathBuf> {
    let holds = |content: &[u8]| memchr::memmem::find(content, word.as_bytes()).is_some();
    files(dir).filter(|(_, content)| holds(content)).map(|(path, _)| path).collect()
}

/// Follows no link. No box is running, so nothing changes meanwhile.
fn files(dir: &Utf8Path) -> impl Iterator<Item = (Utf8PathBuf, Vec<u8>)> {
    let entries = walkdir::WalkDir::new(dir).sort_by_file_name().into_iter().flatten();
    entries.filter_map(|entry| {
        entry.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_FILE_BYTES)?;
        let content = std::fs::read(entry.path()).ok()?;
        Some((entry.into_path().try_into().ok()?, content))
    })
}

fn log_records(merge: &Merge, log: &[u8]) -> Result<Vec<Record>> {
    let (mut lines, mut records) = (Lines::new(log), Vec::new());
    while let Some(line) = lines.next_line()? {
        match LogLine::decode(merge, &line) {
            LogLine::Blank => {}
            LogLine::Record(record) => records.push(Record {
                names: record.names.into_owned(),
                json: String::from_utf8_lossy(line.text).into_owned(),
            }),
            LogLine::Torn => bail!("a line is not a whole JSON object"),
            LogLine::TooLarge(cause) | LogLine::Misshapen(cause) => bail!(cause),
        }
    }
    Ok(records)
}

/// A table as a JSON log, so that one decoder judges both.
fn rows_as_lines(database: &rusqlite::Connection, merge: &Merge, table: &Table) -> Result<String> {
    let mut query =
        database.prepare(&format!("SELECT * FROM {}", database::quoted(&table.name)))?;
    let columns: Vec<String> = query.column_names().map(str::to_owned).collect();
    for column in merge.needed_columns() {
        ensure!(columns.contains(column), "table `{}` has no column `{column}`", table.name);
    }
    let lines = query.query_map([], |row| {
        let cells = columns.iter().enumerate().filter_map(|(index, column)| {
            let value = match row.get_ref_unwrap(index) {
                ValueRef::Integer(number) => Value::from(number),
                ValueRef::Real(number) => Value::from(number),
                ValueRef::Text(text) => Value::from(String::from_utf8_lossy(text)),
                ValueRef::Blob(bytes) => Value::from(bytes),
                ValueRef::Null => return None,
            };
            Some((column.clone(), value))
        });
        Ok(format!("{}\n", Value::Object(cells.collect())))
    })?;
    Ok(lines.collect::<Result<_, _>>()?)
}
