//! The peak resident memory of `run`, as GNU time reports it.

use std::fs;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use crate::Bench;
use crate::generate::{Size, id, text};
use crate::home::{AGBOX, Home, remove_if_there};
use crate::launch::ONE_CONVERSATION;
use crate::measure::{Ran, run};
use crate::store::{Metadata, Turn, append};
use crate::table::Row;

const GOAL_MEGABYTES: f64 = 30.0;
const MEGABYTE: usize = 1_000_000;

/// Each run is a first launch, on Docker so that the harness is no child of agbox and does not count.
pub fn measure(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for size in Size::ALL {
        let home = bench.home(size)?;
        remove_if_there(&home.state())?;
        let what = format!("Peak memory of `run`, {}", size.name());
        rows.push(Row::memory(&what, peak_of_run(home, ONE_CONVERSATION)?, GOAL_MEGABYTES));
    }

    let home = bench.empty_home("huge")?;
    fill_hugely(&home)?;
    let sizes = || {
        anyhow::Ok([
            home.store.transcript(&id(0)).metadata()?.len(),
            home.store.prompt_log().metadata()?.len(),
        ])
    };
    let before = sizes()?;
    let peak = peak_of_run(&home, &format!("--conversation={} {ONE_CONVERSATION}", id(0)))?;
    ensure!(sizes()?.iter().zip(before).all(|(now, then)| *now > then), "the turn did not arrive");
    rows.push(Row::memory(
        "The same, resuming 1 GB with a 100 MB prompt log",
        peak,
        GOAL_MEGABYTES,
    ));
    Ok(rows)
}

fn peak_of_run(home: &Home, arguments: &str) -> Result<u64> {
    let (ran, peak) = with_peak(home, &format!("run --engine docker -- {arguments}"))?;
    ran.saying("1 conversation").and(Ok(peak))
}

/// Runs agbox, and also returns the most bytes that it had resident.
pub fn with_peak(home: &Home, arguments: &str) -> Result<(Ran, u64)> {
    let report = home.temp.join("peak");
    let mut time = home.command("time");
    let ran =
        run(time.args(["-f", "%M", "-o", report.as_str(), AGBOX]).args(arguments.split(' ')))?;
    Ok((ran, fs::read_to_string(report)?.trim().parse::<u64>()? * 1024))
}

/// One conversation whose database and transcripts have 1 GB each, and a log of its prompts.
fn fill_hugely(home: &Home) -> Result<()> {
    let (id, at, mut random) = (id(0), Timestamp::now(), fastrand::Rng::with_seed(1));
    let conversation = home.store.create(&Metadata::new(id.clone(), &home.workspace))?;
    for _ in 0..1_000 {
        let reply = text(&mut random, MEGABYTE).to_owned();
        conversation.add_turn(&Turn { prompt: "Go on".to_owned(), reply }, at)?;
    }
    let mut log = String::new();
    while log.len() < 100 * MEGABYTE {
        log += &home.store.prompt_line(text(&mut random, 160), &home.workspace, Some(&id), at);
    }
    append(&home.store.prompt_log(), log.as_bytes())
}
