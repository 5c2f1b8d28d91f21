//! How every other command grows from the usual store to the large.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::Bench;
use crate::generate::{RARE_WORD, Size, id};
use crate::home::Home;
use crate::launch::{ONE_CONVERSATION, adding_a_conversation, do_nothing};
use crate::measure::{in_turn, run};
use crate::store::append;
use crate::table::Row;

const LINEAR: f64 = 10.0;

/// Gives a command something to do, times it, and checks that it did it.
type Job = fn(&Home) -> Result<Duration>;

const JOBS: [(&str, Job); 9] = [
    ("`status`", |home| saying(home, "status", "nothing is held")),
    ("`recover` after a kill", recover),
    ("`gc`", |home| do_nothing(home, "native").and_then(|_| saying(home, "gc", "dropped"))),
    ("`doctor`", |home| saying(home, "doctor", "conversations")),
    ("`show`", |home| saying(home, &format!("show {:.8}", id(0)), RARE_WORD)),
    ("`handoff`", |home| saying(home, "handoff", "HANDOFF.md")),
    ("`knowledge sync`", sync_knowledge),
    ("`manifest check`", |home| saying(home, "manifest check", "antigravity: ok")),
    ("`shell`", |home| saying(home, "shell --engine native -- echo inside", "inside")),
];

pub fn measure(bench: &Bench) -> Result<Vec<Row>> {
    let (usual, large) = (bench.home(Size::Usual)?, bench.home(Size::Large)?);
    let row = |(name, job): (&str, Job)| {
        let times = in_turn(5, || Ok([job(large)?, job(usual)?]))?;
        Ok(Row::ratio(&format!("{name}, large"), times, "usual", LINEAR))
    };
    JOBS.into_iter().map(row).collect()
}

fn saying(home: &Home, arguments: &str, proof: &str) -> Result<Duration> {
    run(&mut home.agbox(arguments))?.saying(proof)
}

fn recover(home: &Home) -> Result<Duration> {
    let arguments =
        format!("run --quiet --engine native -- {ONE_CONVERSATION} --stand-in=wait=/never");
    let mut agbox = home.agbox(&arguments).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(agbox.stdout.take().context("no pipe")?);
    let waiting = output.lines().map_while(Result::ok).find(|line| line == "waiting");
    agbox.kill()?;
    agbox.wait()?;
    waiting.context("the run ended before it could be killed")?;
    adding_a_conversation(&home.store, &mut home.agbox("recover"))
}

fn sync_knowledge(home: &Home) -> Result<Duration> {
    run(&mut home.agbox("knowledge init"))?;
    append(&home.workspace.join("continuity/PROJECT_ARCHITECTURE.md"), b"Another decision.\n")?;
    saying(home, "knowledge sync --yes", "+Another decision.")
}
