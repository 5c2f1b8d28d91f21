//! `agbox oracle`.

use anyhow::Result;

use super::{print_json, print_table};
use crate::environment::Environment;
use crate::oracle::{Report, Request, Verdict, examine};
use crate::plan::config::Settings;
use crate::ui::{Ui, print};

pub const COULD_NOT_TELL: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  agbox oracle                  Check agy after an upgrade, with no login or network
  agbox oracle claude --live    Check Claude Code against the real model

Exit status: 0 when every check passes, 1 when one fails, 3 when it could not tell.")]
pub struct Oracle {
    /// [default: the one that `run` starts]
    harness: Option<String>,
    /// Use your login and the real model instead of the mock; this takes four short turns
    #[arg(long)]
    live: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Leave the scratch store and the box homes behind, to look at
    #[arg(long)]
    keep: bool,
    #[command(flatten, next_help_heading = "Options of the boxes")]
    settings: Settings,
}

impl Oracle {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let Self { harness, live, json, keep, settings } = self;
        let report = examine(Request { harness, settings, live, keep }, env, ui)?;
        let printed = if json { print_json(&report) } else { print_report(&report) };
        // A reader that has left must not turn a failure into a pass.
        printed.or_else(|error| if super::is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
        Ok(match report.verdict {
            Verdict::Pass => 0,
            Verdict::Fail => 1,
            Verdict::CouldNotTell => COULD_NOT_TELL,
        })
    }
}

fn print_report(report: &Report) -> Result<()> {
    let version = report.version.as_ref().map_or_else(String::new, |text| format!(" ({text})"));
    let model = if report.live { "the real model" } else { "the mock model" };
    print(format!("{}{version} on {}, against {model}\n", report.harness, report.engine))?;
    let (mut rows, mut above) = (Vec::new(), None);
    for check in &report.checks {
        let mut lines = Vec::new();
        for finding in &check.findings {
            lines.push(finding.detail.clone());
            lines.extend(finding.line.iter().map(|line| format!("  see {line}")));
            lines.extend(finding.hint.iter().map(|hint| format!("  hint: {hint}")));
        }
        if above.replace(&check.findings) == Some(&check.findings) {
            lines = vec!["the same".to_owned()];
        }
        let mut head = [word(check.verdict), check.name].map(str::to_owned);
        for line in lines {
            let [verdict, name] = std::mem::take(&mut head);
            rows.push([verdict, name, line]);
        }
    }
    print_table(&rows)
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass => "pass",
        Verdict::CouldNotTell => "could not tell",
        Verdict::Fail => "FAIL",
    }
}
