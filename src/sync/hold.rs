//! History that cannot be published: recording why, keeping a copy, and settling it later.

use anyhow::Result;

use super::Syncer;
use super::kept::{About, Version, Why};
use super::ledger::{Change, Held, HoldKind};
use super::side::put;
use super::transfer::{Overtaken, copy_consistently};
use crate::error::one_line;
use crate::files::{Digest, Stamp, Unsynced};
use crate::manifest::{MergeFormat, Part, PartKind};
use crate::state::remove_all;
use crate::store::{Listing, UnitFiles, Walker};

/// Marks the records that a merge left out, as opposed to a merge that could not be made.
pub const LEFT_OUT: &str = "#left-out";

/// A reason to hold that is a judgement, where any other error is a failure.
#[derive(Debug)]
pub struct Refusal {
    kind: HoldKind,
    reason: String,
}

impl Refusal {
    pub fn new(kind: HoldKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into() }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Refusal {}

/// The box's files that a hold is about.
pub struct HeldFiles(Vec<(String, Stamp, PartKind)>);

impl HeldFiles {
    pub fn of_unit(unit: &UnitFiles, parts: &[Part]) -> Self {
        Self(
            unit.files
                .iter()
                .map(|(path, file)| (path.clone(), file.stamp, parts[file.part].kind))
                .collect(),
        )
    }

    pub fn of_shared(path: &str, stamp: Option<Stamp>, format: MergeFormat) -> Self {
        let kind = if format == MergeFormat::Sqlite { PartKind::Sqlite } else { PartKind::File };
        Self(stamp.map(|stamp| (path.to_owned(), stamp, kind)).into_iter().collect())
    }

    fn fingerprint(&self) -> Digest {
        Digest::of_all(self.0.iter().map(|(path, stamp, _)| format!("{path} {stamp:?}")))
    }
}

impl Syncer<'_> {
    /// Leaves the files in the box, where the user can go on with them, and copies them to where
    /// the box cannot delete them.
    pub(super) fn hold(&mut self, key: &str, error: &anyhow::Error, files: &HeldFiles) {
        let kind = match error.downcast_ref::<Refusal>() {
            Some(refusal) => refusal.kind,
            None if error.is::<Overtaken>() => HoldKind::Conflict,
            None => HoldKind::Failed,
        };
        let fingerprint = files.fingerprint();
        let before = self.ledger.held.get(key).cloned();
        let same = before.as_ref().filter(|before| before.fingerprint == fingerprint);
        let tick = same.map_or_else(|| self.ledger.next_tick(), |same| same.tick);
        let old_copy = before.as_ref().and_then(|before| before.copy.clone());
        let copy = match same {
            Some(same) if same.copy.is_some() && same.kind == kind => old_copy,
            _ => match self.copy_aside(key, kind, files) {
                Some(new) => {
                    self.end_copy(old_copy, same.is_some(), files);
                    Some(new)
                }
                None => old_copy,
            },
        };
        let held = Held { kind, reason: one_line(error), fingerprint, copy, tick };
        if before.as_ref() != Some(&held) {
            self.ledger.record(Change::Held(key.to_owned(), Some(held)));
        }
    }

    /// Ends a hold because the files are on the host now.
    pub(super) fn release(&mut self, key: &str, files: &HeldFiles) {
        if let Some(held) = self.ledger.held.get(key).cloned() {
            self.ledger.record(Change::Held(key.to_owned(), None));
            self.end_copy(held.copy, held.fingerprint == files.fingerprint(), files);
        }
    }

    /// On a full disk there is no copy, and the box home alone has the files.
    fn copy_aside(&self, key: &str, kind: HoldKind, files: &HeldFiles) -> Option<String> {
        let is_vetted =
            matches!(kind, HoldKind::Conflict | HoldKind::OpenOnHost | HoldKind::Damaged);
        let restorable = is_vetted && self.merge_named(key).is_none();
        let about = About { restorable, ..About::new(self.harness, key, Why::Held) };
        let small_enough =
            files.0.iter().filter(|(_, stamp, _)| stamp.size <= crate::store::MAX_FILE_BYTES);
        let paths: Vec<_> = small_enough.map(|(path, _, kind)| (path.as_str(), *kind)).collect();
        if paths.is_empty() {
            return None;
        }
        let mut unsynced = Unsynced::default();
        let version =
            Version::keep(&self.store_dir, about, &self.boxed.tree, paths, &mut unsynced).ok()?;
        unsynced.sync().ok().map(|()| version.id().to_owned())
    }

