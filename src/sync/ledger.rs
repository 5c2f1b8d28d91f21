//! What was last in step between a box home and the host.
//!
//! The file is a log of changes, one JSON value a line, so a run writes only what it changed. Only
//! the notes of what is about to be written must reach the disk: after losing anything later, the
//! two sides are equal, and equal sides are in step whatever the ledger says.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::side::Direction;
use crate::files::{
    Digest, Stamp, Unsynced, found, json_lines, private_file, push_json_line, replace_file,
    write_step,
};
use crate::state::{FORMAT, check_format};
use crate::store::Shape;

/// One file as it was when both sides had the same content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub digest: Digest,
    pub host: Stamp,
    #[serde(rename = "box")]
    pub boxed: Stamp,
}

pub type Entries = BTreeMap<String, Entry>;

/// A file that is about to be renamed into place. If the destination has this inode afterwards, the
/// rename happened, however the file has been edited since.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Note {
    pub key: String,
    pub path: String,
    pub entry: Entry,
    pub direction: Direction,
    pub inode: u64,
}

/// Where a log had been read to. It is used only if the file still ends there as it did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub offset: u64,
    pub inode: u64,
    pub tail: Digest,
    pub records: u64,
    pub faults: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MergeState {
    /// The host's and the box's stamps after a merge that left nothing for later.
    pub settled: Option<[Option<Stamp>; 2]>,
    pub cursors: Option<[Cursor; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HoldKind {
    /// Changed on both sides.
    Conflict,
    OpenOnHost,
    Damaged,
    /// Another workspace's, corrupt, a link, or past a limit: nothing makes agbox publish it.
    Refused,
    /// An error that may pass, such as a full disk.
    Failed,
}

/// History that stays in the box home because it could not be published.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub kind: HoldKind,
    pub reason: String,
    /// Of the box's stamps, to tell a later change.
    pub fingerprint: Digest,
    /// A kept version, out of the box's reach.
    pub copy: Option<String>,
    pub tick: u64,
}

/// What one sync published, for the receipts of the runs that were live at the time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    pub tick: u64,
    pub conversations: Vec<String>,
    pub prompts: usize,
    pub other_files: usize,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Format(u32),
    /// Which directory the store was, to tell a new store from an emptied one.
    Store(Option<Digest>),
    /// Replaces a unit's entries; none forgets the unit.
    Unit(String, Entries),
    /// The directories that hold just a unit's entries, on the side that the direction leads from.
    Shape(String, Direction, Shape),
    /// Whether the host's store may have staged files of this box home's.
    Staging(bool),
    Notes(Vec<Note>),
    Merge(String, MergeState),
    /// Sets or clears entries of a map or table: the digest of a key, and that of its record.
    Records(String, Vec<(Digest, Option<Digest>)>),
    Held(String, Option<Held>),
    /// A conversation of the given workspace is in the box at the user's request.
    Lent(String, Option<Utf8PathBuf>),
    Returned(String),
    /// A repository inside the workspace. A box that removes its `.git` does not get its history.
    Nested(Utf8PathBuf),
    /// A file was searched for references to side files.
    Searched(String, Stamp),
    /// Something that is said only once.
    Said(Digest),
    Arrived(Arrival),
    ArrivalsRead,
}

#[derive(Debug, Default)]
pub struct Ledger {
    pub store: Option<Digest>,
    pub units: BTreeMap<String, Entries>,
    /// By [`Direction`]. Losing one only costs time.
    pub shapes: [BTreeMap<String, Shape>; 2],
    pub is_staging: bool,
    pub notes: Vec<Note>,
    pub merges: BTreeMap<String, MergeState>,
    pub records: BTreeMap<String, BTreeMap<Digest, Digest>>,
    pub held: BTreeMap<String, Held>,
    pub lent: BTreeMap<String, Option<Utf8PathBuf>>,
    pub nested: BTreeSet<Utf8PathBuf>,
    pub searched: BTreeMap<String, Stamp>,
    said: BTreeSet<Digest>,
    pub arrivals: Vec<Arrival>,
    path: Utf8PathBuf,
    /// The file's inode and stamp when it last held just this, if it exists.
    stored: Option<(u64, Stamp)>,
    stored_bytes: usize,
    stored_lines: usize,
    unwritten: Vec<u8>,
    /// What `unwritten` tells of, on its way to the disk. After a failure, nothing is written.
    awaited: Vec<Unsynced>,
}

