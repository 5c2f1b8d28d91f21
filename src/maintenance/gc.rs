//! Frees what agbox holds. Unpublished history is never dropped here, not even by force.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use crate::environment::Environment;
use crate::error::one_line;
use crate::manifest::Harness;
use crate::plan::lists::LISTS;
use crate::profile::mirrored_files;
use crate::run::settle;
use crate::state::{BoxHome, State, remove_all};
use crate::store::Listing;
use crate::sync::kept::{Version, Why};
use crate::sync::{Classes, Ledger, Syncer};
use crate::ui::{Ui, count};

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Also drop old versions, logins made in a box, and files there that the manifest does not know
    #[arg(long)]
    pub force: bool,
    /// Say what would be dropped, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

pub struct Item {
    pub what: String,
    pub bytes: u64,
    /// Why it stays; `None` if it was dropped.
    pub kept: Option<String>,
}

pub fn collect(env: &Environment, options: Options, ui: Ui) -> Result<Vec<Item>> {
    let state = State::new(env);
    let mut items = Vec::new();
    let mut is_all_known = true;
    let homes = super::box_homes(&state, |error| {
        ui.error(&error);
        is_all_known = false;
    })?;
    let mut pinned = BTreeSet::new();
    for home in &homes {
        let bytes = size(&home.dir);
        let kept =
            collect_home(home, env, options, ui).unwrap_or_else(|error| Some(one_line(&error)));
        let what = format!(
            "box home of {} ({})",
            env.abbreviate(&home.identity.workspace.logical),
            home.identity.harness
        );
        items.push(Item { what, bytes, kept });
        match Ledger::load(&home.dir) {
            Ok(ledger) => pinned.extend(ledger.held.into_values().filter_map(|held| held.copy)),
            Err(_) => is_all_known = false,
        }
    }
    for version in super::versions(&state)? {
        let is_held = version.about.why == Why::Held
            && (pinned.contains(version.id()) || !is_all_known || is_fresh(&version));
        let kept = match () {
            () if is_held => Some("it is held; see `agbox status`"),
            () if options.force || version.is_expired() => None,
            () if version.about.precious => {
                Some("it may hold what nothing else does; --force drops it")
            }
            () => Some("it is under 14 days old; --force drops it"),
        };
        let what = format!("version {} of {}", version.id(), version.about.key);
        items.push(Item { what, bytes: size(&version.dir), kept: kept.map(str::to_owned) });
        if kept.is_none() && !options.dry_run {
            remove_all(&version.dir)?;
        }
    }
    Ok(items)
}

/// A run that is publishing right now may not have noted its hold yet.
fn is_fresh(version: &Version) -> bool {
    jiff::Timestamp::now().duration_since(version.about.time) < jiff::SignedDuration::from_mins(10)
}

/// Returns why the box home stays, if it does.
fn collect_home(
    home: &BoxHome,
    env: &Environment,
    options: Options,
    ui: Ui,
) -> Result<Option<String>> {
    if home.runs()?.iter().any(|run| run.live) {
        return Ok(Some("a run is using it".to_owned()));
    }
    if options.dry_run {
        return Ok(reason_to_keep(home, &home.harness(env)?, env, options));
    }
    settle::at_rest(home, env, ui, |syncer: &mut Syncer<'_>, harness| {
        let tick = syncer.ledger.next_tick();
        let receipt = settle::publish(syncer, home, harness, &BTreeSet::new(), tick)?;
        receipt.print_recovered(harness, env, ui);
        let reason = reason_to_keep(home, harness, env, options);
        if reason.is_none() {
            home.remove_whole()?;
        }
        Ok(reason)
    })
}

fn reason_to_keep(
    home: &BoxHome,
    harness: &Harness,
    env: &Environment,
    options: Options,
) -> Option<String> {
    if home.is_unsettled() {
        return Some("it has unpublished history; see `agbox status`".to_owned());
    }
    let own = if options.force { Vec::new() } else { only_here(home, harness) };
    let others = if own.len() > 1 {
        format!(" and {}", count(own.len() - 1, "other path"))
    } else {
        String::new()
    };
    own.first().map(|path| {
        format!(
            "it has {}{others}, which may be nowhere else; --force drops it",
            env.abbreviate(path)
        )
    })
}

/// What the user or the agent made in the box home, and what was never merged.
fn only_here(home: &BoxHome, harness: &Harness) -> Vec<Utf8PathBuf> {
    let manifest = &harness.manifest;
    let mut classes = Classes::disposable(harness);
    LISTS.disposable.iter().for_each(|glob| classes.add_glob(&harness.roots.home, glob));
    mirrored_files(home).iter().for_each(|path| classes.add_path(path));
    classes.add_places(harness, manifest.auth.files.iter().filter(|_| manifest.auth.copy));
    let is_skipped =
        |path: &str| home.identity.skipped_merges.iter().any(|skipped| skipped == path);
    let unmerged =
        manifest.merges.iter().filter(|merge| !merge.enabled || is_skipped(merge.path.as_str()));
    let unmerged = unmerged
        .map(|merge| harness.store().join(merge.path.as_str()))
        .filter(|path| home.stamp(path).is_some());
    let listing =
        home.tree(harness.store()).and_then(|tree| Listing::read(&tree, &manifest.parts, |_| true));
    let strays = listing.into_iter().flat_map(|listing| listing.strays);
    home.areas()
        .iter()
        .flat_map(|(place, _)| classes.outside(home, place))
        .chain(unmerged)
        .chain(unspellable(home, harness))
        .chain(strays.map(|stray| harness.store().join(stray)))
        .collect()
}

/// Files in the store whose names are not UTF-8, and which therefore were not published.
fn unspellable(home: &BoxHome, harness: &Harness) -> Vec<Utf8PathBuf> {
    let Some((area, store)) = home.locate(harness.store()) else { return Vec::new() };
    let store = area.join(store);
    // From the top, so that no link of the box's is followed on the way.
    let is_near = |path: &Path| store.as_std_path().starts_with(path) || path.starts_with(&store);
    let entries =
        walkdir::WalkDir::new(area).into_iter().filter_entry(|entry| is_near(entry.path()));
    let odd = entries.flatten().filter(|entry| entry.file_name().to_str().is_none());
    odd.filter_map(|entry| {
        Some(harness.store().join(&*entry.path().strip_prefix(&store).ok()?.to_string_lossy()))
    })
    .collect()
}

fn size(dir: &Utf8Path) -> u64 {
    let files =
        walkdir::WalkDir::new(dir).into_iter().flatten().filter_map(|entry| entry.metadata().ok());
    files.map(|file| file.len()).sum()
}
