//! What arrived on the host and what did not, in the user's words.

use std::collections::BTreeSet;

use camino::Utf8PathBuf;

use crate::environment::Environment;
use crate::manifest::{Harness, Program, fill};
use crate::state::BoxHome;
use crate::sync::{Held, HoldKind, Ledger, Report};
use crate::ui::{Ui, count};

/// More than this many of one kind are counted rather than listed.
const MAX_LISTED: usize = 10;

#[derive(Debug)]
pub struct Receipt {
    pub conversations: Vec<String>,
    /// The conversations that the run named.
    pub asked: Vec<String>,
    prompts: usize,
    other_files: usize,
    held: Vec<(String, Held)>,
    held_earlier: usize,
    report: Report,
    /// Paths that the manifest does not class, where the box sees them.
    unclassified: Vec<Utf8PathBuf>,
    home: BoxHome,
}

impl Receipt {
    /// Runs that overlap share a box home and publish for one another, so a receipt covers all that
    /// has happened there since `tick`.
    pub fn new(
        ledger: &Ledger,
        report: Report,
        unclassified: Vec<Utf8PathBuf>,
        home: &BoxHome,
        tick: u64,
    ) -> Self {
        let arrivals = || ledger.arrivals.iter().filter(|arrival| arrival.tick >= tick);
        let conversations: BTreeSet<_> =
            arrivals().flat_map(|arrival| arrival.conversations.clone()).collect();
        let (held, earlier): (Vec<_>, Vec<_>) =
            ledger.held.clone().into_iter().partition(|(_, held)| held.tick >= tick);
        Self {
            conversations: conversations.into_iter().collect(),
            asked: Vec::new(),
            prompts: arrivals().map(|arrival| arrival.prompts).sum(),
            other_files: arrivals().map(|arrival| arrival.other_files).sum(),
            held,
            held_earlier: earlier.len(),
            report,
            unclassified,
            home: home.clone(),
        }
    }

    pub fn include_earlier_holds(&mut self, ledger: &Ledger, keys: &BTreeSet<String>) {
        self.held = ledger.held.clone().into_iter().filter(|(key, _)| keys.contains(key)).collect();
    }

    /// Whether all that the box wrote in this time is on the host.
    pub fn is_complete(&self) -> bool {
        self.held.is_empty() && self.report.missing.is_empty() && self.report.faults.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.is_complete() && self.saved().is_none() && self.unclassified.is_empty()
    }

    pub fn print(&self, harness: &Harness, env: &Environment, ui: Ui) {
        self.print_problems(harness, env, ui);
        if self.held_earlier > 0 {
            ui.note(format!(
                "still held from earlier: {}; see `agbox status`",
                count(self.held_earlier, "item")
            ));
        }
        if self.report.deferred {
            ui.note("another run in this workspace has history open, and will publish it");
        }
        let store = env.abbreviate(harness.store());

        ui.note(match self.saved() {
            None if self.is_complete() && self.unclassified.is_empty() && !self.report.deferred => {
                "no history was saved: the box has nothing new".to_owned()
            }
            None => format!("no history was saved to {store}"),
            Some(saved) if !self.is_complete() => format!("only {saved} saved to {store}"),
            Some(saved) => match self.continuation(&harness.manifest.program) {
                Some(command) => {
                    format!("{saved} saved to {store} (verified). Continue: {command}")
                }
                None => format!("{saved} saved to {store} (verified)"),
            },
        });
    }

    /// For history that an earlier run left behind.
    pub fn print_recovered(&self, harness: &Harness, env: &Environment, ui: Ui) {
        self.print_problems(harness, env, ui);
        if let Some(saved) = self.saved() {
            let (workspace, store) = (
                env.abbreviate(&self.home.identity.workspace.logical),
                env.abbreviate(harness.store()),
            );
            ui.note(format!("recovered from {workspace}: {saved} saved to {store} (verified)"));
        }
    }

    /// A conversation that was asked for by id may be another workspace's, which no box gets unasked.
    fn continuation(&self, program: &Program) -> Option<String> {
        let args = match self.asked.iter().find(|id| self.conversations.contains(id)) {
            Some(id) => fill(&program.resume_args.join(" "), &[("id", id)]),
            None => program.continue_args.join(" "),
        };
        (!self.conversations.is_empty() && !args.is_empty())
            .then(|| format!("{} {args}", program.command))
    }

    fn saved(&self) -> Option<String> {
        let counts = [(self.conversations.len(), "conversation"), (self.prompts, "prompt")];
        let words: Vec<_> = counts
            .iter()
            .filter(|(number, _)| *number > 0)
            .map(|(number, noun)| count(*number, noun))
            .collect();
        let others = (self.other_files > 0).then(|| count(self.other_files, "other item"));
        (!words.is_empty()).then(|| words.join(" and ")).or(others)
    }

    fn print_problems(&self, harness: &Harness, env: &Environment, ui: Ui) {
        let list = |lines: Vec<String>| {
            lines.iter().take(MAX_LISTED).for_each(|line| ui.warn(line));
            if lines.len() > MAX_LISTED {
                ui.warn(format!("and {} more like these", lines.len() - MAX_LISTED));
            }
        };
        list([&self.report.warnings[..], &self.report.faults].concat());
        list(
            self.report
                .missing
                .iter()
                .map(|id| {
                    format!("the box's history names conversation {id}, which did not arrive")
                })
                .collect(),
        );
        let kept_at = |path: &Utf8PathBuf| {
            self.home.tree(path).map(|tree| env.abbreviate(&tree.path(""))).unwrap_or_default()
        };
        let (in_store, in_home): (Vec<_>, Vec<_>) =
            self.unclassified.iter().partition(|path| path.starts_with(harness.store()));
        for (paths, what) in [
            (&in_store, "is not known to the manifest"),
            (&in_home, "was made outside the workspace"),
        ] {
            list(
                paths
                    .iter()
                    .map(|path| {
                        format!("{} {what}; it is kept at {}", env.abbreviate(path), kept_at(path))
                    })
                    .collect(),
            );
        }
        if !in_store.is_empty() || !self.report.missing.is_empty() {
            ui.hint(format!(
                "if the harness was upgraded, `agbox oracle {}` says what to change",
                harness.name()
            ));
        }
        list(
            self.held
                .iter()
                .map(|(key, held)| format!("{key} is held in the box: {}", held.reason))
                .collect(),
        );
        let id = |key| if self.held.len() == 1 { key } else { "ID" };
        let steps: BTreeSet<_> =
            self.held.iter().map(|(key, held)| next_step(id(key), held.kind)).collect();
        steps.iter().for_each(|step| ui.hint(format!("nothing is lost; {step}")));
    }
}

/// Names the item, because a choice without one settles every workspace's holds.
pub fn next_step(id: &str, kind: HoldKind) -> String {
    let id = shlex::try_quote(id).unwrap_or_default();
    match kind {
        HoldKind::Conflict | HoldKind::Damaged => format!(
            "choose with `agbox recover {id} --prefer host` or `--prefer box`; the other version is kept"
        ),
        HoldKind::OpenOnHost => "close it on the host and run `agbox recover`".to_owned(),
        HoldKind::Refused => {
            format!("agbox will not publish it; `agbox recover {id} --prefer host` sets it aside")
        }
        HoldKind::Failed => "mend the cause and run `agbox recover`".to_owned(),
    }
}
