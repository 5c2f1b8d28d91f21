//! `agbox status`, `agbox recover` and `agbox gc`.

use anyhow::Result;
use indicatif::HumanBytes;

use super::{print, print_json, print_table};
use crate::environment::Environment;
use crate::maintenance::gc;
use crate::maintenance::recover::{self, Prefer};
use crate::maintenance::status::{self, Place};
use crate::run::HISTORY_WAITING;
use crate::run::receipt::next_step;
use crate::state::State;
use crate::sync::kept::Why;
use crate::ui::{Ui, count};

/// Every resumed database leaves one, so the rest are for `--json`.
const VERSIONS_LISTED: usize = 10;

#[derive(clap::Args)]
pub struct Status {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Status {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let status = status::Status::read(env)?;
        if self.json {
            return print_json(&status).map(|()| 0);
        }
        let place =
            |place: &Place| format!("{} in {}", place.harness, env.abbreviate(&place.workspace));
        let local = |time: jiff::Timestamp| {
            time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %R").to_string()
        };
        let mut lines = Vec::new();
        for run in &status.runs {
            lines.push(format!(
                "running  {} on {} since {}, pid {}",
                place(&run.place),
                run.engine,
                local(run.started),
                run.pid
            ));
        }
        for waiting in &status.waiting {
            lines.push(format!(
                "waiting  {}: its last run did not finish; run `agbox recover`",
                place(waiting)
            ));
        }
        for held in &status.held {
            lines.push(format!(
                "held     {} ({}): {}\n         {}",
                held.id,
                place(&held.place),
                held.reason,
                next_step(&held.id, held.kind)
            ));
        }
        for unknown in &status.unknown {
            lines.push(format!(
                "unknown  {} ({}) exists only at {}",
                env.abbreviate(&unknown.path),
                place(&unknown.place),
                env.abbreviate(&unknown.kept_at)
            ));
        }
        if lines.is_empty() && status.errors.is_empty() {
            lines.push("No runs are live, and nothing is held or waiting.".to_owned());
        }
        if !status.replaced.is_empty() {
            lines.push(format!(
                "\nKept for `agbox recover --restore`: {}",
                count(status.replaced.len(), "version")
            ));
        }
        // What may exist nowhere else comes first.
        let (precious, routine): (Vec<_>, Vec<_>) =
            status.replaced.iter().rev().partition(|kept| kept.precious);
        for kept in precious.iter().chain(&routine).take(VERSIONS_LISTED) {
            let why = match kept.why {
                Why::Replaced if kept.precious => {
                    "the host's, with history that its successor lacks"
                }
                Why::Replaced => "the host's, since continued",
                Why::SetAside | Why::Held => "a box's, never published",
            };
            lines.push(format!(
                "  {}  {}  {} ({}): {why}",
                kept.version,
                local(kept.time),
                kept.id,
                kept.harness
            ));
        }
        status.errors.iter().for_each(|error| ui.warn(error));
        print(lines.join("\n") + "\n").map(|()| u8::from(!status.errors.is_empty()))
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  agbox recover                      Publish whatever a crash or a full disk left waiting
  agbox recover 4e0e --prefer box    Settle one conflict for the box
  agbox recover --restore 4e0e       Bring back the version that was replaced

Exit status: 0 when nothing is left waiting, 75 when something is.")]
pub struct Recover {
    /// The start of an id from `agbox status` [default: everything]
    id: Option<String>,
    /// Settle what is held; the version that loses is kept
    #[arg(long)]
    prefer: Option<Prefer>,
    /// Put a kept version back on the host: ID is the version, or a conversation for its latest
    #[arg(long, requires = "id", conflicts_with = "prefer")]
    restore: bool,
}

impl Recover {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        match self.id.as_deref() {
            Some(id) if self.restore => recover::restore(env, id, ui).map(|()| 0),
            id => Ok(if recover::recover(env, id, self.prefer, ui)? { 0 } else { HISTORY_WAITING }),
        }
    }
}

/// For the commands that read only what is on the host.
pub fn mention_unpublished(env: &Environment, ui: Ui) {
    let is_idle = |home: &crate::state::BoxHome| {
        home.runs().is_ok_and(|runs| runs.iter().all(|run| !run.live))
    };
    if State::new(env).unsettled_box_homes().any(|home| is_idle(&home)) {
        ui.note("some history is not on the host yet, and is left out here; see `agbox status`");
    }
}

pub fn collect(options: gc::Options, env: &Environment, ui: Ui) -> Result<u8> {
    let items = gc::collect(env, options, ui)?;
    let (dropped, freed) =
        if options.dry_run { ("would drop", "would free") } else { ("dropped", "freed") };
    let row = |item: &gc::Item| match &item.kept {
        Some(reason) => [
            "kept".to_owned(),
            HumanBytes(item.bytes).to_string(),
            format!("{}: {reason}", item.what),
        ],
        None => [dropped.to_owned(), HumanBytes(item.bytes).to_string(), item.what.clone()],
    };
    print_table(&items.iter().map(row).collect::<Vec<_>>())?;
    let total = |kept: bool| {
        HumanBytes(
            items.iter().filter(|item| item.kept.is_some() == kept).map(|item| item.bytes).sum(),
        )
    };
    print(format!("{freed} {}, kept {}\n", total(false), total(true))).map(|()| 0)
}
