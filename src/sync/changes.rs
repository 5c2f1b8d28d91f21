//! Finds the units that one side has changed since the ledger, by their stamps alone.

use std::time::SystemTime;

use rayon::prelude::*;

use super::Syncer;
use super::ledger::{Change, Entry, Ledger};
use super::side::Direction;
use crate::files::Tree;
use crate::manifest::Part;
use crate::store::{Shape, Unit, UnitFiles, Walker};

/// Fewer are not worth opening their parents again.
const UNITS_PER_THREAD: usize = 16;

pub struct Changed {
    pub key: String,
    pub unit: Unit,
    pub files: UnitFiles,
}

impl Changed {
    pub fn gone(key: &str) -> Self {
        Self { key: key.to_owned(), unit: Unit::default(), files: UnitFiles::default() }
    }
}

pub enum Finding {
    Changed(Changed),
    /// Unchanged, and cheaper to tell so from now on.
    Shape(Change),
}

/// Looks at `tree`, which is the side that `direction` leads from.
pub struct Lookout<'a> {
    pub tree: &'a Tree,
    pub direction: Direction,
    pub parts: &'a [Part],
    pub ledger: &'a Ledger,
}

impl Syncer<'_> {
    pub(super) fn changed(
        &mut self,
        direction: Direction,
        units: &[(&String, &Unit)],
    ) -> Vec<Changed> {
        let tree = &self.sides(direction).0.tree;
        let findings =
            Lookout { tree, direction, parts: self.parts(), ledger: &self.ledger }.find(units);
        self.take_note(findings)
    }

    pub(super) fn take_note(&mut self, findings: Vec<Finding>) -> Vec<Changed> {
        let mut changed = Vec::new();
        for finding in findings {
            match finding {
                Finding::Changed(one) => changed.push(one),
                Finding::Shape(shape) => self.ledger.record(shape),
            }
        }
        changed
    }
}

impl Lookout<'_> {
    pub fn find(&self, units: &[(&String, &Unit)]) -> Vec<Finding> {
        let began = SystemTime::now();
        let look = |walker: &mut Walker<'_>, (key, unit): &(&String, &Unit)| {
            self.look(walker, key, unit, began)
        };
        let units = units.par_iter().with_min_len(UNITS_PER_THREAD);
        units.map_init(|| Walker::new(self.tree, self.parts), look).flatten_iter().collect()
    }

    fn look(
        &self,
        walker: &mut Walker<'_>,
        key: &str,
        unit: &Unit,
        began: SystemTime,
    ) -> Option<Finding> {
        let Self { ledger, direction, .. } = *self;
        let (is_box, entries) = (direction == Direction::ToHost, ledger.units.get(key));
        let stamp = |entry: &Entry| if is_box { entry.boxed } else { entry.host };
        let recorded =
            || entries.into_iter().flatten().map(|(path, entry)| (path.as_str(), stamp(entry)));
        let is_held = is_box && ledger.held.contains_key(key);
        let shape = ledger.shapes[direction as usize].get(key).filter(|_| !is_held);
        if shape.is_some_and(|shape| shape.holds(walker, unit, recorded())) {
            return None;
        }
        let files = walker.files(unit);
        let found = files.files.iter().map(|(path, file)| (path.as_str(), file.stamp));
        let needs_word =
            is_held || !files.refused.is_empty() || (is_box && !files.special.is_empty());
        if needs_word || !found.eq(recorded()) {
            return Some(Finding::Changed(Changed {
                key: key.to_owned(),
                unit: unit.clone(),
                files,
            }));
        }
        let new =
            entries.and(Shape::of(&files, self.parts, began)).filter(|new| Some(new) != shape)?;
        Some(Finding::Shape(Change::Shape(key.to_owned(), direction, new)))
    }
}
