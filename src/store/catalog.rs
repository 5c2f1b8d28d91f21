//! The conversations in the user's store and the workspace of each.
//!
//! An owner is read once and remembered in `owners.jsonl`, so that a launch opens only the
//! conversations that are new. Losing that file costs one scan.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};
use foldhash::{HashMap, HashMapExt};
use serde::{Deserialize, Serialize};

use super::records::{LogLine, MAX_MAP_BYTES, Names, map_entries};
use super::{Claim, Listing, Unit, Walker};
use crate::files::{
    Lines, Stamp, Tree, create_private_dir, json_lines, private_file, push_json_line, replace_file,
};
use crate::manifest::{Harness, MergeFormat, Part};
use crate::ui::Ui;

const MEMORY_FILE: &str = "owners.v1.jsonl";
/// A conversation this young may not have named its workspace yet.
const SETTLING_TIME: Duration = Duration::from_secs(60);
const MAX_ANCESTORS: usize = 16;
const MANY_TO_READ: usize = 2_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// The directory that the conversation was started in, when anything says so.
    pub workspace: Option<Utf8PathBuf>,
    /// For a subagent, the conversation that started it.
    pub parent: Option<String>,
}

/// Id, workspace, parent and, while there is no workspace, the stamp that was examined.
#[derive(Serialize, Deserialize)]
struct Memory(String, Option<Utf8PathBuf>, Option<String>, Option<Stamp>);

pub struct Catalog {
    pub tree: Tree,
    pub listing: Listing,
    owners: HashMap<String, Owner>,
    state: Utf8PathBuf,
}

impl Catalog {
    /// Lists the mounts that `wanted` accepts, the main ones among them. `state` is agbox's own
    /// directory for this store.
    pub fn open(
        harness: &Harness,
        state: &Utf8Path,
        wanted: fn(&Part) -> bool,
        ui: Ui,
    ) -> Result<Self> {
        let tree = Tree::user_store(harness.store());
        let (listing, memories) = rayon::join(
            || Listing::read(&tree, &harness.manifest.parts, wanted),
            || recall(&state.join(MEMORY_FILE)),
        );
        let mut catalog =
            Self { tree, listing: listing?, owners: HashMap::new(), state: state.to_owned() };
        let remembered = memories.len();
        catalog.adopt(harness, memories);
        catalog.learn(harness, ui);
        if remembered > 2 * catalog.listing.units.len() + 1_000 {
            catalog.forget_the_deleted();
        }
        Ok(catalog)
    }

    pub fn owner(&self, id: &str) -> Option<&Owner> {
        self.owners.get(id).filter(|_| self.listing.units.contains_key(id))
    }

    /// Each unit by its key, with its owner if it is a conversation.
    pub fn units(&self) -> impl Iterator<Item = (&String, &Unit, Option<&Owner>)> {
        let owner = |key: &String| Unit::is_conversation(key).then(|| self.owners.get(key))?;
        self.listing.units.iter().map(move |(key, unit)| (key, unit, owner(key)))
    }

    /// Each conversation by id, with its paths and owner.
    pub fn conversations(&self) -> impl Iterator<Item = (&str, &Unit, &Owner)> {
        self.units().filter_map(|(id, unit, owner)| Some((id.as_str(), unit, owner?)))
    }

    /// Records the owner of a conversation that agbox has just put in the store.
    pub fn remember(state: &Utf8Path, id: &str, workspace: Utf8PathBuf, parent: Option<String>) {
        let parent = parent.filter(|parent| parent != id);
        remember(state, &[Memory(id.to_owned(), Some(workspace), parent, None)]);
    }

    fn adopt(&mut self, harness: &Harness, memories: Vec<Memory>) {
        let mut walker = Walker::new(&self.tree, &harness.manifest.parts);
        self.owners.reserve(memories.len());
        for Memory(id, workspace, parent, examined) in memories {
            let mut unchanged = || {
                let unit = self.listing.units.get(&id);
                unit.is_some_and(|unit| Some(main_stamp(harness, &mut walker, unit)) == examined)
            };
            if examined.is_none() || unchanged() {
                self.owners.insert(id, Owner { workspace, parent });
            }
        }
    }