impl Ledger {
    pub fn load(box_dir: &Utf8Path) -> Result<Self> {
        let path = box_dir.join("ledger.jsonl");
        let stored = version(&path);
        let bytes = found(std::fs::read(&path)).with_context(|| format!("cannot read {path}"))?;
        let bytes = bytes.unwrap_or_default();
        let mut ledger = Self { path, stored, stored_bytes: bytes.len(), ..Self::default() };
        for change in json_lines(&bytes) {
            match change {
                Some(Change::Format(format)) => check_format(format, &ledger.path)?,
                Some(change) => ledger.apply(change),
                None => ledger.stored_lines += 1,
            }
        }
        Ok(ledger)
    }

    /// As [`Self::load`], but without reading the file unless another agbox has written to it.
    pub fn reload(self, box_dir: &Utf8Path) -> Result<Self> {
        let is_current = self.unwritten.is_empty() && self.stored == version(&self.path);
        if is_current { Ok(self) } else { Self::load(box_dir) }
    }

    /// Later than every hold and arrival so far.
    pub fn next_tick(&self) -> u64 {
        let holds = self.held.values().map(|held| held.tick);
        let latest = holds.chain(self.arrivals.iter().map(|arrival| arrival.tick)).max();
        let now = u64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(0);
        now.max(latest.map_or(0, |tick| tick + 1))
    }

    pub fn record(&mut self, change: Change) {
        if self.stored_bytes == 0 && self.unwritten.is_empty() {
            push_json_line(&mut self.unwritten, &Change::Format(FORMAT));
        }
        push_json_line(&mut self.unwritten, &change);
        self.apply(change);
    }

    pub fn set_unit(&mut self, key: &str, entries: Entries) {
        if self.units.get(key).unwrap_or(&Entries::new()) != &entries {
            self.record(Change::Unit(key.to_owned(), entries));
        }
    }

    pub fn set_staging(&mut self, is_staging: bool) {
        if self.is_staging != is_staging {
            self.record(Change::Staging(is_staging));
        }
    }

    pub fn entries(&self, key: &str) -> Entries {
        self.units.get(key).cloned().unwrap_or_default()
    }

    /// Whether this is the first time that `topic` comes up for this box home.
    pub fn first_time(&mut self, topic: &str) -> bool {
        let topic = Digest::of(topic.as_bytes());
        let first = !self.said.contains(&topic);
        if first {
            self.record(Change::Said(topic));
        }
        first
    }

    /// Starts to sync, and holds back every later write until that is done. Were the ledger to
    /// reach the disk first, a lost rename would read as a deletion.
    pub fn write_only_after(&mut self, mut unsynced: Unsynced) {
        unsynced.start();
        self.awaited.push(unsynced);
    }

    /// The part that tells what has changed, for reading while this one is written.
    pub fn copy_of_units(&self) -> Self {
        Self {
            units: self.units.clone(),
            shapes: self.shapes.clone(),
            held: self.held.clone(),
            ..Self::default()
        }
    }

    /// Appends what was recorded, and returns the file for a caller that needs it synced.
    pub fn write(&mut self) -> Result<Option<std::fs::File>> {
        let synced = self.awaited.iter_mut().try_for_each(Unsynced::sync);
        synced.context("cannot sync the history to disk")?;
        self.awaited.clear();
        if self.unwritten.is_empty() {
            return Ok(None);
        }
        write_step();
        let written = private_file().append(true).open(&self.path);
        let written = written.and_then(|mut file| file.write_all(&self.unwritten).map(|()| file));
        let file = written.with_context(|| format!("cannot write {}", self.path))?;
        self.stored_bytes += std::mem::take(&mut self.unwritten).len();
        self.stored = version(&self.path);
        write_step();
        Ok(Some(file))
    }

    /// Writes what was recorded, and starts the file afresh once most of it is out of date.
    pub fn save(&mut self) -> Result<()> {
        self.write()?;
        let shapes: usize = self.shapes.iter().map(BTreeMap::len).sum();
        let live = self.units.len() + shapes + self.searched.len() + self.said.len();
        if self.stored_lines > live + live / 4 + 100 {
            let mut bytes = Vec::new();
            self.stored_lines =
                self.as_changes().inspect(|change| push_json_line(&mut bytes, change)).count();
            replace_file(&self.path, &bytes)?;
            self.stored = version(&self.path);
        }
        Ok(())
    }

