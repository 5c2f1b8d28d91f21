//! `search` and `history`: building the index, then warm against `grep`.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::Bench;
use crate::generate::{RARE_WORD, Size, commonest_word};
use crate::home::{Home, remove_if_there};
use crate::measure::{in_turn, run};
use crate::memory::with_peak;
use crate::table::Row;

const GREP: &str = "`grep -rF`";
/// Ten times the store, and a fifth more for a deeper index.
const IN_PROPORTION: f64 = 12.0;

pub fn measure(bench: &Bench) -> Result<Vec<Row>> {
    let home = bench.home(Size::Large)?;
    let (usual, _) = first_index(bench.home(Size::Usual)?)?;
    let (large, peak) = first_index(home)?;

    let matches = Size::Large.conversations() / 100;
    let mut grep = home.command("grep");
    grep.args(["-rF", "--include=transcript_full.jsonl", RARE_WORD])
        .arg(home.store.root.join("brain"));
    let [rare, common, history, grep] = in_turn(15, || {
        Ok([
            listing(&mut home.agbox(&format!("search --all {RARE_WORD}")), 20)?,
            listing(&mut home.agbox(&format!("search --all {}", commonest_word())), 20)?,
            listing(&mut home.agbox("history"), Size::Large.own_conversations())?,
            listing(&mut grep, matches)?,
        ])
    })?;
    Ok(vec![
        Row::ratio("Warm `search --all`, large, a rare word", [rare, grep], GREP, 0.2),
        Row::ratio("The same, the commonest word", [common, grep], GREP, 0.2),
        Row::ratio("Warm `history`, large", [history, grep], GREP, 0.2),
        Row::ratio("The same", [history, rare], "`search --all`", 1.0),
        Row::ratio("First index, large", [large, usual], "usual", IN_PROPORTION),
        Row::memory("Peak memory of the first index, large", peak, 150.0),
    ])
}

/// Its time and its peak memory. It takes long enough to be measured once.
fn first_index(home: &Home) -> Result<(Duration, u64)> {
    remove_if_there(&home.dir.join(".cache/agbox"))?;
    let (ran, peak) = with_peak(home, &format!("search --all {RARE_WORD}"))?;
    Ok((ran.saying(RARE_WORD)?, peak))
}

fn listing(command: &mut Command, least_lines: usize) -> Result<Duration> {
    let ran = run(command)?;
    ensure!(ran.stdout.lines().count() >= least_lines, "{command:?} listed too little");
    Ok(ran.time)
}
