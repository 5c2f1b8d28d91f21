//! Runs a program on the host for its output, within limits of time and size.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use camino::Utf8Path;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::Desk;
use crate::history::one_line;

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 8 << 20;
const MAX_COMPLAINT_CHARS: usize = 300;

/// `program` with the user's variables, but a `PATH` that names nothing that a box can write.
pub fn command(desk: &Desk<'_>, program: &str) -> Command {
    let is_safe =
        |dir: &&str| dir.starts_with('/') && !desk.workspace.can_write(Utf8Path::new(dir));
    let path = desk.env.var("PATH").unwrap_or_default().split(':').filter(is_safe);
    let path: Vec<&str> = path.chain(["/usr/bin", "/bin"]).collect();
    let mut command = Command::new(program);
    command.env_clear().envs(&desk.env.vars).env("PATH", path.join(":"));
    command
}

/// What a command printed, if it succeeded.
pub fn output(command: &mut Command) -> Result<String> {
    // Files, because a pipe stays open for as long as anything that the command started.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let started = command.process_group(0).spawn();
    let mut child = started.with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let start = Instant::now();
    let size = |file: &File| file.metadata().map_or(0, |metadata| metadata.len());
    let is_flooding = || size(&stdout) + size(&stderr) > MAX_OUTPUT_BYTES;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break Some(status);
        }
        if is_flooding() || start.elapsed() > PATIENCE {
            killpg(Pid::from_raw(child.id().try_into()?), Signal::SIGKILL)?;
            break child.wait().map(|_| None)?;
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    ensure!(!is_flooding(), "it printed over {} MiB", MAX_OUTPUT_BYTES >> 20);
    let text = |file: &File| -> Result<String> {
        let mut bytes = vec![0; size(file).min(MAX_OUTPUT_BYTES).try_into()?];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    match status {
        Some(status) if status.success() => text(&stdout),
        Some(status) => {
            let complaint = one_line(&text(&stderr)?, MAX_COMPLAINT_CHARS);
            bail!("{}", format!("{status}: {complaint}").trim_end_matches([':', ' ']))
        }
        None => bail!("it took over {} seconds", PATIENCE.as_secs()),
    }
}
