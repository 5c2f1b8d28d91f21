//! Puts this workspace's conversations in the box, and takes out those that no longer belong there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use camino::Utf8Path;
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::Syncer;
use super::batch::{StagedUnit, UNITS_PER_BATCH};
use super::changes::Changed;
use super::compare::Verdict;
use super::ledger::{Change, Entries};
use super::side::Direction;
use super::transfer::Staged;
use crate::error::{one_line, refusal};
use crate::files::{Unsynced, entries, split};
use crate::state::Lock;
use crate::store::{Listing, Unit, UnitFiles, Walker, database};

/// A first copy of this many bytes is long enough for a progress bar.
const MUCH_TO_COPY: u64 = 100 << 20;

/// What has to happen to one unit in the box.
enum Step<'a> {
    Nothing,
    /// The box has news of its own, which the next publish deals with.
    Wait,
    Update {
        unit: StagedUnit<'a>,
        leaving: Vec<String>,
    },
}

impl<'a> Syncer<'a> {
    pub(super) fn bring_in_units(&mut self, asked: &[String]) -> Result<()> {
        for id in asked {
            let exists =
                !self.host_conversation(id)?.items.is_empty() || self.ledger.held.contains_key(id);
            let hint = "give the whole id, or its start to `agbox resume`; `agbox history --all` lists them";
            ensure!(
                exists || self.in_box.contains(id),
                refusal(format!("there is no conversation {id}"), hint)
            );
        }
        if self.is_shared() {
            return Ok(());
        }
        self.note_nested_repositories()?;
        let mut wanted = self.own_units()?;
        self.lend(asked, &mut wanted)?;
        let units = wanted.iter().map(|key| Ok((key, self.presumed_on_host(key)?)));
        let units = units.collect::<Result<Vec<_>>>()?;
        let units: Vec<_> = units.iter().map(|(key, unit)| (*key, unit)).collect();
        let mut changed = self.changed(Direction::ToBox, &units);
        let is_unwanted = |key: &&String| !wanted.contains(*key) && !self.is_side_file(key);
        if self.alone {
            changed
                .extend(self.ledger.units.keys().filter(is_unwanted).map(|key| Changed::gone(key)));
        }
        let stale = self.update_box(&changed)?;
        // Continuing it from an old state would end in a conflict.
        if let Some(cause) = asked.iter().find_map(|id| stale.get(id)) {
            return Err(refusal(cause, "mend that and try again"));
        }
        self.forget_returned_loans(&wanted)
    }

    /// The keys of the host's units that belong in this box.
    pub(super) fn own_units(&self) -> Result<BTreeSet<String>> {
        let catalog = self.catalog()?;
        let mut verdicts = HashMap::<&str, (bool, bool)>::default();
        let mut own = BTreeSet::new();
        let made_here =
            |key: &str| self.ledger.units.contains_key(key) && !self.ledger.lent.contains_key(key);
        for (key, unit, owner) in catalog.units() {
            let is_own = match owner.and_then(|owner| owner.workspace.as_deref()) {
                Some(dir) => {
                    let verdict = verdicts.entry(dir.as_str());
                    let (is_own, is_inside) = *verdict.or_insert_with(|| {
                        (self.is_own_directory(dir), self.workspace().contains(dir))
                    });
                    is_own || (is_inside && made_here(key))
                }
                None if self.parts()[unit.items[0].part].path.has_repository() => {
                    self.is_own_repository_item(&unit.items[0])?
                }
                None => made_here(key),
            };
            own.extend(is_own.then(|| key.clone()));
        }
        let unlisted =
            self.ledger.units.keys().filter(|key| !catalog.listing.units.contains_key(*key));
        own.extend(unlisted.filter(|key| made_here(key) && !self.is_side_file(key)).cloned());
        Ok(own)
    }

    fn note_nested_repositories(&mut self) -> Result<()> {
        let dirs: HashSet<&str> = self
            .catalog()?
            .conversations()
            .filter_map(|(_, _, owner)| Some(owner.workspace.as_ref()?.as_str()))
            .collect();
        let nested = dirs
            .into_iter()
            .filter_map(|dir| self.workspace().nested_repository(Utf8Path::new(dir)));
        let new: BTreeSet<_> = nested.filter(|dir| !self.ledger.nested.contains(dir)).collect();
        new.into_iter().for_each(|dir| self.ledger.record(Change::Nested(dir)));
        Ok(())
    }

