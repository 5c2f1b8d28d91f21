//! Tells that no file of a unit has come or gone without listing its directories, which costs
//! several times more than looking at them.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Unit, UnitFiles, Walker};
use crate::files::{Digest, Revision, Stamp};
use crate::manifest::Part;

/// A clock that gives no fractions of a second may move only every other one.
const COARSE_TICK: Duration = Duration::from_secs(3);
const FINE_TICK: Duration = Duration::from_millis(50);

/// A unit's directories, each after its parent, and a digest of their revisions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape(Vec<String>, Digest);

impl Shape {
    /// `began` is from before the walk. `None` if there is no directory, or if one changed so
    /// shortly before that a further change could have the same time.
    pub fn of(files: &UnitFiles, parts: &[Part], began: SystemTime) -> Option<Self> {
        let (paths, revisions): (Vec<_>, Vec<_>) = files.dirs.iter().cloned().unzip();
        let is_at_rest = |revision: &Revision| {
            let tick = if revision.changed % 1_000_000_000 == 0 { COARSE_TICK } else { FINE_TICK };
            Stamp { size: 0, modified: revision.changed }.time() + tick < began
        };
        (!paths.is_empty() && files.special.is_empty() && revisions.iter().all(is_at_rest))
            .then(|| Self(paths, digest(&revisions, parts)))
    }

    /// Whether a walk would find just `files`, which are those that it found along with this shape.
    pub fn holds<'f>(
        &self,
        walker: &mut Walker<'_>,
        unit: &Unit,
        files: impl Iterator<Item = (&'f str, Stamp)>,
    ) -> bool {
        let mut is_seen = vec![false; unit.items.len()];
        let mut item_of = |path: &str| {
            let covers = |top: &str| {
                path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            };
            let index = unit.items.iter().position(|item| item.regular && covers(&item.path))?;
            is_seen[index] = true;
            Some(&unit.items[index])
        };
        let revisions = self.0.iter().map(|dir| walker.revision_below(item_of(dir)?, dir));
        let Some(revisions) = revisions.collect::<Option<Vec<_>>>() else { return false };
        digest(&revisions, walker.parts()) == self.1
            && { files }.all(|(path, stamp)| {
                item_of(path).and_then(|item| walker.stamp_below(item, path)) == Some(stamp)
            })
            && unit
                .items
                .iter()
                .zip(is_seen)
                .all(|(item, is_seen)| is_seen || walker.is_absent(item))
    }
}

/// What a manifest excludes is part of it, as that decides what a walk finds.
fn digest(revisions: &[Revision], parts: &[Part]) -> Digest {
    let excluded = Digest::of_all(parts.iter().flat_map(|part| &part.exclude));
    let numbers = revisions.iter().flat_map(|one| [one.inode, one.changed.cast_unsigned()]);
    Digest::of_all(numbers.chain([excluded.0]).map(u64::to_le_bytes))
}
