//! Guarded merges of the files that all workspaces share, in both directions at once.
//!
//! A merge makes passes until one finds nothing to write. That last pass has read the host's file
//! back, so it is also the proof that everything arrived.

mod admit;
mod bag;
mod keyed;
mod lock;
mod log;
mod log_file;
mod map;
mod rows;
mod table;

use std::cell::Cell;
use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail};
use rayon::prelude::*;

use super::Syncer;
use super::hold::{HeldFiles, LEFT_OUT, Refusal};
use super::ledger::{Change, Cursor, HoldKind, MergeState};
use super::side::SharedFile;
use crate::error::one_line;
use crate::files::{Digest, Stamp};
use crate::manifest::{Merge, MergeFormat};
use crate::store::database::InUse;

const MAX_PASSES: usize = 6;

/// One shared file on both sides.
struct Job<'a> {
    syncer: &'a Syncer<'a>,
    merge: &'a Merge,
    host: SharedFile<'a>,
    boxed: SharedFile<'a>,
    /// The user prefers the box: records of the wrong shape are left out instead of stopping all.
    forced: bool,
    last_reading: Cell<Option<log::Reading>>,
}

/// What one pass found and did.
#[derive(Default)]
struct Pass {
    /// The host's and the box's, from before they were read.
    stamps: [Option<Stamp>; 2],
    added_to_host: usize,
    wrote_box: bool,
    /// Something must be looked at again, even if neither file changes.
    unfinished: bool,
    deferred: bool,
    /// Why a record of the box will never be published.
    left_out: Option<String>,
    torn: bool,
    missing: BTreeSet<String>,
    cursors: Option<[Cursor; 2]>,
    records: Vec<(Digest, Option<Digest>)>,
    known: Option<log::Known>,
}

impl Job<'_> {
    fn is_due(&self) -> bool {
        let (key, syncer) = (self.merge.path.as_str(), self.syncer);
        let is_settled = || {
            let stamps = self.host.stamp().ok().zip(self.boxed.stamp().ok()).map(<[_; 2]>::from);
            stamps.is_some() && stamps == self.state().settled.or(Some([None, None]))
        };
        !syncer.home.identity.skipped_merges.iter().any(|skipped| skipped == key)
            && (syncer.ledger.held.contains_key(key) || !is_settled())
    }

    /// Adds to `total` what must be counted even if a later pass fails.
    fn run(&self, total: &mut Pass) -> Result<Pass> {
        for number in 1..=MAX_PASSES {
            let mut pass =
                Pass { stamps: [self.host.stamp()?, self.boxed.stamp()?], ..Pass::default() };
            match self.merge.format {
                MergeFormat::Jsonl => self.merge_log(&mut pass)?,
                MergeFormat::JsonMap => self.merge_map(&mut pass)?,
                MergeFormat::Sqlite => self.merge_table(&mut pass)?,
            }
            total.added_to_host = total.added_to_host.max(pass.added_to_host);
            total.missing.append(&mut pass.missing);
            // A busy harness on the host can keep adding to the box for ever.
            pass.unfinished |= pass.wrote_box;
            if pass.added_to_host == 0 && (!pass.wrote_box || number >= MAX_PASSES / 2) {
                return Ok(pass);
            }
        }
        total.added_to_host = 0;
        bail!("something else keeps rewriting it")
    }

    fn state(&self) -> MergeState {
        self.syncer.ledger.merges.get(self.merge.path.as_str()).cloned().unwrap_or_default()
    }

    /// The error for a file that the manifest does not describe.
    fn mismatch(&self, side: &str, cause: impl std::fmt::Display) -> anyhow::Error {
        let line = self.syncer.harness.manifest.locate_value(self.merge.path.as_str());
        let reason = format!("the {side}'s file does not have the shape given at {line}: {cause}");
        anyhow!(Refusal::new(HoldKind::Damaged, reason))
    }

    fn leave_out_or_fail(&self, pass: &mut Pass, cause: String) -> Result<()> {
        if !self.forced {
            return Err(self.mismatch("box", cause));
        }
        pass.left_out = Some(cause);
        Ok(())
    }
}