    /// Adds the conversations that the user asked for, with their subagents.
    fn lend(&mut self, asked: &[String], wanted: &mut BTreeSet<String>) -> Result<()> {
        if asked.is_empty() {
            return Ok(());
        }
        let catalog = self.catalog()?;
        let is_asked = |id: &str| {
            catalog.lineage(id).any(|ancestor| asked.iter().any(|asked| asked == ancestor))
        };
        let loans =
            catalog.conversations().filter(|(id, _, _)| !wanted.contains(*id) && is_asked(id));
        let loans: Vec<_> =
            loans.map(|(id, _, owner)| (id.to_owned(), owner.workspace.clone())).collect();
        for (id, workspace) in loans {
            wanted.insert(id.clone());
            self.ledger.record(Change::Lent(id, workspace));
            self.unsettle_merges();
        }
        Ok(())
    }

    /// Takes out the lent conversations that have been published.
    pub(super) fn return_loans(&mut self) -> Result<()> {
        let loans: Vec<_> = self.ledger.lent.keys().map(|id| Changed::gone(id)).collect();
        self.update_box(&loans)?;
        self.forget_returned_loans(&BTreeSet::new())
    }

    fn forget_returned_loans(&mut self, wanted: &BTreeSet<String>) -> Result<()> {
        let has_left = |id: &&String| !self.ledger.units.contains_key(*id) && !wanted.contains(*id);
        let returned: Vec<_> = self.ledger.lent.keys().filter(has_left).cloned().collect();
        if returned.is_empty() || !self.alone {
            return Ok(());
        }
        for glob in &self.harness.manifest.local.derived {
            let place = self.harness.resolve(glob);
            let (dir, pattern) = split(place.as_str());
            let tree = self.home.tree(dir.into())?;
            let Ok(listing) = tree.dir("") else { continue };
            for (name, _) in entries(&listing)?
                .flatten()
                .filter(|(name, _)| fast_glob::glob_match(pattern, name))
            {
                tree.remove(&name)?;
            }
        }
        returned.into_iter().for_each(|id| self.ledger.record(Change::Returned(id)));
        self.unsettle_merges();
        Ok(())
    }

    /// Makes the box's copy of each unit match the given files of the host; none takes it out.
    /// Returns the units for which that failed, each with its warning.
    pub(super) fn update_box(&mut self, changed: &[Changed]) -> Result<BTreeMap<String, String>> {
        let mut stale = BTreeMap::new();
        if changed.is_empty() {
            return Ok(stale);
        }
        let listing = Listing::read(&self.boxed.tree, self.parts(), |part| self.is_copied(part))?;
        let size = |units: &[Changed]| -> u64 {
            units
                .iter()
                .flat_map(|unit| unit.files.files.values())
                .map(|file| file.stamp.size)
                .sum()
        };
        let progress = self
            .ui
            .quiet(size(changed) < MUCH_TO_COPY)
            .progress("copying history in", size(changed));
        for batch in changed.chunks(UNITS_PER_BATCH) {
            let stage = |Changed { key, files: on_host, .. }: &Changed| {
                self.stage_for_box(key, on_host, listing.units.get(key))
            };
            let steps: Vec<_> = batch.par_iter().with_min_len(4).map(stage).collect();
            let mut staged = Vec::new();
            for (Changed { key, files: on_host, .. }, step) in batch.iter().zip(steps) {
                for (path, cause) in &on_host.refused {
                    self.warn_once(format!("{path} is not brought into the box: {cause}"));
                }
                match step {
                    Ok(Step::Nothing) => {}
                    Ok(Step::Wait) => self.note_unpublished()?,
                    Ok(Step::Update { unit, leaving }) => {
                        leaving.iter().try_for_each(|path| self.remove_from_box(path))?;
                        match unit.files.is_empty() {
                            true => self.ledger.set_unit(key, unit.entries),
                            false => staged.push(unit),
                        }
                    }
                    Err(error) => stale.extend([self.warn_not_brought_in(key, &error)]),
                }
            }
            let outcomes = self.land_batch(&staged, Direction::ToBox, Unsynced::default())?;
            for (unit, outcome) in staged.iter().zip(outcomes) {
                stale
                    .extend(outcome.err().map(|error| self.warn_not_brought_in(&unit.key, &error)));
            }
            progress.inc(size(batch));
        }
        Ok(stale)
    }

