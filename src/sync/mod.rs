//! Keeps a box home and the host's store in step. Knows nothing of containers.
//!
//! What to do is decided from state alone: the host, the box and a ledger of what was last in step.
//! So recovery after a crash is the same code as teardown, run later. `docs/sync.md` has the rules.

mod batch;
mod bring_in;
mod changes;
mod compare;
mod grants;
mod hold;
pub mod kept;
mod ledger;
mod mend;
mod merge;
mod ownership;
mod publish;
mod replace;
mod shared;
mod side;
mod side_files;
#[cfg(test)]
mod tests;
mod transfer;
mod unclassified;
mod vet;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

pub use ledger::{Arrival, Held, HoldKind, Ledger};
pub use replace::restore;
pub use unclassified::{Classes, unknown_paths};

use self::ledger::{Change, MergeState};
use self::side::{Direction, Side};
use crate::files::Digest;
use crate::manifest::{Harness, Merge, Part};
use crate::plan::config::HistoryMode;
use crate::plan::workspace::Workspace;
use crate::state::BoxHome;
use crate::store::{Catalog, Listing, database};
use crate::ui::Ui;

/// What a sync has to tell, beside the holds and arrivals in the ledger.
#[derive(Debug, Default)]
pub struct Report {
    pub warnings: Vec<String>,
    /// Conversations that a prompt or an index of the box names, and that exist on neither side.
    pub missing: BTreeSet<String>,
    /// Why history did not arrive, where there is nothing to hold.
    pub faults: Vec<String>,
    /// Something was left for another run that is still using it.
    pub deferred: bool,
}

/// One sitting with a box home, under its lock.
pub struct Syncer<'a> {
    pub ledger: Ledger,
    pub report: Report,
    harness: &'a Harness,
    home: &'a BoxHome,
    host: Side,
    boxed: Side,
    store_dir: Utf8PathBuf,
    /// No box is running on this home, so nothing in it is open.
    alone: bool,
    /// The box was found to have something that the host lacks, and no publish has followed.
    has_unpublished: bool,
    ui: Ui,
    catalog: OnceLock<Catalog>,
    /// The host's conversation files whose names cannot be told from an id.
    unnamed_parts: OnceLock<Listing>,
    /// The units that the last listing of the box found.
    in_box: BTreeSet<String>,
    unclassified: Vec<Utf8PathBuf>,
    arrival: Arrival,
}

impl<'a> Syncer<'a> {
    pub fn open(home: &'a BoxHome, harness: &'a Harness, alone: bool, ui: Ui) -> Result<Self> {
        Self::with_ledger(Ledger::load(&home.dir)?, home, harness, alone, ui)
    }

    pub fn with_ledger(
        ledger: Ledger,
        home: &'a BoxHome,
        harness: &'a Harness,
        alone: bool,
        ui: Ui,
    ) -> Result<Self> {
        let mut syncer = Self {
            ledger,
            report: Report::default(),
            harness,
            home,
            host: Side::host(harness.store(), home.name()),
            boxed: Side::boxed(home.tree(harness.store())?, home.dir.join("staging")),
            store_dir: home.state.store_dir(harness),
            alone,
            has_unpublished: false,
            ui,
            catalog: OnceLock::new(),
            unnamed_parts: OnceLock::new(),
            in_box: BTreeSet::new(),
            unclassified: Vec::new(),
            arrival: Arrival::default(),
        };
        syncer.resolve_notes();
        syncer.notice_new_store()?;
        Ok(syncer)
    }

    /// Puts what is new in the box on the host. The holds in `prefer_box` are settled for the box.
    pub fn publish(&mut self, prefer_box: &BTreeSet<String>) -> Result<()> {
        let store_lock = self.lock_store()?;
        self.has_unpublished = false;
        self.publish_units(prefer_box)?;
        self.merge_all(prefer_box);
        drop(store_lock);
        if self.alone && !self.ledger.lent.is_empty() {
            // The box keeps its copy until the host's is on the disk.
            self.ledger.write()?;
            self.return_loans()?;
            let _store_lock = self.lock_store()?;
            self.merge_all(prefer_box);
        }
        self.finish()
    }

    /// Puts what is new on the host in the box, and the conversations in `asked` whoever's they are.
    pub fn bring_in(&mut self, asked: &[String]) -> Result<()> {
        (self.catalog, self.unnamed_parts) = Default::default();
        self.bring_in_units(asked)?;
        let store_lock = self.lock_store()?;
        self.merge_all(&BTreeSet::new());
        drop(store_lock);
        self.bring_in_side_files()?;
        self.finish()
    }

