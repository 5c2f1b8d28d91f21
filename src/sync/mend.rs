//! Undoes what a box did to its own store that would stop agbox, or the next box, from using it.
//! Only for a box home on which nothing is running.

use std::collections::BTreeSet;

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, Permissions, PermissionsExt};

use super::Syncer;
use crate::files::{Tree, Unsynced, entries, found, split};

const MAX_DEPTH: usize = 48;
const MAX_ENTRIES: usize = 100_000;

impl Syncer<'_> {
    pub(super) fn mend_store(&mut self) {
        let manifest = &self.harness.manifest;
        let copied = manifest.parts.iter().filter(|part| self.is_copied(part));
        let tops: BTreeSet<_> = copied.map(|part| part.path.top()).collect();
        let shared = manifest.merges.iter().map(|merge| merge.path.as_str());
        if let Some((area, store)) = self.home.locate(self.harness.store()) {
            let _ = std::fs::set_permissions(
                &area,
                std::os::unix::fs::PermissionsExt::from_mode(0o700),
            );
            // Whoever took a permission away at the top has probably done so below too.
            let area = Tree::untrusted(&area, "");
            let above = area.dir("").is_ok_and(|area| reclaim_way_to(&area, store));
            let inside = |dir: Dir| {
                tops.iter().copied().chain(shared).any(|path| reclaim_way_to(&dir, path))
            };
            if above || area.dir(store).is_ok_and(inside) {
                reclaim(&area, store);
            }
        }
        // Whatever the harness wrote through a link is elsewhere in the box home, and stays there.
        for top in tops {
            let tree = &self.boxed.tree;
            if found(tree.dir(top)).is_err() && tree.make_dir(top, &mut Unsynced::default()).is_ok()
            {
                self.report.faults.push(format!(
                    "the box's {top} was not a directory, so nothing in it is saved"
                ));
            }
        }
    }

    /// For teardown. A launch makes the store, so a box that has none has taken it away.
    pub fn check_store_remains(&mut self) {
        if found(self.boxed.tree.dir("")).is_ok_and(|store| store.is_none()) {
            let (store, home) = (self.harness.store(), self.home.dir.join("home"));
            let fault = format!(
                "the box deleted or moved its {store}, with any history of this run; its home is {home}"
            );
            self.report.faults.push(fault);
        }
    }
}

/// Gives the owner back the use of `path` and all below it. True if anything had to change.
pub fn reclaim(tree: &Tree, path: &str) -> bool {
    let (parent, name) = split(path);
    tree.dir(parent).is_ok_and(|dir| reclaim_below(&dir, name, MAX_DEPTH))
}

fn reclaim_below(dir: &Dir, name: &str, depth: usize) -> bool {
    let changed = reclaim_one(dir, name);
    let Some(child) = dir.open_dir_nofollow(name).ok().filter(|_| depth > 0) else {
        return changed;
    };
    let names = entries(&child).into_iter().flatten().flatten().take(MAX_ENTRIES);
    names.fold(changed, |changed, (name, _)| reclaim_below(&child, &name, depth - 1) || changed)
}

fn reclaim_way_to(dir: &Dir, path: &str) -> bool {
    let Some((name, rest)) = path.split_once('/') else { return reclaim_one(dir, path) };
    reclaim_one(dir, name) | dir.open_dir_nofollow(name).is_ok_and(|dir| reclaim_way_to(&dir, rest))
}

fn reclaim_one(dir: &Dir, name: &str) -> bool {
    let Some(metadata) = dir.symlink_metadata(name).ok().filter(|it| it.is_dir() || it.is_file())
    else {
        return false;
    };
    let (mode, needed) =
        (metadata.permissions().mode(), if metadata.is_dir() { 0o700 } else { 0o600 });
    mode & needed != needed
        && dir.set_permissions(name, Permissions::from_mode(mode | needed)).is_ok()
}