    /// Beside another run, a file may be replaced only under the harness's own lock, which shows that
    /// no box has the conversation open. Appending to a log takes nothing away from one that has.
    fn close_in_box(&self, key: &str, files: &[Staged<'_>]) -> Result<Option<Lock>> {
        let tree = &self.boxed.tree;
        let path =
            self.harness.manifest.conversation.lock.as_ref().and_then(|lock| lock.path_of(key));
        let lock = path.filter(|_| Unit::is_conversation(key)).map(|path| {
            tree.make_dir(split(&path).0, &mut Unsynced::default())?;
            tree.open_with(&path, cap_std::fs::OpenOptions::new().write(true).create(true))
        });
        let lock = lock.transpose()?.map(Lock::try_take);
        let has_log = |file: &Staged<'_>| {
            !tree.metadata(&database::log_of(&file.path)).is_ok_and(|log| log.is_none())
        };
        let is_safe = match &lock {
            Some(lock) => lock.is_some() && !files.iter().any(has_log),
            None => files.iter().all(|file| file.replaces.is_none() || file.is_appended()),
        };
        ensure!(
            is_safe,
            "another run in this workspace may have it open; end that run before you continue it"
        );
        Ok(lock.flatten())
    }

    fn warn_not_brought_in(&mut self, key: &str, error: &anyhow::Error) -> (String, String) {
        let warning = format!("the box does not have the host's latest {key}: {}", one_line(error));
        self.report.warnings.push(warning.clone());
        (key.to_owned(), warning)
    }

    fn stage_for_box(
        &self,
        key: &str,
        on_host: &UnitFiles,
        unit: Option<&Unit>,
    ) -> Result<Step<'a>> {
        let parts = self.parts();
        let in_box =
            unit.map(|unit| Walker::new(&self.boxed.tree, parts).files(unit)).unwrap_or_default();
        if self.ledger.held.contains_key(key) {
            return Ok(Step::Nothing);
        }
        let mut comparison = self.compare(key, on_host, &in_box)?;
        if comparison.box_has_news() {
            return Ok(Step::Wait);
        }
        if !self.alone {
            comparison.differences.retain(|(_, verdict)| {
                *verdict == Verdict::ChangedOnHost || in_box.files.is_empty()
            });
        }
        let mut files = Vec::new();
        for path in comparison.paths(&[Verdict::ChangedOnHost, Verdict::DeletedInBox]) {
            let (part, replaces) =
                (&parts[on_host.files[path].part], in_box.files.get(path).map(|file| file.stamp));
            files.push(Staged::new(
                &self.host.tree,
                &self.boxed,
                path,
                part,
                replaces,
                &mut Unsynced::default(),
            )?);
        }
        let lock = if self.alone || in_box.files.is_empty() || files.is_empty() {
            None
        } else {
            self.close_in_box(key, &files)?
        };
        let mut leaving: Vec<_> =
            comparison.paths(&[Verdict::DeletedOnHost]).map(str::to_owned).collect();
        comparison.entries.retain(|path, _| !leaving.contains(path));
        // Its directories go too, unless they hold something that was never published.
        if self.alone
            && on_host.files.is_empty()
            && on_host.refused.is_empty()
            && in_box.refused.is_empty()
            && in_box.special.is_empty()
        {
            leaving.extend(unit.iter().flat_map(|unit| &unit.items).map(|item| item.path.clone()));
            comparison.entries = Entries::new();
        }
        Ok(Step::Update {
            unit: StagedUnit {
                key: key.to_owned(),
                entries: comparison.entries,
                files,
                _lock: lock,
            },
            leaving,
        })
    }
}
