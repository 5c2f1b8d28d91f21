//! Puts the box's new and changed conversations on the host, or holds them.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;

use anyhow::{Result, anyhow, bail, ensure};

use super::Syncer;
use super::batch::{StagedUnit, UNITS_PER_BATCH};
use super::changes::{Changed, Lookout};
use super::compare::{Comparer, Comparison, Verdict, View, is_log};
use super::hold::{HeldFiles, Refusal};
use super::ledger::{HoldKind, Ledger};
use super::mend::reclaim;
use super::replace::{Presence, make_way, presence};
use super::side::Direction;
use super::transfer::Staged;
use super::unclassified::unknown_paths;
use super::vet::vet_integrity;
use crate::files::Unsynced;
use crate::store::database::InUse;
use crate::store::{Catalog, Claim, FileEntry, Item, Listing, Unit, UnitFiles, Walker};

impl<'a> Syncer<'a> {
    pub(super) fn publish_units(&mut self, prefer_box: &BTreeSet<String>) -> Result<()> {
        if self.ledger.is_staging && self.host.sweep_staging(self.parts()).is_ok() {
            self.ledger.set_staging(false);
        }
        if self.alone {
            self.mend_store();
            self.put_back_held()?;
        }
        let (listing, gone) = self.list_box()?;
        // A new conversation need not wait until every old one has been checked for changes.
        let is_new =
            |key: &String| Unit::is_conversation(key) && !self.ledger.units.contains_key(key);
        let has_new = listing.units.keys().any(is_new);
        let (later, first): (Vec<_>, Vec<_>) = listing
            .units
            .iter()
            .partition(|(key, _)| has_new && Unit::is_conversation(key) && !is_new(key));
        let mut changed = self.changed(Direction::ToHost, &first);
        changed.extend(gone);

        let (tree, parts) = (&self.boxed.tree.clone(), self.parts());
        let ledger = if later.is_empty() { Ledger::default() } else { self.ledger.copy_of_units() };
        let (home, harness) = (self.home, self.harness);
        let (published, (findings, unknown)) = rayon::join(
            || self.publish_changed(changed, prefer_box),
            // It owns the copy, so that freeing it does not hold up this thread either.
            move || {
                let lookout =
                    Lookout { tree, direction: Direction::ToHost, parts, ledger: &ledger };
                (lookout.find(&later), unknown_paths(home, harness))
            },
        );
        let strays = listing.strays.iter().map(|stray| harness.store().join(stray));
        self.unclassified = unknown.into_iter().chain(strays).collect();
        published?;
        let changed = self.take_note(findings);
        self.publish_changed(changed, prefer_box)?;
        self.unnamed_parts.take();
        Ok(())
    }

    /// Also returns the units that the box has deleted.
    fn list_box(&mut self) -> Result<(Listing, Vec<Changed>)> {
        let parts = self.parts();
        let listing = Listing::read(&self.boxed.tree, parts, |part| self.is_copied(part))?;
        self.in_box = listing.units.keys().cloned().collect();
        let nothing = HeldFiles::of_unit(&UnitFiles::default(), parts);
        let unreadable: BTreeSet<_> =
            listing.unreadable.iter().map(|(top, _)| format!("{top}/")).collect();
        for (key, (_, cause)) in unreadable.iter().zip(&listing.unreadable) {
            let refusal = Refusal::new(
                HoldKind::Refused,
                format!("the box's directory cannot be read: {cause}"),
            );
            self.hold(key, &anyhow!(refusal), &nothing);
        }

        let ledger = &self.ledger;
        let is_gone = |key: &&String| {
            self.alone && !listing.units.contains_key(*key) && !unreadable.contains(*key)
        };
        // Refused history that the box has deleted stays held, with its copy, until it is settled.
        let empty_holds = ledger
            .held
            .iter()
            .filter(|(key, held)| held.copy.is_none() && self.merge_named(key).is_none());
        let recorded = ledger
            .units
            .keys()
            .filter(|key| unreadable.is_empty() && !ledger.held.contains_key(*key));
        let gone: BTreeSet<_> =
            recorded.chain(empty_holds.map(|(key, _)| key)).filter(is_gone).collect();
        let gone = gone.into_iter().map(|key| Changed::gone(key)).collect();
        Ok((listing, gone))
    }

