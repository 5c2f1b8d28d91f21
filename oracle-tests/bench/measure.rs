//! Times commands, and takes medians of runs made in turn.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// A command that succeeded.
pub struct Ran {
    pub time: Duration,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Its time, provided that it printed `proof` of having done its job.
    pub fn saying(&self, proof: &str) -> Result<Duration> {
        let Self { time, stdout, stderr } = self;
        ensure!(
            stdout.contains(proof) || stderr.contains(proof),
            "expected {proof:?} in:\n{stdout:.2000}{stderr:.2000}"
        );
        Ok(*time)
    }
}

/// Runs a command from its start to its exit.
pub fn run(command: &mut Command) -> Result<Ran> {
    let start = Instant::now();
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let time = start.elapsed();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} failed, {}:\n{stderr}", output.status);
    Ok(Ran { time, stdout, stderr })
}

/// The median time of each side. `round` runs every side once, and the first round only warms up.
pub fn in_turn<const SIDES: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[Duration; SIDES]>,
) -> Result<[Duration; SIDES]> {
    round()?;
    flush_disks();
    let rounds = (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|side| median(rounds.iter().map(|times| times[side]).collect())))
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Keeps what was written earlier from being paid for by whatever is timed next.
pub fn flush_disks() {
    rustix::fs::sync();
}