    /// Starts a receipt: later holds and arrivals have at least the tick that this returns.
    pub fn begin_receipt(&mut self) -> Result<u64> {
        if self.alone && !self.ledger.arrivals.is_empty() {
            self.ledger.record(Change::ArrivalsRead);
        }
        self.ledger.save().map(|()| self.ledger.next_tick())
    }

    /// Ends the sitting. A large catalog takes milliseconds to free, which nobody need wait for.
    pub fn into_ledger(self) -> Ledger {
        let catalog = self.catalog;
        rayon::spawn(move || drop(catalog));
        self.ledger
    }

    /// What the last publish found that the manifest does not class, as the box sees it.
    pub fn unclassified(&self) -> &[Utf8PathBuf] {
        &self.unclassified
    }

    pub fn is_alone(&self) -> bool {
        self.alone
    }

    pub fn has_unpublished(&self) -> bool {
        self.has_unpublished
    }

    fn note_unpublished(&mut self) -> Result<()> {
        self.has_unpublished = true;
        self.home.set_unsettled(true)
    }

    fn finish(&mut self) -> Result<()> {
        let arrival = std::mem::take(&mut self.arrival);
        if !arrival.conversations.is_empty() || arrival.prompts + arrival.other_files > 0 {
            self.ledger
                .record(Change::Arrived(Arrival { tick: self.ledger.next_tick(), ..arrival }));
        }
        self.note_store();
        let _ = self.boxed.clear_staging();
        self.ledger.save()
    }

    /// Keeps out agbox's other boxes. A harness on the host knows nothing of it.
    fn lock_store(&self) -> Result<crate::state::Lock> {
        crate::state::lock(&self.store_dir.join("lock"))
    }

    /// A store that is missing, or is not the directory that it was, has deleted nothing: what the
    /// box alone has is new to it.
    fn notice_new_store(&mut self) -> Result<()> {
        if self.ledger.store.is_none() || self.ledger.store == identity(self.harness.store()) {
            return Ok(());
        }
        self.note_unpublished()?;
        for (key, mut entries) in self.ledger.units.clone() {
            entries.retain(|path, _| {
                !self.host.tree.metadata(path).is_ok_and(|there| there.is_none())
            });
            self.ledger.set_unit(&key, entries);
        }
        self.forget_merges()?;
        self.ledger.record(Change::Store(None));
        Ok(())
    }

    /// Call it before any write that a crash could leave in a store which the ledger does not know.
    fn note_store(&mut self) {
        let store = identity(self.harness.store());
        if self.ledger.store.is_none() && store.is_some() {
            self.ledger.record(Change::Store(store));
        }
    }

    /// Makes the next merge look at every record again.
    fn unsettle_merges(&mut self) {
        for (path, state) in self.ledger.merges.clone() {
            self.ledger.record(Change::Merge(path, MergeState { settled: None, ..state }));
        }
    }

    fn remove_from_box(&self, path: &str) -> Result<()> {
        crate::files::write_step();
        Ok(database::with_sidecars(path).try_for_each(|path| self.boxed.tree.remove(&path))?)
    }

    fn sides(&self, direction: Direction) -> (&Side, &Side) {
        match direction {
            Direction::ToHost => (&self.boxed, &self.host),
            Direction::ToBox => (&self.host, &self.boxed),
        }
    }

    /// Whether the box has copies of this part, rather than the host's own directory.
    fn is_copied(&self, part: &Part) -> bool {
        !self.is_shared() || !part.is_shareable()
    }

    fn is_shared(&self) -> bool {
        self.home.identity.history == HistoryMode::Shared
    }

    fn parts(&self) -> &'a [Part] {
        &self.harness.manifest.parts
    }

    fn workspace(&self) -> &'a Workspace {
        &self.home.identity.workspace
    }

    fn work_dir(&self) -> Utf8PathBuf {
        self.home.dir.join("staging")
    }

    fn merge_named(&self, key: &str) -> Option<&'a Merge> {
        let path = key.strip_suffix(hold::LEFT_OUT).unwrap_or(key);
        self.harness.manifest.merges.iter().find(|merge| merge.path.as_str() == path)
    }

    fn warn_once(&mut self, message: String) {
        if self.ledger.first_time(&message) {
            self.report.warnings.push(message);
        }
    }
}

/// Inode numbers are reused at once, so the time of birth counts too where there is one.
fn identity(dir: &Utf8Path) -> Option<Digest> {
    let metadata = dir.metadata().ok()?;
    let born =
        metadata.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    let inode = std::os::unix::fs::MetadataExt::ino(&metadata);
    Some(Digest::of_all(
        [u128::from(inode), born.unwrap_or_default().as_nanos()].map(u128::to_le_bytes),
    ))
}
