//! The conversations of a scope as the user thinks of them: subagents folded into their parent.

use std::collections::HashMap;

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use jiff::Timestamp;
use rayon::prelude::*;
use serde::Serialize;

use super::index::{Index, Lease, Rows};
use super::refresh::{Known, Refresh};
use super::{Archive, Query, Scope};
use crate::environment::Environment;
use crate::error::Hint;
use crate::ui::{Ui, count};

const MAX_DAMAGED_NAMED: usize = 10;
const SHORTEST_ID: usize = 8;

#[derive(Debug, Serialize)]
pub struct Overview {
    pub id: String,
    /// How much of the id tells it from every other.
    #[serde(skip)]
    pub unique: usize,
    pub harness: String,
    pub workspace: Option<Utf8PathBuf>,
    pub title: String,
    pub turns: u32,
    pub subagents: u32,
    #[serde(serialize_with = "as_text")]
    pub updated: Timestamp,
}

fn as_text<S: serde::Serializer>(time: &Timestamp, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(time)
}

impl Overview {
    pub fn short_id(&self) -> &str {
        self.id.get(..self.unique).unwrap_or(&self.id)
    }
}

#[derive(Debug, Serialize)]
pub struct Damage {
    pub id: String,
    pub harness: String,
    pub cause: String,
}

#[derive(Debug, Serialize)]
pub struct Found<T> {
    pub conversations: Vec<T>,
    /// The limit left some out.
    pub more: bool,
    pub damaged: Vec<Damage>,
}

impl<T> Found<T> {
    pub fn warn_of_damage(&self, ui: Ui) {
        if self.damaged.is_empty() {
            return;
        }
        let mut message = count(self.damaged.len(), "damaged conversation") + ":";
        for Damage { id, harness, cause } in self.damaged.iter().take(MAX_DAMAGED_NAMED) {
            message += &format!("\n  {id} ({harness}) {}", super::one_line(cause, usize::MAX));
        }
        if self.damaged.len() > MAX_DAMAGED_NAMED {
            message += "\n  and more, which `agbox history --json` names";
        }
        ui.warn(message);
    }
}

/// The newest first.
pub fn list(env: &Environment, scope: &Scope, limit: usize, ui: Ui) -> Result<Found<Overview>> {
    consult(env, scope, None, ui, |view, _| {
        let is_root = |at: &usize| view.roots[*at] == *at;
        let mut listed: Vec<usize> = (0..view.known.len()).filter(is_root).collect();
        listed.sort_unstable_by_key(|at| view.recency(*at));
        let overviews = listed.par_iter().take(limit).map(|at| view.overview(*at)).collect();
        Ok((overviews, listed.len() > limit))
    })
}

/// The conversations of one scope, as an up-to-date index has them.
pub(super) struct View<'a> {
    pub known: Vec<Known<'a>>,
    /// For each of `known`, where the conversation stands that it is folded into, or it itself.
    pub roots: Vec<usize>,
    /// Scores by key, when there is a query.
    pub candidates: HashMap<i64, f64>,
    subagents: Vec<u32>,
    /// Sorted, and of every workspace.
    ids: Vec<&'a str>,
}

