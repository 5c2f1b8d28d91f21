//! Brings in the files that travel with a transcript or a prompt, such as pasted text and images.
//! They are named after their content and shared by all workspaces, so only a reference tells
//! which ones a box may have.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::Result;
use memchr::memmem;

use super::Syncer;
use super::ledger::Change;
use super::side::Direction;
use crate::files::{Lines, Stamp, Tree};
use crate::manifest::{MergeFormat, PartKind};
use crate::store::{Item, Listing, MAX_FILE_BYTES};

impl Syncer<'_> {
    pub(super) fn is_side_file(&self, key: &str) -> bool {
        self.parts()
            .iter()
            .any(|part| part.reference.is_some() && part.path.match_start(key).is_some())
    }

    pub(super) fn bring_in_side_files(&mut self) -> Result<()> {
        let parts = self.parts();
        let listing = Listing::read(&self.host.tree, parts, |part| part.reference.is_some())?;
        if listing.units.is_empty() {
            return Ok(());
        }
        let (referenced, searched) = self.new_references()?;
        let is_referenced = |item: &Item| {
            let key = parts[item.part].path.match_start(&item.path).and_then(|found| found.key);
            key.is_some_and(|key| referenced.contains(key))
        };
        let units = listing.units.iter();
        let wanted = units.filter(|(key, unit)| {
            self.ledger.units.contains_key(*key) || is_referenced(&unit.items[0])
        });
        let wanted: Vec<_> = wanted.collect();
        let changed = self.changed(Direction::ToBox, &wanted);
        self.update_box(&changed)?;
        searched.into_iter().for_each(|change| self.ledger.record(change));
        Ok(())
    }

    /// The keys in this workspace's transcripts and logs that changed since they were last searched.
    fn new_references(&self) -> Result<(BTreeSet<String>, Vec<Change>)> {
        let parts = self.parts();
        let (own, units) = (self.own_units()?, &self.catalog()?.listing.units);
        let transcripts =
            (own.iter().chain(self.ledger.lent.keys()).filter_map(|key| units.get(key)))
                .flat_map(|unit| unit.mains(parts))
                .filter(|item| parts[item.part].kind == PartKind::Jsonl)
                .map(|item| (&self.host.tree, item.path.as_str()));
        let logs = self
            .harness
            .manifest
            .enabled_merges()
            .filter(|merge| merge.format == MergeFormat::Jsonl);
        let logs = logs.map(|merge| (&self.boxed.tree, merge.path.as_str()));
        let (mut keys, mut searched) = (BTreeSet::new(), Vec::new());
        for (tree, path) in transcripts.chain(logs) {
            // One that cannot be read has been reported by the step that copies or merges it.
            if let Ok(Some(stamp)) = self.search(tree, path, &mut keys) {
                searched.push(Change::Searched(path.to_owned(), stamp));
            }
        }
        Ok((keys, searched))
    }

    fn search(
        &self,
        tree: &Tree,
        path: &str,
        keys: &mut BTreeSet<String>,
    ) -> Result<Option<Stamp>> {
        let file = tree.open(path)?;
        let stamp = Stamp::of(&file.metadata()?);
        if self.ledger.searched.get(path) == Some(&stamp) || stamp.size > MAX_FILE_BYTES {
            return Ok(None);
        }
        let markers: Vec<_> = self
            .parts()
            .iter()
            .filter_map(|part| part.reference.as_ref())
            .map(memmem::Finder::new)
            .collect();
        let mut lines = Lines::new(file.take(stamp.size));
        while let Some(line) = lines.next_line()? {
            for marker in &markers {
                for start in marker.find_iter(line.text).map(|at| at + marker.needle().len()) {
                    let key = line.text[start..]
                        .iter()
                        .take(255)
                        .take_while(|byte| byte.is_ascii_alphanumeric());
                    keys.insert(key.map(|byte| char::from(*byte)).collect());
                }
            }
        }
        Ok(Some(stamp))
    }
}