impl<'a> Syncer<'a> {
    /// A merge that fails changes nothing on the host, and the others go on.
    pub(in crate::sync) fn merge_all(&mut self, prefer_box: &BTreeSet<String>) {
        let job = |merge: &'a Merge| {
            let key = merge.path.as_str();
            let (host, boxed) = (self.host.shared(key), self.boxed.shared(key));
            Job {
                syncer: self,
                merge,
                host,
                boxed,
                forced: prefer_box.contains(key),
                last_reading: Cell::default(),
            }
        };
        let jobs: Vec<_> = self
            .harness
            .manifest
            .enabled_merges()
            .map(|merge| (merge, job(merge)))
            .filter(|(_, job)| job.is_due())
            .collect();
        // Side by side, they share their waits for the disk.
        let run = |(merge, job): (&'a Merge, Job<'_>)| {
            let mut total = Pass::default();
            (merge, job.run(&mut total), total)
        };
        for (merge, outcome, total) in jobs.into_par_iter().map(run).collect::<Vec<_>>() {
            self.account_for(merge, outcome, total);
        }
    }

    fn account_for(&mut self, merge: &Merge, outcome: Result<Pass>, mut total: Pass) {
        let key = merge.path.as_str();
        let outcome = outcome.with_context(|| format!("cannot merge {}", self.host.tree.path(key)));
        self.arrival.prompts += if merge.prompts { total.added_to_host } else { 0 };
        self.report.missing.append(&mut total.missing);
        let settled = self.ledger.merges.get(key).and_then(|state| state.settled);
        let box_stamp = self.boxed.shared(key).stamp().ok().flatten();
        let files = HeldFiles::of_shared(key, box_stamp, merge.format);
        match outcome.and_then(|pass| self.conclude_merge(merge, pass, &files)) {
            Ok(()) => self.release(key, &files),
            Err(error) if error.is::<InUse>() && !self.alone => self.report.deferred = true,
            // The box has nothing to give, so nothing is waiting.
            Err(error)
                if box_stamp.is_none() || box_stamp == settled.and_then(|[_, boxed]| boxed) =>
            {
                self.release(key, &files);
                self.report.warnings.push(one_line(&error));
            }
            Err(error) => self.hold(key, &error, &files),
        }
    }

    fn conclude_merge(&mut self, merge: &Merge, pass: Pass, files: &HeldFiles) -> Result<()> {
        let key = merge.path.as_str();
        self.report.deferred |= pass.deferred;
        if let Some(cause) = &pass.left_out {
            let refusal =
                Refusal::new(HoldKind::Refused, format!("a record was left out: {cause}"));
            self.hold(&format!("{key}{LEFT_OUT}"), &anyhow!(refusal), files);
            self.ledger.write()?;
        }
        if pass.torn {
            self.report
                .warnings
                .push(format!("the box's {key} has a torn line, which is left out"));
        }
        self.note_store();
        pass.known.map(|known| known.save(self.home, merge)).transpose()?;
        if !pass.records.is_empty() {
            self.ledger.record(Change::Records(key.to_owned(), pass.records));
        }
        let before = self.ledger.merges.get(key).cloned().unwrap_or_default();
        let state = match pass.unfinished || pass.deferred {
            true => MergeState { settled: None, ..before.clone() },
            false => MergeState { settled: Some(pass.stamps), cursors: pass.cursors },
        };
        if state != before {
            self.ledger.record(Change::Merge(key.to_owned(), state));
        }
        Ok(())
    }

    /// Makes every record that only the box has a new one.
    pub(in crate::sync) fn forget_merges(&mut self) -> Result<()> {
        log::Known::forget_all(self.home)?;
        for (path, records) in self.ledger.records.clone() {
            self.ledger.record(Change::Records(
                path,
                records.into_keys().map(|key| (key, None)).collect(),
            ));
        }
        for path in self.ledger.merges.clone().into_keys() {
            self.ledger.record(Change::Merge(path, MergeState::default()));
        }
        Ok(())
    }
}