/// Answers from an up-to-date index. One that SQLite finds fault with is built again, once.
pub(super) fn consult<T>(
    env: &Environment,
    scope: &Scope,
    query: Option<&Query>,
    ui: Ui,
    answer: impl Fn(&View<'_>, &Index) -> Result<(Vec<T>, bool)>,
) -> Result<Found<T>> {
    let lease = Lease::take(env, ui)?;
    let candidates = |index: &Index| query.map_or(Ok(HashMap::new()), |q| index.candidates(q));
    // Most of the time nothing has changed, so the query need not wait for the check.
    let load = || -> Result<(Rows, HashMap<i64, f64>, Index)> {
        let index = Index::open(&lease)?;
        Ok((index.rows()?, candidates(&index)?, index))
    };
    let (archive, loaded) = rayon::join(|| Archive::open(env, scope.harness.as_deref(), ui), load);
    let archive = archive?;
    let workspace = scope.workspace.as_ref();
    let refresh = Refresh { archive: &archive, workspace, searchable: query.is_some(), ui };
    let attempt = |(rows, early, index): (Rows, _, Index)| {
        let (mut known, changed) = refresh.run(&index, rows)?;
        // Damage can be why a conversation names no workspace, so it is told in every one.
        let damaged = damage(&known);
        known.retain(|(conversation, _)| workspace.is_none() || conversation.workspace().is_some());
        let candidates = if changed { candidates(&index)? } else { early };
        let (conversations, more) = answer(&View::new(&archive, known, candidates), &index)?;
        Ok::<_, anyhow::Error>(Found { conversations, more, damaged })
    };
    let found = match loaded.and_then(attempt) {
        Err(error) if error.is::<rusqlite::Error>() => {
            ui.note("the history index cannot be used, and is built again");
            lease.discard().and_then(|()| load()).and_then(attempt)
        }
        found => found,
    };
    found
        .with_context(|| format!("cannot use the history index {}", lease.path()))
        .hint("it is only a cache: free some space, or set XDG_CACHE_HOME to another directory")
}

fn damage(known: &[Known<'_>]) -> Vec<Damage> {
    let damaged = known.iter().filter_map(|(conversation, row)| {
        let cause = row.fault.clone()?;
        let (id, harness) = (conversation.id.to_owned(), conversation.harness().to_owned());
        Some(Damage { id, harness, cause })
    });
    let mut damaged: Vec<Damage> = damaged.collect();
    damaged.sort_by(|one, other| one.id.cmp(&other.id));
    damaged
}

impl<'a> View<'a> {
    fn new(archive: &'a Archive, known: Vec<Known<'a>>, candidates: HashMap<i64, f64>) -> Self {
        let name = |(conversation, _): &Known<'a>| (conversation.harness(), conversation.id);
        let mut places: Option<HashMap<_, usize>> = None;
        let (mut roots, mut subagents) = (Vec::with_capacity(known.len()), vec![0; known.len()]);
        for (at, (conversation, _)) in known.iter().enumerate() {
            let root = conversation.root();
            let place = (root.id != conversation.id).then(|| {
                let places =
                    places.get_or_insert_with(|| known.iter().map(name).zip(0..).collect());
                places.get(&(root.harness(), root.id)).copied()
            });
            place.flatten().inspect(|place| subagents[*place] += 1);
            roots.push(place.flatten().unwrap_or(at));
        }
        let units = archive.stores.iter().flat_map(|store| store.catalog.listing.units.keys());
        let mut ids: Vec<&str> = units.map(String::as_str).collect();
        ids.sort();
        Self { known, roots, candidates, subagents, ids }
    }

    /// Sorts the newest first.
    pub fn recency(&self, at: usize) -> impl Ord + use<'a> {
        let (conversation, row) = &self.known[at];
        (std::cmp::Reverse(row.active), conversation.id)
    }

    pub fn overview(&self, at: usize) -> Overview {
        let (conversation, row) = &self.known[at];
        let id = conversation.id;
        let place = self.ids.partition_point(|other| *other < id);
        let neighbours = [place.wrapping_sub(1), place + 1].map(|place| self.ids.get(place));
        let shared =
            |other: &&str| id.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        Overview {
            id: id.to_owned(),
            unique: neighbours.into_iter().flatten().map(shared).fold(SHORTEST_ID - 1, usize::max)
                + 1,
            harness: conversation.harness().to_owned(),
            workspace: conversation.owner.workspace.clone(),
            title: conversation.logged_title().unwrap_or(&row.title).to_owned(),
            turns: row.turns,
            subagents: self.subagents[at],
            updated: Timestamp::from_millisecond(row.active).unwrap_or_default(),
        }
    }
}