    /// Drops a copy that `is_redundant`, and keeps any other. One that stays marked as held by
    /// mistake only takes space.
    fn end_copy(&self, copy: Option<String>, is_redundant: bool, successor: &HeldFiles) {
        let Some(version) = copy.and_then(|id| Version::open(&self.store_dir, &id).ok()?) else {
            return;
        };
        let size = |path: &String| Some(version.tree().metadata(path).ok()??.len());
        let old_size: u64 = version.about.files.iter().filter_map(size).sum();
        let has_more = old_size >= successor.0.iter().map(|(_, stamp, _)| stamp.size).sum();
        let _ = match is_redundant {
            true => remove_all(&version.dir),
            false => version.set_aside(has_more).map(drop),
        };
    }

    /// A harness deletes history unasked, held history included.
    pub(super) fn put_back_held(&self) -> Result<()> {
        let holds = self.ledger.held.iter().filter(|(_, held)| held.kind != HoldKind::Refused);
        for id in holds.filter_map(|(_, held)| held.copy.as_ref()) {
            let Some(version) = Version::open(&self.store_dir, id)? else { continue };
            for path in &version.about.files {
                if self.boxed.tree.metadata(path).is_ok_and(|there| there.is_none()) {
                    let unsynced = &mut Unsynced::default();
                    let staged = self.boxed.staging_path(path, unsynced)?;
                    copy_consistently(&version.tree(), path, PartKind::File, &staged)?;
                    put(&self.boxed.tree, &staged, path, true, unsynced)?;
                }
            }
        }
        Ok(())
    }

    /// Settles a hold for the host: the box's version leaves the box and is kept. Returns it.
    pub fn give_up(&mut self, key: &str) -> Result<Option<Version>> {
        let Some(held) = self.ledger.held.get(key).cloned() else { return Ok(None) };
        let copy = held.copy.map(|id| Version::open(&self.store_dir, &id)).transpose()?.flatten();
        let mut kept = copy.map(|version| version.set_aside(true)).transpose()?;
        let (paths, fingerprint) = self.held_paths(key)?;
        if kept.is_some() && fingerprint == Some(held.fingerprint) {
            paths.iter().try_for_each(|path| self.remove_from_box(path))?;
        } else if !paths.is_empty() {
            let about = About { restorable: false, ..About::new(self.harness, key, Why::SetAside) };
            kept = Some(Version::take(&self.store_dir, about, &self.boxed.tree, &paths)?);
        }
        // The host's version comes in at the next launch, as if it were new.
        let mut entries = self.ledger.entries(key);
        entries.values_mut().for_each(|entry| entry.host = Stamp::default());
        self.ledger.set_unit(key, entries);
        self.ledger.record(Change::Held(key.to_owned(), None));
        self.ledger.save().map(|()| kept)
    }

    /// The box's paths that a hold is about, and their fingerprint if a copy can have them all.
    fn held_paths(&self, key: &str) -> Result<(Vec<String>, Option<Digest>)> {
        let (tree, parts) = (&self.boxed.tree, self.parts());
        if key.ends_with(LEFT_OUT) {
            return Ok((Vec::new(), None));
        } else if key.ends_with('/') || self.merge_named(key).is_some() {
            return Ok((vec![key.trim_end_matches('/').to_owned()], None));
        }
        let unit = Listing::read(tree, parts, |part| self.is_copied(part))?
            .units
            .swap_remove(key)
            .unwrap_or_default();
        let files = Walker::new(tree, parts).files(&unit);
        let fingerprint =
            files.refused.is_empty().then(|| HeldFiles::of_unit(&files, parts).fingerprint());
        Ok((unit.items.into_iter().map(|item| item.path).collect(), fingerprint))
    }
}
