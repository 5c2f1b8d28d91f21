//! Brings a box home to rest: its orphaned boxes stopped and its history published. Teardown, the
//! next launch, `recover` and `gc` all go through here, under the box home's lock.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::receipt::Receipt;
use crate::engine::stop_orphan;
use crate::environment::Environment;
use crate::error::one_line;
use crate::manifest::Harness;
use crate::profile::login;
use crate::state::{BoxHome, RunRecord, State, scratch_of};
use crate::sync::Syncer;
use crate::ui::Ui;

/// Clears away the runs whose agbox is gone, and says whether no box is left on this home.
/// `stopped` is one that is known to have ended, and is left for the caller to clear away.
pub fn stop_orphans(home: &BoxHome, stopped: Option<&RunRecord>, ui: Ui) -> Result<bool> {
    let mut alone = true;
    let is_other = |run: &RunRecord| stopped.is_none_or(|stopped| stopped.dir != run.dir);
    for run in home.runs()?.into_iter().filter(is_other) {
        if run.live {
            alone = false;
            continue;
        }
        if let Some(info) = &run.info {
            let stop = || {
                stop_orphan(
                    &info.engine,
                    run.name(),
                    &scratch_of(&run.dir),
                    Duration::from_secs(info.grace_seconds),
                    ui,
                )
            };
            if let Err(error) = stop() {
                ui.error(&error);
                alone = false;
                continue;
            }
        }
        clear_away(&run, ui)?;
    }
    Ok(alone)
}

/// For a run whose box has stopped.
pub fn clear_away(run: &RunRecord, ui: Ui) -> Result<()> {
    run.info.iter().flat_map(|info| info.guard.check()).for_each(|finding| ui.warn(finding));
    run.remove()
}

/// Publishes, and makes the receipt for all that has happened since `tick`.
pub fn publish(
    syncer: &mut Syncer<'_>,
    home: &BoxHome,
    harness: &Harness,
    prefer_box: &BTreeSet<String>,
    tick: u64,
) -> Result<Receipt> {
    syncer.publish(prefer_box)?;
    let mut report = std::mem::take(&mut syncer.report);
    if let Err(error) = login::collect(home, harness) {
        report
            .warnings
            .push(format!("the login made in this box stays in it: {}", one_line(&error)));
    }
    let mut unclassified = syncer.unclassified().to_vec();
    unclassified.retain(|path| syncer.ledger.first_time(path.as_str()));
    syncer.ledger.save()?;
    home.set_unsettled(!syncer.is_alone() || !syncer.ledger.held.is_empty())?;
    Ok(Receipt::new(&syncer.ledger, report, unclassified, home, tick))
}

/// Stops and publishes a box home that is not about to be launched.
pub fn at_rest<T>(
    home: &BoxHome,
    env: &Environment,
    ui: Ui,
    work: impl FnOnce(&mut Syncer<'_>, &Harness) -> Result<T>,
) -> Result<T> {
    let _lock = home.lock()?;
    home.create()?;
    let alone = stop_orphans(home, None, ui)?;
    let harness = home.harness(env)?;
    let mut syncer = Syncer::open(home, &harness, alone, ui)?;
    // `gc` drops a box home on the strength of this, so every directory is listed.
    syncer.ledger.shapes = Default::default();
    work(&mut syncer, &harness)
}

/// Finishes what a killed agbox left in any box home but `own`. Nothing there can fail this run.
pub fn abandoned_boxes(own: Option<&BoxHome>, env: &Environment, ui: Ui) {
    let is_abandoned = |home: &BoxHome| {
        let is_held =
            || crate::sync::Ledger::load(&home.dir).is_ok_and(|ledger| !ledger.held.is_empty());
        home.runs().is_ok_and(|runs| {
            if runs.is_empty() { !is_held() } else { runs.iter().any(|run| !run.live) }
        })
    };
    let is_other = |home: &BoxHome| own.is_none_or(|own| own.dir != home.dir);
    for home in
        State::new(env).unsettled_box_homes().filter(|home| is_other(home) && is_abandoned(home))
    {
        let recovered = at_rest(&home, env, ui, |syncer, harness| {
            let tick = syncer.ledger.next_tick();
            publish(syncer, &home, harness, &BTreeSet::new(), tick)
                .map(|receipt| receipt.print_recovered(harness, env, ui))
        });
        if let Err(error) = recovered {
            ui.warn(format!(
                "history of {} is waiting: {}",
                env.abbreviate(&home.identity.workspace.logical),
                one_line(&error)
            ));
        }
    }
}