    fn apply(&mut self, change: Change) {
        fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
        // One note is about as long as any other line.
        self.stored_lines += if let Change::Notes(notes) = &change { 1 + notes.len() } else { 1 };
        match change {
            Change::Format(_) => {}
            Change::Store(identity) => self.store = identity,
            Change::Unit(key, entries) => {
                self.shapes.iter_mut().for_each(|shapes| drop(shapes.remove(&key)));
                set(&mut self.units, key, (!entries.is_empty()).then_some(entries))
            }
            Change::Shape(key, direction, shape) => {
                set(&mut self.shapes[direction as usize], key, Some(shape))
            }
            Change::Staging(is_staging) => self.is_staging = is_staging,
            Change::Notes(notes) => self.notes = notes,
            Change::Merge(path, state) => set(&mut self.merges, path, Some(state)),
            Change::Records(path, changes) => {
                let records = self.records.entry(path).or_default();
                changes.into_iter().for_each(|(key, record)| set(records, key, record));
            }
            Change::Held(key, held) => set(&mut self.held, key, held),
            Change::Lent(id, workspace) => set(&mut self.lent, id, Some(workspace)),
            Change::Returned(id) => set(&mut self.lent, id, None),
            Change::Nested(path) => drop(self.nested.insert(path)),
            Change::Searched(path, stamp) => set(&mut self.searched, path, Some(stamp)),
            Change::Said(topic) => drop(self.said.insert(topic)),
            Change::Arrived(arrival) => self.arrivals.push(arrival),
            Change::ArrivalsRead => self.arrivals.clear(),
        }
    }

    fn as_changes(&self) -> impl Iterator<Item = Change> {
        let records = |(path, records): (String, BTreeMap<Digest, Digest>)| {
            Change::Records(
                path,
                records.into_iter().map(|(key, record)| (key, Some(record))).collect(),
            )
        };
        let shapes = |direction| {
            let shapes = self.shapes[direction as usize].clone().into_iter();
            shapes.map(move |(key, shape)| Change::Shape(key, direction, shape))
        };
        [Change::Format(FORMAT), Change::Store(self.store), Change::Notes(self.notes.clone())]
            .into_iter()
            .chain([Change::Staging(self.is_staging)])
            .chain(self.units.clone().into_iter().map(|(key, entries)| Change::Unit(key, entries)))
            .chain([Direction::ToHost, Direction::ToBox].into_iter().flat_map(shapes))
            .chain(self.merges.clone().into_iter().map(|(path, state)| Change::Merge(path, state)))
            .chain(self.records.clone().into_iter().map(records))
            .chain(self.held.clone().into_iter().map(|(key, held)| Change::Held(key, Some(held))))
            .chain(self.lent.clone().into_iter().map(|(id, workspace)| Change::Lent(id, workspace)))
            .chain(self.nested.iter().cloned().map(Change::Nested))
            .chain(
                self.searched
                    .clone()
                    .into_iter()
                    .map(|(path, stamp)| Change::Searched(path, stamp)),
            )
            .chain(self.said.iter().copied().map(Change::Said))
            .chain(self.arrivals.iter().cloned().map(Change::Arrived))
    }
}

fn version(path: &Utf8Path) -> Option<(u64, Stamp)> {
    path.metadata().ok().map(|metadata| (metadata.ino(), Stamp::of(&metadata)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{scratch, write};

    fn entries(size: u64) -> Entries {
        let stamp = Stamp { size, modified: 1 };
        Entries::from([(
            "c/a".to_owned(),
            Entry { digest: Digest(u64::MAX), host: stamp, boxed: stamp },
        )])
    }

    #[test]
    fn a_torn_line_and_a_compaction_lose_nothing_else() {
        let dir = scratch();
        let mut ledger = Ledger::load(&dir.path).unwrap();
        ledger.record(Change::Lent("x".into(), None));
        ledger.save().unwrap();
        let mut file = private_file().append(true).open(&ledger.path).unwrap();
        file.write_all(b"\n{\"unit\":[\"a\",{\"c/").unwrap();
        let mut ledger = Ledger::load(&dir.path).unwrap();
        (0..1000).for_each(|size| ledger.set_unit("a", entries(size)));
        ledger.save().unwrap();
        let ledger = Ledger::load(&dir.path).unwrap();
        assert!(ledger.stored_lines < 10);
        assert_eq!((ledger.entries("a"), ledger.lent.len()), (entries(999), 1));
    }

    #[test]
    fn a_reload_sees_what_another_process_wrote() {
        let dir = scratch();
        let mut ours = Ledger::load(&dir.path).unwrap();
        ours.set_unit("a", entries(1));
        ours.save().unwrap();
        let mut theirs = Ledger::load(&dir.path).unwrap();
        theirs.set_unit("a", entries(2));
        theirs.save().unwrap();
        assert_eq!(ours.reload(&dir.path).unwrap().entries("a"), entries(2));
    }

    #[test]
    fn a_later_format_is_refused() {
        let dir = scratch();
        write(&dir.path.join("ledger.jsonl"), "\n{\"format\":2}");
        assert!(Ledger::load(&dir.path).is_err());
    }
}
