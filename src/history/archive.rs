//! Every harness's store side by side: which conversations there are, and which one an id means.

use std::collections::HashMap;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};
use rayon::prelude::*;

use super::{Transcript, title};
use crate::environment::Environment;
use crate::error::{one_line, refusal};
use crate::manifest::transcript::TextSource;
use crate::manifest::{Harness, Library, PartKind};
use crate::plan::workspace::Workspace;
use crate::state::State;
use crate::store::{Catalog, Item, Owner};
use crate::ui::Ui;

const MAX_CANDIDATES_NAMED: usize = 5;

/// Which conversations a command is about; `None` stands for all.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub workspace: Option<Workspace>,
    /// A harness's name or alias.
    pub harness: Option<String>,
}

pub struct Store {
    pub harness: Harness,
    pub catalog: Catalog,
    pub state: Utf8PathBuf,
    titles: HashMap<String, String>,
}

pub struct Archive {
    pub(super) stores: Vec<Store>,
    /// Harnesses that were not asked for or could not be read.
    pub(super) unopened: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Conversation<'a> {
    pub store: &'a Store,
    pub id: &'a str,
    pub main: &'a Item,
    pub owner: &'a Owner,
}

impl Archive {
    /// Opens one harness's store, or all. Of several, one that cannot be read hides no other.
    pub fn open(env: &Environment, harness: Option<&str>, ui: Ui) -> Result<Self> {
        let library = Library::open(env)?;
        let names: Vec<&str> = library.names().collect();
        let open = |name| Store::open(library.harness(Some(name), env)?, env, ui);
        let mut stores = Vec::new();
        if let Some(name) = harness {
            stores.push(open(name)?);
        } else {
            let opened: Vec<_> = names.par_iter().copied().map(open).collect();
            for (name, store) in names.iter().zip(opened) {
                match store {
                    Ok(store) => stores.push(store),
                    Err(error) => ui.warn(format!("{name} is left out: {}", one_line(&error))),
                }
            }
        }
        let is_unopened = |name: &&str| stores.iter().all(|store| store.harness.name() != *name);
        let unopened = names.into_iter().filter(is_unopened).map(str::to_owned).collect();
        Ok(Self { stores, unopened })
    }

    pub fn conversations(&self) -> impl Iterator<Item = Conversation<'_>> {
        self.stores.iter().flat_map(Store::conversations)
    }

    /// The conversation with this id, or the only one whose id starts so.
    pub fn find(&self, prefix: &str) -> Result<Conversation<'_>> {
        let fits = |one: &Conversation<'_>| !prefix.is_empty() && one.id.starts_with(prefix);
        let mut candidates: Vec<_> = self.conversations().filter(fits).collect();
        if candidates.iter().any(|one| one.id == prefix) {
            candidates.retain(|one| one.id == prefix);
        }
        match candidates.as_slice() {
            [only] => Ok(*only),
            [] => Err(refusal(
                format!("no conversation has an id that starts with `{prefix}`"),
                "`agbox history --all` lists the ids",
            )),
            several => {
                let named = several.iter().take(MAX_CANDIDATES_NAMED);
                let named = named.map(|one| format!("{} ({})", one.id, one.harness()));
                let named = named.collect::<Vec<_>>().join(", ");
                Err(refusal(
                    format!("`{prefix}` starts the ids of {} conversations", several.len()),
                    format!("give more of the id, or --harness: {named}"),
                ))
            }
        }
    }
}

impl Store {
    fn open(harness: Harness, env: &Environment, ui: Ui) -> Result<Self> {
        let state = State::new(env).store_dir(&harness);
        let catalog = Catalog::open(&harness, &state, |part| part.main, ui)?;
        let log = harness.manifest.transcript.title_log.as_ref();
        let titles = log.map(|log| title::from_log(&catalog.tree, log)).unwrap_or_default();
        Ok(Self { harness, catalog, state, titles })
    }

    /// What is left after a harness deleted the main file is no conversation.
    pub(super) fn conversations(&self) -> impl Iterator<Item = Conversation<'_>> {
        self.catalog.conversations().filter_map(|(id, unit, owner)| {
            let main = unit.main(&self.harness.manifest.parts)?;
            Some(Conversation { store: self, id, main, owner })
        })
    }

    fn conversation<'a>(&'a self, id: &'a str) -> Option<Conversation<'a>> {
        let main = self.catalog.listing.units.get(id)?.main(&self.harness.manifest.parts)?;
        Some(Conversation { store: self, id, main, owner: self.catalog.owner(id)? })
    }
}

impl<'a> Conversation<'a> {
    pub fn harness(self) -> &'a str {
        self.store.harness.name()
    }

    pub fn workspace(self) -> Option<&'a Utf8Path> {
        self.owner.workspace.as_deref()
    }

    pub fn read(self) -> Transcript {
        let mut transcript = Transcript::read(self);
        if let Some(title) = self.logged_title() {
            title.clone_into(&mut transcript.title);
        }
        transcript
    }

    pub(super) fn logged_title(self) -> Option<&'a str> {
        self.store.titles.get(self.id).map(String::as_str)
    }

    /// For a subagent, the conversation that the user held.
    pub(super) fn root(self) -> Self {
        if self.owner.parent.is_none() {
            return self;
        }
        let lineage = self.store.catalog.lineage(self.id);
        let lineage: Vec<Self> = lineage.map_while(|id| self.store.conversation(id)).collect();
        // Parents that form a ring have no root, and each stands for itself.
        let has_no_parent = |last: &&Self| {
            last.owner.parent.as_ref().is_none_or(|id| self.store.conversation(id).is_none())
        };
        *lineage.last().filter(has_no_parent).unwrap_or(&self)
    }

    pub(super) fn kind(self) -> PartKind {
        self.store.harness.manifest.parts[self.main.part].kind
    }

    /// The file that a source reads, unless it wants a main file of another kind.
    pub(super) fn path_of(self, source: &TextSource) -> Option<String> {
        match (&source.path, &source.query, self.kind()) {
            (Some(path), ..) => Some(path.of(self.id)),
            (None, Some(_), PartKind::Sqlite) | (None, None, PartKind::Jsonl) => {
                Some(self.main.path.clone())
            }
            _ => None,
        }
    }
}
