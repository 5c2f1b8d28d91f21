//! Lands staged units in either direction, with the ledger written so that a crash at any step is
//! never mistaken for a conflict or a deletion.

use anyhow::Result;
use cap_std::fs::MetadataExt;
use rayon::prelude::*;

use super::Syncer;
use super::ledger::{Change, Entries, Entry, Note};
use super::side::Direction;
use super::transfer::{Staged, land};
use crate::files::Unsynced;

/// Bounds the open files and the space that staged copies take.
pub const UNITS_PER_BATCH: usize = 64;
const UNITS_PER_THREAD: usize = 8;

pub struct StagedUnit<'a> {
    pub key: String,
    /// The ledger's entries for the files that stay as they are.
    pub entries: Entries,
    pub files: Vec<Staged<'a>>,
    pub _lock: Option<crate::state::Lock>,
}

fn entry(file: &Staged<'_>, direction: Direction) -> Entry {
    let (host, boxed) = match direction {
        Direction::ToHost => (file.stamp, file.source_stamp),
        Direction::ToBox => (file.source_stamp, file.stamp),
    };
    Entry { digest: file.digest, host, boxed }
}

impl Syncer<'_> {
    /// Returns how each unit fared. On the host it has then been read back, and is on the disk once
    /// the ledger has been written.
    pub(super) fn land_batch(
        &mut self,
        units: &[StagedUnit<'_>],
        direction: Direction,
        mut unsynced: Unsynced,
    ) -> Result<Vec<Result<()>>> {
        if units.is_empty() {
            return Ok(Vec::new());
        }
        // An append needs no note: a log that starts with the other side's is known to be ahead.
        let notes = units.iter().flat_map(|unit| {
            unit.files.iter().filter(|file| !file.is_appended()).map(|file| Note {
                key: unit.key.clone(),
                path: file.path.clone(),
                entry: entry(file, direction),
                direction,
                inode: file.inode,
            })
        });
        self.note_store();
        self.ledger.record(Change::Notes(notes.collect()));
        if let Some(ledger) = self.ledger.write()?.filter(|_| direction == Direction::ToHost) {
            unsynced.add(ledger)?;
        }
        unsynced.sync()?;

        let (_, to) = self.sides(direction);
        let land_share = |share: &[StagedUnit<'_>]| {
            let mut unsynced = Unsynced::default();
            let outcomes: Vec<_> =
                share.iter().map(|unit| land(&unit.files, to, &mut unsynced)).collect();
            (outcomes, unsynced)
        };
        // On the host the order matters, as a harness may be looking.
        let share = if to.is_host() { units.len() } else { UNITS_PER_THREAD };
        let (outcomes, unsynced): (Vec<_>, Vec<_>) =
            units.par_chunks(share).map(land_share).unzip();
        unsynced.into_iter().for_each(|unsynced| self.ledger.write_only_after(unsynced));
        let mut outcomes: Vec<_> = outcomes.into_iter().flatten().collect();
        for (unit, outcome) in units.iter().zip(&mut outcomes) {
            if outcome.is_ok() && direction == Direction::ToHost {
                *outcome = unit.files.iter().try_for_each(|file| file.verify(&self.host));
            }
        }

        let landed: Vec<_> =
            units.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()).collect();
        self.ledger.notes.retain(|note| landed.iter().all(|(unit, _)| unit.key != note.key));
        for (unit, _) in landed {
            let mut entries = unit.entries.clone();
            entries
                .extend(unit.files.iter().map(|file| (file.path.clone(), entry(file, direction))));
            self.ledger.set_unit(&unit.key, entries);
        }
        self.adopt_landed_notes();
        Ok(outcomes)
    }

    /// Finishes the bookkeeping of a sync that crashed.
    pub(super) fn resolve_notes(&mut self) {
        if !self.ledger.notes.is_empty() {
            self.adopt_landed_notes();
        }
    }

    fn adopt_landed_notes(&mut self) {
        for note in std::mem::take(&mut self.ledger.notes) {
            let destination = self.sides(note.direction).1.tree.metadata(&note.path);
            if destination.is_ok_and(|file| file.is_some_and(|file| file.ino() == note.inode)) {
                let mut entries = self.ledger.entries(&note.key);
                entries.insert(note.path, note.entry);
                self.ledger.set_unit(&note.key, entries);
            }
        }
        self.ledger.record(Change::Notes(Vec::new()));
    }
}