    fn publish_changed(
        &mut self,
        mut changed: Vec<Changed>,
        prefer_box: &BTreeSet<String>,
    ) -> Result<()> {
        for Changed { unit, files, .. } in changed.iter_mut().filter(|_| self.alone) {
            if unit.items.iter().filter(|item| reclaim(&self.boxed.tree, &item.path)).count() > 0 {
                *files = Walker::new(&self.boxed.tree, self.parts()).files(unit);
            }
        }
        // Side files and plans first, so that no transcript arrives before what it refers to.
        changed.sort_by_key(|changed| Unit::is_conversation(&changed.key));
        for batch in changed.chunks(UNITS_PER_BATCH) {
            let has_leftovers = self.ledger.is_staging;
            self.ledger.set_staging(true);
            self.ledger.write()?;
            self.publish_batch(batch, prefer_box);
            self.ledger.set_staging(self.host.clear_staging().is_err() || has_leftovers);
        }
        Ok(())
    }

    fn publish_batch(&mut self, batch: &[Changed], prefer_box: &BTreeSet<String>) {
        let mut unsynced = Unsynced::default();
        let (mut staged, mut sources) = (Vec::new(), Vec::new());
        for changed in batch {
            match self.stage_for_host(changed, prefer_box.contains(&changed.key), &mut unsynced) {
                Ok(Some((unit, claim))) => {
                    staged.push(unit);
                    sources.push((changed, claim));
                }
                outcome => self.conclude(changed, outcome.map(drop)),
            }
        }
        let outcomes =
            self.land_batch(&staged, Direction::ToHost, unsynced).unwrap_or_else(|error| {
                staged.iter().map(|_| Err(anyhow!(crate::error::one_line(&error)))).collect()
            });
        for ((changed, claim), outcome) in sources.into_iter().zip(outcomes) {
            if outcome.is_ok() {
                self.count_arrival(changed, claim);
            }
            self.conclude(changed, outcome);
        }
    }

    /// `first_claim` is what a conversation that is new to the host says of itself.
    fn count_arrival(&mut self, Changed { key, unit, .. }: &Changed, first_claim: Option<Claim>) {
        match unit.main(self.parts()) {
            Some(_) => self.arrival.conversations.push(key.clone()),
            None => self.arrival.other_files += 1,
        }
        if let Some(Claim { workspace, parent }) = first_claim {
            let workspace = workspace.unwrap_or_else(|| self.workspace().resolved.clone());
            Catalog::remember(&self.store_dir, key, workspace, parent);
        }
    }

    /// Ends or renews the unit's hold, given how publishing the rest of it went.
    fn conclude(&mut self, changed: &Changed, outcome: Result<()>) {
        let Changed { key, unit, files } = changed;
        let parts = self.parts();
        for path in &files.special {
            self.warn_once(format!(
                "{path} is a link, a special file or not named in UTF-8, so it stays in the box"
            ));
        }
        let lost_main = unit.items.iter().find(|item| !item.regular && parts[item.part].main);
        let lost_main = lost_main.map(|item| format!("{} is a link or a special file", item.path));
        let refused =
            files.refused.first().map(|(path, cause)| format!("{path} stays in the box: {cause}"));
        let outcome = outcome.and_then(|()| match lost_main.or(refused) {
            Some(reason) => bail!(Refusal::new(HoldKind::Refused, reason)),
            None => Ok(()),
        });
        let held_files = HeldFiles::of_unit(files, parts);
        match outcome {
            Ok(()) => self.release(key, &held_files),
            Err(error) if error.is::<InUse>() && !self.alone => self.report.deferred = true,
            Err(error) => self.hold(key, &error, &held_files),
        }
    }

