//! The life of one run: plan, launch, the box itself, and the one path of teardown.

pub mod image;
mod launch;
pub mod receipt;
pub mod settle;

use anyhow::Result;

use self::receipt::Receipt;
use crate::engine::{Engine, EngineLost, Finished, Signals};
use crate::environment::Environment;
use crate::error::{Hint, one_line};
use crate::files::{Pending, apart_from_helpers, start_waiters};
pub use crate::plan::Request;
use crate::plan::{Plan, Subject};
use crate::state::LiveRun;
use crate::sync::{Ledger, Syncer};
use crate::ui::Ui;

/// agbox could not launch the harness.
pub const CANNOT_LAUNCH: u8 = 125;
/// The harness succeeded, and history is waiting.
pub const HISTORY_WAITING: u8 = 75;

const RAW_TCP: &str = "a program in the box tried to connect without the proxy, which fails; raw TCP needs --network host";

#[derive(Debug, Default)]
pub struct Outcome {
    pub status: u8,
    /// The conversations that arrived on the host during the run.
    pub conversations: Vec<String>,
}

/// An error means that the harness did not start, or that its engine went away.
pub fn run(request: Request, env: &Environment, ui: Ui) -> Result<Outcome> {
    let mut subject = Subject::resolve(request.harness.as_deref(), request.settings.clone(), env)?;
    let ui = ui.quiet(subject.settings.quiet == Some(true));
    let engine = Engine::connect(subject.settings.engine.unwrap_or_default(), env)?;
    image::choose(&mut subject, &engine, request.dry_run, env, ui)?;
    let plan = apart_from_helpers(|| Plan::new(subject, &request, env))?;
    if let Some(reason) = engine.fallback_reason() {
        ui.note(format!("using the {} engine: {reason}", engine.kind()));
    }
    if request.dry_run {
        crate::ui::print(plan.describe(&engine.describe()))?;
        return Ok(Outcome::default());
    }

    mention_upgrade(&plan, ui);
    settle::abandoned_boxes(Some(&plan.home), env, ui);
    let launch::Launched { prepared, run, tick, ledger } =
        apart_from_helpers(|| launch::launch(&plan, &engine, env, ui))?;
    // Until here a signal may end agbox: nothing has been written that the next command cannot finish.
    let signals = Signals::install()?;
    start_waiters();
    let ended = prepared.run(&signals);

    // The engine removes the container while history is published.
    let receipt = apart_from_helpers(|| tear_down(&plan, run, &ended, (ledger, tick), ui));
    let receipt = receipt.hint(
        "nothing is lost: the history is in the box home; mend the cause and run `agbox recover`",
    );
    match &receipt {
        Ok(receipt) if (ended.is_ok() && !request.shell) || !receipt.is_empty() => {
            receipt.print(&plan.harness, env, ui)
        }
        Ok(_) => {}
        Err(error) => ui.error(error),
    }
    let finished = ended?;
    if !finished.refused_hosts.is_empty() {
        let flags: Vec<_> =
            finished.refused_hosts.iter().map(|host| format!("--allow {host}")).collect();
        ui.warn(format!("the box was refused {}", crate::ui::count(flags.len(), "host")));
        ui.hint(format!("to admit them: {}", flags.join(" ")));
    }
    let is_waiting = !receipt.as_ref().is_ok_and(Receipt::is_complete);
    let status = if finished.status == 0 && is_waiting { HISTORY_WAITING } else { finished.status };
    Ok(Outcome {
        status,
        conversations: receipt.map(|receipt| receipt.conversations).unwrap_or_default(),
    })
}

fn mention_upgrade(plan: &Plan, ui: Ui) {
    let name = plan.harness.name();
    let program = plan.program.as_ref().filter(|_| !ui.is_quiet());
    if let Some(passed) =
        program.and_then(|program| plan.home.state.notice_upgrade(name, &program.path))
    {
        ui.note(format!("{name} has changed since {passed} passed; check it: agbox oracle {name}"));
    }
}

fn tear_down(
    plan: &Plan,
    run: LiveRun,
    ended: &Result<Finished>,
    (ledger, tick): (Ledger, u64),
    ui: Ui,
) -> Result<Receipt> {
    let has_stopped = !ended.as_ref().is_err_and(EngineLost::caused);
    let _lock = plan.home.lock()?;
    let began = run.began;
    // From here the run is an orphan like any other, but for being known to have stopped.
    let record = run.end();
    let stopped = has_stopped.then_some(record);
    // Removing directories can wait for the disk as long as publishing does.
    let clearing =
        stopped.clone().map(|record| Pending::start(move || settle::clear_away(&record, ui)));
    let receipt = settle::stop_orphans(&plan.home, stopped.as_ref(), ui).and_then(|alone| {
        let ledger = ledger.reload(&plan.home.dir)?;
        let syncer = Syncer::with_ledger(ledger, &plan.home, &plan.harness, alone, ui)?;
        publish(plan, syncer, ended, (began, tick), ui)
    });
    clearing.map_or(Ok(()), Pending::wait).unwrap_or_else(|error| ui.warn(one_line(&error)));
    receipt
}

fn publish(
    plan: &Plan,
    mut syncer: Syncer<'_>,
    ended: &Result<Finished>,
    (began, tick): (i64, u64),
    ui: Ui,
) -> Result<Receipt> {
    // Harnesses probe the network for their own ends, so a run that went well hears of it only once.
    let is_puzzled = |finished: &Finished| {
        finished.tried_directly && (syncer.ledger.first_time(RAW_TCP) || finished.status != 0)
    };
    if ended.as_ref().is_ok_and(is_puzzled) {
        ui.note(RAW_TCP);
    }
    syncer.check_store_remains();
    syncer.confirm_shared(began, &plan.asked)?;
    let mut receipt =
        settle::publish(&mut syncer, &plan.home, &plan.harness, &Default::default(), tick)?;
    // agbox is about to exit, and a large ledger takes a millisecond to free.
    std::mem::forget(syncer);
    receipt.asked.clone_from(&plan.asked);
    Ok(receipt)
}
