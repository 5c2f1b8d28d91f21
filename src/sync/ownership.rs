//! Whose a conversation on the host is, as seen from one box.

use anyhow::Result;
use camino::Utf8Path;

use super::Syncer;
use crate::manifest::Part;
use crate::store::{Catalog, Item, Listing, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// On the host and in the box.
    InStep,
    /// Another workspace's, in the box at the user's request.
    Lent,
    /// This workspace's, on the host and not yet in the box.
    OnHost,
    /// The box's version is held, or is still being written.
    Unpublished,
    Foreign,
    Nowhere,
}

/// A store has thousands of paths, of which a box wants few. Most of those follow from an id or
/// from the ledger, and are looked for by name.
fn needs_listing(part: &Part) -> bool {
    part.main || part.path.has_repository() || is_unnamed(part)
}

/// It belongs to a conversation, whose id does not give its path away.
fn is_unnamed(part: &Part) -> bool {
    part.path.has_id() && !part.path.follows_from_id()
}

impl Syncer<'_> {
    pub(super) fn catalog(&self) -> Result<&Catalog> {
        if let Some(catalog) = self.catalog.get() {
            return Ok(catalog);
        }
        let catalog = Catalog::open(self.harness, &self.store_dir, needs_listing, self.ui)?;
        Ok(self.catalog.get_or_init(|| catalog))
    }

    /// A conversation's paths on the host. Where the id gives them away, no directory is listed.
    pub(super) fn host_conversation(&self, id: &str) -> Result<Unit> {
        let parts = self.parts();
        if self.unnamed_parts.get().is_none() {
            let _ = self.unnamed_parts.set(Listing::read(&self.host.tree, parts, is_unnamed)?);
        }
        let listed = self.unnamed_parts.get().and_then(|listing| listing.units.get(id));
        let mut unit = listed.cloned().unwrap_or_default();
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| part.path.accepts_id(id)) {
            if let Some(path) = part.path.path_of(id) {
                unit.items.extend(Item::probe(&self.host.tree, parts, index, path)?);
            }
        }
        Ok(unit)
    }

    /// A unit's paths on the host: those that the catalog lists, and the others that it may have.
    pub(super) fn presumed_on_host(&self, key: &str) -> Result<Unit> {
        let mut unit = self.catalog()?.listing.units.get(key).cloned().unwrap_or_default();
        for (index, part) in
            self.parts().iter().enumerate().filter(|(_, part)| !needs_listing(part))
        {
            let path = match Unit::is_conversation(key) {
                true => part.path.path_of(key).filter(|_| part.path.accepts_id(key)),
                false => part
                    .path
                    .match_start(key)
                    .map(|_| key.to_owned())
                    .filter(|_| part.path.depth() == key.split('/').count()),
            };
            unit.items.extend(path.map(|path| Item { path, part: index, regular: true }));
        }
        Ok(unit)
    }

    pub(super) fn standing(&self, id: &str) -> Result<Standing> {
        let ledger = &self.ledger;
        let is_known = ledger.units.contains_key(id);
        let is_waiting = ledger.held.contains_key(id) || (self.in_box.contains(id) && !is_known);
        Ok(if is_known && !is_waiting && !self.has_main_in_step(id) {
            // Its companions alone are not a conversation.
            match self.host_conversation(id)?.main(self.parts()) {
                Some(_) => Standing::InStep,
                None => Standing::Nowhere,
            }
        } else if is_known && !is_waiting {
            if ledger.lent.contains_key(id) { Standing::Lent } else { Standing::InStep }
        } else if is_known {
            Standing::Unpublished
        } else if self.host_conversation(id)?.main(self.parts()).is_none() {
            if is_waiting { Standing::Unpublished } else { Standing::Nowhere }
        } else if !self
            .host_owner(id)?
            .map_or(self.is_shared(), |dir| self.workspace().contains(dir))
        {
            Standing::Foreign
        } else if is_waiting {
            Standing::Unpublished
        } else if self.is_shared() {
            Standing::InStep
        } else {
            Standing::OnHost
        })
    }

    fn has_main_in_step(&self, id: &str) -> bool {
        let mains = || self.parts().iter().filter(|part| part.main);
        let mut paths = self.ledger.units.get(id).into_iter().flat_map(|entries| entries.keys());
        paths.any(|path| mains().any(|part| part.path.match_start(path).is_some()))
    }

    pub(super) fn host_owner(&self, id: &str) -> Result<Option<&Utf8Path>> {
        Ok(self.catalog()?.owner(id).and_then(|owner| owner.workspace.as_deref()))
    }

    /// Whether history made in `dir` is brought in: it is in the workspace, and in no repository
    /// that is, or ever was, nested there.
    pub(super) fn is_own_directory(&self, dir: &Utf8Path) -> bool {
        let workspace = self.workspace();
        workspace.relative(dir).is_some_and(|below| {
            !self.ledger.nested.iter().any(|nested| below.starts_with(nested))
                && workspace.owns(dir)
        })
    }

    pub(super) fn slug_of(&self, dir: &Utf8Path) -> Option<String> {
        let resolved = self
            .workspace()
            .relative(dir)
            .map(|below| self.workspace().resolved.iter().chain(below.iter()).collect());
        let resolved: camino::Utf8PathBuf = resolved.unwrap_or(dir.to_owned());
        Some(self.harness.roots.slugs.encode(self.harness.manifest.conversation.slug?, &resolved))
    }

    /// Whether a conversation from outside this workspace and its repository uses the slug.
    pub(super) fn is_slug_contested(&self, slug: &str) -> Result<bool> {
        let parts = self.parts();
        let is_outside =
            |dir: &Utf8Path| !self.workspace().contains(dir) && dir != self.workspace().repository;
        let uses_it = |item: &Item| {
            parts[item.part]
                .path
                .match_start(&item.path)
                .is_some_and(|found| found.slug == Some(slug))
        };
        let mut conversations = self.catalog()?.conversations();
        Ok(conversations.any(|(_, unit, owner)| {
            owner.workspace.as_deref().is_some_and(is_outside) && unit.items.iter().any(uses_it)
        }))
    }

    /// Whether a path that no conversation owns is keyed by this workspace's repository alone.
    pub(super) fn is_own_repository_item(&self, item: &Item) -> Result<bool> {
        let pattern = &self.parts()[item.part].path;
        let slug = pattern.match_start(&item.path).and_then(|found| found.slug);
        match slug
            .filter(|slug| Some(*slug) == self.slug_of(&self.workspace().repository).as_deref())
        {
            Some(slug) if pattern.has_repository() => Ok(!self.is_slug_contested(slug)?),
            _ => Ok(false),
        }
    }
}