    fn learn(&mut self, harness: &Harness, ui: Ui) {
        let is_new = |id: &&String| Unit::is_conversation(id) && !self.owners.contains_key(*id);
        let new: Vec<String> = self.listing.units.keys().filter(is_new).cloned().collect();
        let progress =
            ui.quiet(new.len() < MANY_TO_READ).progress("reading conversations", new.len() as u64);
        for id in progress.wrap_iter(new.iter()) {
            let Claim { workspace, parent } =
                self.listing.units[id].claim(harness, &self.tree, &self.state);
            self.owners.insert(
                id.clone(),
                Owner { workspace, parent: parent.filter(|parent| parent != id) },
            );
        }
        let mut mentions = None;
        let mut walker = Walker::new(&self.tree, &harness.manifest.parts);
        let mut memories = Vec::new();
        for id in &new {
            let lineage = || self.lineage(id);
            let workspace =
                lineage().find_map(|id| self.owners.get(id)?.workspace.clone()).or_else(|| {
                    let mentions = mentions.get_or_insert_with(|| self.mentions(harness));
                    lineage().find_map(|id| mentions.get(id).cloned())
                });
            let examined = workspace
                .is_none()
                .then(|| main_stamp(harness, &mut walker, &self.listing.units[id]));
            memories.push(Memory(id.clone(), workspace, self.owners[id].parent.clone(), examined));
        }
        for Memory(id, workspace, parent, _) in &memories {
            self.owners
                .insert(id.clone(), Owner { workspace: workspace.clone(), parent: parent.clone() });
        }
        let is_settled = |stamp: Stamp| stamp.time().elapsed().is_ok_and(|age| age > SETTLING_TIME);
        memories.retain(|memory| memory.3.is_none_or(is_settled));
        remember(&self.state, &memories);
    }

    /// A conversation's id, then its parent's, and so on.
    pub fn lineage<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a str> {
        let parent = |id: &&'a str| self.owners.get(*id)?.parent.as_deref();
        std::iter::successors(Some(id), parent).take(MAX_ANCESTORS)
    }

    /// For each conversation without a workspace, the first one that a shared file names it in.
    fn mentions(&self, harness: &Harness) -> HashMap<String, Utf8PathBuf> {
        let mut mentions = HashMap::new();
        let mut note = |names: &Names<'_>| {
            if let (Some(workspace), Some(id)) = (&names.workspace, &names.conversation)
                && self.owners.get(id.as_ref()).is_some_and(|owner| owner.workspace.is_none())
            {
                mentions.entry(id.to_string()).or_insert_with(|| workspace.as_ref().into());
            }
        };
        let merges = harness.manifest.merges.iter();
        // Closing a database's file here would drop the locks that a merge has on it.
        let merges = merges.filter(|merge| merge.format != MergeFormat::Sqlite);
        for merge in
            merges.filter(|merge| merge.workspace.is_some() && merge.conversation.is_some())
        {
            let Ok(file) = File::open(harness.store().join(merge.path.as_str())) else { continue };
            match merge.format {
                MergeFormat::Jsonl => {
                    let mut lines = Lines::new(file);
                    while let Ok(Some(line)) = lines.next_line() {
                        if let LogLine::Record(record) = LogLine::decode(merge, &line) {
                            note(&record.names);
                        }
                    }
                }
                MergeFormat::JsonMap => {
                    let text = std::io::read_to_string(std::io::Read::take(file, MAX_MAP_BYTES));
                    let text = text.unwrap_or_default();
                    let entries = map_entries(merge, text.as_bytes()).unwrap_or_default();
                    entries.iter().for_each(|entry| note(&entry.names));
                }
                MergeFormat::Sqlite => {}
            }
        }
        mentions
    }

    fn forget_the_deleted(&self) {
        let owned = self.conversations().filter(|(_, _, owner)| owner.workspace.is_some());
        let memories: Vec<_> = owned
            .map(|(id, _, owner)| {
                Memory(id.to_owned(), owner.workspace.clone(), owner.parent.clone(), None)
            })
            .collect();
        let _ = replace_file(&self.state.join(MEMORY_FILE), &encode(&memories));
    }
}

fn main_stamp(harness: &Harness, walker: &mut Walker<'_>, unit: &Unit) -> Stamp {
    let main = unit.main(&harness.manifest.parts);
    main.and_then(|main| walker.stamp(main).ok().flatten()).unwrap_or_default()
}

/// A failure to remember only costs time later, so it stops nothing.
fn remember(state: &Utf8Path, memories: &[Memory]) {
    if !memories.is_empty() && create_private_dir(state).is_ok() {
        let file = private_file().append(true).open(state.join(MEMORY_FILE));
        let _ = file.and_then(|mut file| file.write_all(&encode(memories)));
    }
}

fn encode(memories: &[Memory]) -> Vec<u8> {
    let mut bytes = Vec::new();
    memories.iter().for_each(|memory| push_json_line(&mut bytes, memory));
    bytes
}

fn recall(path: &Utf8Path) -> Vec<Memory> {
    json_lines(&std::fs::read(path).unwrap_or_default()).into_iter().flatten().collect()
}
