//! `agbox handoff` and `agbox knowledge`.

use anyhow::Result;
use similar::TextDiff;

use super::{print, print_json, print_table};
use crate::continuity::handoff::{self, LineRange, Order};
use crate::continuity::knowledge::{self, Change, Update};
use crate::continuity::sources::{self, Source};
use crate::continuity::{Desk, FRONT_DOOR};
use crate::doctor::{self, Health};
use crate::environment::Environment;
use crate::error::refusal;
use crate::history::one_line;
use crate::plan::Subject;
use crate::plan::config::Settings;
use crate::ui::{Ui, count};

/// A box chooses the text, and the shortest diff of two large files can take hours to find.
const DIFF_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  agbox handoff                                from this workspace's latest conversation
  agbox handoff 646a --intent 'Finish the cart'
  agbox handoff --recorder 120-180             lines as `agbox show ID | cat -n` numbers them
  agbox run claude --handoff                   and let Claude Code take over")]
pub struct Handoff {
    /// A conversation's id, or the start of it [default: this workspace's latest]
    id: Option<String>,
    /// What the next agent is to achieve [default: the opening request]
    #[arg(long, value_name = "TEXT")]
    intent: Option<String>,
    /// Lines of the flight recorder that the next agent must read
    #[arg(long, value_name = "FROM-TO")]
    recorder: Option<LineRange>,
    /// Take the conversation from this harness
    #[arg(long, value_name = "NAME")]
    harness: Option<String>,
}

impl Handoff {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let Self { id, intent, recorder, harness } = self;
        handoff::write(&Desk::find(env)?, Order { id, harness, intent, recorder }, ui)?;
        ui.hint("`agbox run HARNESS --handoff` starts an agent on it");
        Ok(0)
    }
}

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  agbox knowledge init claude   once for each workspace and harness
  agbox knowledge sync          after you or an agent edited a source")]
pub enum Knowledge {
    /// Check the set-up, point the rules file at HANDOFF.md, and create the two sources
    Init {
        /// Whose rules file gets the pointer [default: the one that `run` starts]
        harness: Option<String>,
    },
    /// Show how the sources changed, and write them as knowledge items
    Sync {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// List the knowledge items
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Knowledge {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let desk = Desk::find(env)?;
        match self {
            Self::Init { harness } => init(&desk, harness, ui),
            Self::Sync { yes } => sync(&desk, yes, ui),
            Self::List { json } => list(&desk, json, ui).map(|()| 0),
        }
    }
}

fn init(desk: &Desk<'_>, harness: Option<String>, ui: Ui) -> Result<u8> {
    let env = desk.env;
    let subject = Subject::resolve(harness.as_deref(), Settings::default(), env)?;
    subject.check_workspace(env)?;
    let manifest = subject.harness.manifest;
    let checks = doctor::examine(env, Some(&manifest.name), Settings::default());
    // A closed pipe must not end the command before its work is done.
    let _ = super::doctor::print_checks(&checks);
    if checks.iter().any(|check| check.status == Health::Fail) {
        ui.warn("a check failed, so `agbox run` may not work yet");
    }
    for source in Source::ALL {
        let verb = if source.create(desk)? { "created" } else { "kept" };
        ui.note(format!("{verb} {}", env.abbreviate(&source.path(desk))));
    }
    match &manifest.program.rules_file {
        Some(name) if sources::add_pointer(desk, name)? => {
            ui.note(format!("added a pointer to {FRONT_DOOR} to {name}"));
        }
        Some(name) => ui.note(format!("{name} already points to {FRONT_DOOR}")),
        None => ui.warn(format!("{} has no rules file to point to {FRONT_DOOR}", manifest.name)),
    }
    ui.hint("fill in the two sources, then run `agbox knowledge sync`");
    Ok(0)
}

fn sync(desk: &Desk<'_>, yes: bool, ui: Ui) -> Result<u8> {
    let update = Update::plan(desk)?;
    if update.changes.is_empty() {
        ui.note("the knowledge items are up to date");
        return Ok(0);
    }
    // A closed pipe would end the command as a success with nothing written.
    let diffs = update.changes.iter().map(|change| diff(desk.env, change));
    let shown = print(diffs.collect::<String>());
    let items = count(update.changes.len(), "knowledge item");
    if !yes {
        if shown.is_err() || !desk.env.terminals.stdin || !desk.env.terminals.stderr {
            let hint = "read the change, then run this on a terminal or with --yes";
            return Err(refusal("nothing was written, as there is no terminal to ask on", hint));
        }
        if !crate::ui::confirm(desk.env, &format!("Write {items}?")) {
            ui.note("nothing was written");
            return Ok(1);
        }
    }
    update.apply()?;
    ui.note(format!("wrote {items}"));
    Ok(0)
}

fn diff(env: &Environment, Change { name, source, old, new, .. }: &Change) -> String {
    let diff = TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(old, new);
    let diff = diff.unified_diff().header(name, &env.abbreviate(source)).to_string();
    // A model reads what the person who approves it cannot see.
    let is_invisible = |c| {
        matches!(c, '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{2064}' | '\u{feff}')
            || ('\u{e0000}'..='\u{e01ef}').contains(&c)
    };
    let spelt = |c: char| if is_invisible(c) { c.escape_unicode().to_string() } else { c.into() };
    diff.chars().map(spelt).collect()
}

fn list(desk: &Desk<'_>, json: bool, ui: Ui) -> Result<()> {
    let items = knowledge::list(desk)?;
    if json {
        return print_json(&serde_json::json!({ "items": items }));
    }
    if items.is_empty() {
        ui.note("there are no knowledge items; `agbox knowledge init` starts two");
        return Ok(());
    }
    let mut rows = vec![["NAME", "MADE BY", "IN BOXES HERE", "SUMMARY"].map(str::to_owned)];
    rows.extend(items.iter().map(|item| {
        let maker = if item.generated { "agbox" } else { "other" };
        let readable = if item.readable { "yes" } else { "no" };
        [one_line(&item.name, usize::MAX), maker.into(), readable.into(), item.summary.clone()]
    }));
    print_table(&rows)
}
