//! Publishes what is waiting, settles holds, and brings back replaced versions.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::environment::Environment;
use crate::error::refusal;
use crate::manifest::{Harness, Library};
use crate::run::settle;
use crate::state::{BoxHome, State};
use crate::sync::kept::Why;
use crate::sync::{Ledger, Syncer};
use crate::ui::Ui;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Prefer {
    /// Publish the box's version, and keep the host's
    Box,
    /// Leave the host as it is, and keep the box's version aside
    Host,
}

/// Returns whether everything is on the host now. `only` is the start of one held item's id.
pub fn recover(
    env: &Environment,
    only: Option<&str>,
    prefer: Option<Prefer>,
    ui: Ui,
) -> Result<bool> {
    let mut is_done = true;
    let mut fail = |error: anyhow::Error| {
        ui.error(&error);
        is_done = false;
    };
    let homes = super::box_homes(&State::new(env), &mut fail)?;
    let only = only.map(|start| held_id(&homes, start)).transpose()?;
    let mut outcomes = Vec::new();
    for home in &homes {
        let work = |syncer: &mut Syncer<'_>, harness: &Harness| {
            recover_one(syncer, home, harness, only.as_deref(), prefer, env, ui)
        };
        let outcome = settle::at_rest(home, env, ui, work);
        outcomes.extend(
            outcome
                .with_context(|| format!("cannot recover {}", home.identity.workspace.logical))
                .map_err(&mut fail),
        );
    }
    if is_done && outcomes.iter().all(|outcome| *outcome == Outcome::NothingToDo) {
        ui.note("nothing was waiting");
    }
    Ok(is_done && !outcomes.contains(&Outcome::StillWaiting))
}

#[derive(PartialEq, Eq)]
enum Outcome {
    NothingToDo,
    Done,
    StillWaiting,
}

fn recover_one(
    syncer: &mut Syncer<'_>,
    home: &BoxHome,
    harness: &Harness,
    only: Option<&str>,
    prefer: Option<Prefer>,
    env: &Environment,
    ui: Ui,
) -> Result<Outcome> {
    let held = |syncer: &Syncer<'_>| -> BTreeSet<String> {
        syncer
            .ledger
            .held
            .keys()
            .filter(|key| only.is_none_or(|only| only == *key))
            .cloned()
            .collect()
    };
    let (tick, held_before) = (syncer.ledger.next_tick(), held(syncer));
    if prefer.is_some() {
        // First without force, which finds the holds of a crashed run and ends those that have passed.
        syncer.publish(&BTreeSet::new())?;
        let hint = "wait for it to end, or end it, and try again";
        ensure!(
            syncer.is_alone() || held(syncer).is_empty(),
            refusal("a run is using its box home", hint)
        );
    }
    for key in held(syncer).iter().filter(|_| prefer == Some(Prefer::Host)) {
        ui.note(match syncer.give_up(key)? {
            Some(version) => format!(
                "the host's {key} stays; the box's is kept in {}",
                env.abbreviate(&version.dir)
            ),
            None => format!("the host's {key} stays"),
        });
    }
    let forced = if prefer == Some(Prefer::Box) { held(syncer) } else { BTreeSet::new() };
    let mut receipt = settle::publish(syncer, home, harness, &forced, tick)?;
    receipt.include_earlier_holds(&syncer.ledger, &held(syncer));
    receipt.print_recovered(harness, env, ui);
    Ok(match () {
        () if !receipt.is_complete() || home.runs()?.iter().any(|run| !run.live) => {
            Outcome::StillWaiting
        }
        () if receipt.is_empty() && held_before.is_empty() => Outcome::NothingToDo,
        () => Outcome::Done,
    })
}

fn held_id(homes: &[BoxHome], start: &str) -> Result<String> {
    let ledgers = homes.iter().filter_map(|home| Ledger::load(&home.dir).ok());
    let ids: BTreeSet<String> = ledgers.flat_map(|ledger| ledger.held.into_keys()).collect();
    the_one(ids.iter().map(String::as_str), start, "held item").map(str::to_owned)
}

/// The name that is `start`, or the only one that begins with it.
fn the_one<'a>(names: impl Iterator<Item = &'a str>, start: &str, what: &str) -> Result<&'a str> {
    let matching: BTreeSet<_> = names.filter(|name| name.starts_with(start)).collect();
    let fault = match (matching.get(start), matching.first()) {
        (Some(name), _) => return Ok(name),
        (None, Some(name)) if matching.len() == 1 => return Ok(name),
        (None, Some(_)) => format!("more than one {what} starts with `{start}`"),
        (None, None) => format!("there is no {what} `{start}`"),
    };
    Err(refusal(fault, "`agbox status` lists them"))
}

/// `id` names a kept version, or a conversation, whose latest kept version is then meant.
pub fn restore(env: &Environment, id: &str, ui: Ui) -> Result<()> {
    let state = State::new(env);
    let mut versions = super::versions(&state)?;
    versions.retain(|version| version.about.why != Why::Held);
    let names = versions.iter().flat_map(|version| [version.id(), &version.about.key]);
    let name = the_one(names, id, "kept version")?;
    let named = versions.iter().filter(|version| version.id() == name || version.about.key == name);
    let version = named
        .max_by_key(|version| (version.about.restorable, version.about.time))
        .context("it is gone")?;
    let hint = format!("its files are in {}", version.tree().path(""));
    ensure!(
        version.about.restorable,
        refusal(format!("{name} never passed the checks for the host's store"), hint)
    );

    let manifest = Library::open(env)?.find(Some(&version.about.harness))?;
    let harness = Harness { manifest, roots: version.about.roots.clone() };
    let key = &version.about.key;
    crate::sync::restore(&harness, &state.store_dir(&harness), version)
        .with_context(|| format!("cannot restore {key}"))?;
    ui.note(format!(
        "{key} restored to {} (verified); the version that it replaced is kept",
        env.abbreviate(harness.store())
    ));
    Ok(())
}
