//! Finds the units that one side has changed since the ledger, by their stamps alone.

use std::time::SystemTime;

use rayon::prelude::*;

use super::Syncer;
use super::ledger::{Change, Entry};
use super::side::Direction;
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

enum Finding {
    Changed(Changed),
    /// Unchanged, and cheaper to tell so from now on.
    Shape(Change),
}

impl Syncer<'_> {
    /// Looks at the side that `direction` leads from.
    pub(super) fn changed(
        &mut self,
        direction: Direction,
        units: &[(&String, &Unit)],
    ) -> Vec<Changed> {
        let (tree, began) = (&self.sides(direction).0.tree, SystemTime::now());
        let look = |walker: &mut Walker<'_>, (key, unit): &(&String, &Unit)| {
            self.look(direction, walker, key, unit, began)
        };
        let units = units.par_iter().with_min_len(UNITS_PER_THREAD);
        let findings: Vec<_> =
            units.map_init(|| Walker::new(tree, self.parts()), look).flatten_iter().collect();
        let mut changed = Vec::new();
        for finding in findings {
            match finding {
                Finding::Changed(one) => changed.push(one),
                Finding::Shape(shape) => self.ledger.record(shape),
            }
        }
        changed
    }

    fn look(
        &self,
        direction: Direction,
        walker: &mut Walker<'_>,
        key: &str,
        unit: &Unit,
        began: SystemTime,
    ) -> Option<Finding> {
        let is_box = direction == Direction::ToHost;
        let stamp = |entry: &Entry| if is_box { entry.boxed } else { entry.host };
        let recorded = || {
            let entries = self.ledger.units.get(key).into_iter().flatten();
            entries.map(|(path, entry)| (path.as_str(), stamp(entry)))
        };
        let is_held = is_box && self.ledger.held.contains_key(key);
        let shape = self.ledger.shapes[direction as usize].get(key).filter(|_| !is_held);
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
        let new = Shape::of(&files, self.parts(), began).filter(|new| Some(new) != shape);
        let new = new.filter(|_| self.ledger.units.contains_key(key))?;
        Some(Finding::Shape(Change::Shape(key.to_owned(), direction, new)))
    }
}