    fn stage_for_host(
        &mut self,
        Changed { key, unit, files: in_box }: &Changed,
        forced: bool,
        unsynced: &mut Unsynced,
    ) -> Result<Option<(StagedUnit<'a>, Option<Claim>)>> {
        let parts = self.parts();
        ensure!(
            self.alone
                || matches!(presence(self.harness, &self.boxed.tree, key), Presence::Closed(_)),
            InUse
        );
        let host_unit = self.host_unit(key, unit)?;
        let on_host = Walker::new(&self.host.tree, parts).files(&host_unit);
        // A crash can leave the directories of a first publish with nothing in them.
        if !in_box.files.is_empty() && !on_host.files.is_empty() {
            self.vet_name(key, &host_unit)?;
        }
        self.disarm_grants(in_box)?;
        let mut comparison = self.compare(key, &on_host, in_box)?;
        if let Some((path, cause)) = on_host.refused.first() {
            bail!("cannot read the host's {path}: {cause}");
        }
        // A harness that was killed at birth leaves an empty file, which holds no history.
        comparison.differences.retain(|(path, _)| {
            let is_empty_main = |file: &FileEntry| parts[file.part].main && file.stamp.size == 0;
            on_host.files.contains_key(path) || !in_box.files.get(path).is_some_and(is_empty_main)
        });
        self.mark_for_return(&mut comparison);
        if !comparison.box_has_news() {
            self.ledger.set_unit(key, comparison.entries);
            return Ok(None);
        }

        let changed_on_host =
            comparison.has(&[Verdict::ChangedOnHost]) && Unit::is_conversation(key);
        let is_conflict = changed_on_host || comparison.has(&[Verdict::ChangedOnBoth]);
        let mut outgoing = vec![Verdict::ChangedInBox, Verdict::ChangedOnBoth];
        outgoing.extend(Unit::is_conversation(key).then_some(Verdict::DeletedOnHost));
        outgoing.extend(changed_on_host.then_some(Verdict::ChangedOnHost));
        let mut files = Vec::new();
        for (path, file) in
            comparison.paths(&outgoing).filter_map(|path| Some((path, in_box.files.get(path)?)))
        {
            ensure!(
                !on_host.special.iter().any(|link| link == path),
                "the host's {path} is a link or a special file"
            );
            let replaces = on_host.files.get(path).map(|file| file.stamp);
            let staged = Staged::new(
                &self.boxed.tree,
                &self.host,
                path,
                &parts[file.part],
                replaces,
                unsynced,
            )?;
            ensure!(self.alone || (staged.source_stamp == file.stamp && is_whole(&staged)?), InUse);
            files.push(staged);
        }

        unsynced.start();
        let findings: Vec<_> = files.iter().map(|file| self.examine(file)).collect();
        let claim = self.vet_owner(key, &files, &findings, &host_unit)?;
        let verdict = vet_integrity(&findings).and_then(|()| match forced {
            true => Ok(()),
            false if is_conflict => bail!(Refusal::new(
                HoldKind::Conflict,
                "it changed both on the host and in the box"
            )),
            false => self.vet_content(&files, claim.as_ref(), &host_unit),
        });
        // Beside another run, what looks damaged may only be half written.
        ensure!(verdict.is_ok() || self.alone || is_conflict, InUse);
        verdict?;
        let is_new = Unit::is_conversation(key)
            && host_unit.main(parts).is_none()
            && !self.ledger.lent.contains_key(key);
        let claim = is_new.then(|| claim.unwrap_or_default());
        let files = files.into_iter().zip(findings).filter(|(_, found)| !found.is_blank);
        let mut files: Vec<_> = files.map(|(file, _)| file).collect();
        if files.is_empty() {
            return Ok(None);
        }
        let lock =
            make_way(self.harness, &self.store_dir, &self.host, key, &mut files, forced, unsynced)?;
        Ok(Some((
            StagedUnit { key: key.clone(), entries: comparison.entries, files, _lock: lock },
            claim,
        )))
    }

    /// A launch looks only at the host's stamps, so what the box deleted must look changed there.
    fn mark_for_return(&self, Comparison { entries, differences }: &mut Comparison) {
        for (path, _) in differences.iter().filter(|(_, verdict)| {
            matches!(verdict, Verdict::DeletedInBox | Verdict::ChangedOnHost)
        }) {
            entries.entry(path.clone()).and_modify(|entry| entry.host = Default::default());
        }
    }

    fn host_unit(&self, key: &str, in_box: &Unit) -> Result<Unit> {
        if Unit::is_conversation(key) {
            return self.host_conversation(key);
        }
        let parts = self.parts();
        let part = in_box.items.first().map(|item| item.part);
        let part =
            part.or_else(|| parts.iter().position(|part| part.path.match_start(key).is_some()));
        let item = part
            .map(|part| Item::probe(&self.host.tree, parts, part, key.to_owned()))
            .transpose()?;
        Ok(Unit { items: item.flatten().into_iter().collect() })
    }

    pub(super) fn compare(
        &self,
        key: &str,
        on_host: &UnitFiles,
        in_box: &UnitFiles,
    ) -> Result<Comparison> {
        let comparer = Comparer {
            parts: self.parts(),
            work: &self.work_dir(),
            host: View { tree: &self.host.tree, unit: on_host },
            boxed: View { tree: &self.boxed.tree, unit: in_box },
        };
        comparer.compare(self.ledger.entries(key))
    }
}

/// A log that another box is writing may stop in the middle of a line.
fn is_whole(file: &Staged<'_>) -> Result<bool> {
    let mut last = [b'\n'];
    if is_log(file.part, &file.path) && file.stamp.size > 0 {
        std::fs::File::open(&file.copy)?.read_exact_at(&mut last, file.stamp.size - 1)?;
    }
    Ok(last == *b"\n")
}
