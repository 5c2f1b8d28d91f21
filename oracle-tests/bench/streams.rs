//! Output through a terminal, data through a pipe and the echo of a key, against the `docker` CLI.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::Bench;
use crate::generate::{Size, text};
use crate::measure::{in_turn, median};
use crate::table::Row;

const MEGABYTES: usize = 100;
/// Otherwise Docker also writes all output to disk.
const NO_LOG: &str = "--log-driver=none";
const KEYS: usize = 500;

pub fn measure(bench: &Bench) -> Result<Vec<Row>> {
    let (home, docker) = (bench.home(Size::Usual)?, bench.docker()?);
    let data = text(&mut fastrand::Rng::with_seed(1), 1_000_000).repeat(MEGABYTES);
    let file = home.workspace.join("output.txt");
    fs::write(&file, &data)?;
    let both = |flags: &str, command: &[&str]| {
        let mut agbox = home.agbox("shell --quiet --engine docker --");
        agbox.args(command);
        [
            agbox,
            docker.run(
                &[flags.to_owned(), NO_LOG.to_owned(), format!("--volume={0}:{0}", home.workspace)],
                command,
            ),
        ]
    };
    let compare = |flags, command: &[&str], time: &dyn Fn(Command) -> Result<Duration>| {
        in_turn(3, || {
            let [agbox, docker] = both(flags, command);
            Ok([time(agbox)?, time(docker)?])
        })
    };
    let terminal = compare("-it", &["cat", file.as_str()], &|command| display(&command, &data))?;
    let pipe = compare("-i", &["cat"], &|command| pipe_through(command, &data))?;
    let echo = format!("stty raw -echo; printf '>'; dd bs=1 count={KEYS} status=none");
    let keys = compare("-it", &["sh", "-c", &echo], &|command| type_keys(&command))?;
    fs::remove_file(file)?;
    Ok(vec![
        Row::ratio("100 MB to a terminal", terminal, "`docker run -it`", 1.0),
        Row::ratio("100 MB in and out by pipe", pipe, "`docker run -i`", 1.0),
        Row::ratio("Echo of a key", keys, "`docker run -it`", 1.0),
    ])
}

fn display(command: &Command, data: &str) -> Result<Duration> {
    let start = Instant::now();
    let (child, mut terminal) = on_a_terminal(command)?;
    let (mut shown, mut buffer) = (0, vec![0; 1 << 16]);
    // A terminal's end reads as an error.
    while let Ok(read @ 1..) = terminal.read(&mut buffer) {
        shown += read;
    }
    succeed(child)?;
    let time = start.elapsed();
    // Each newline gains a carriage return.
    ensure!(shown == data.len() + data.matches('\n').count(), "the terminal got {shown} bytes");
    Ok(time)
}

fn pipe_through(mut command: Command, data: &str) -> Result<Duration> {
    let start = Instant::now();
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, mut output) =
        child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
    let returned = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all(data.as_bytes()));
        io::copy(&mut output, &mut io::sink())
    })?;
    succeed(child)?;
    ensure!(returned == data.len() as u64, "the pipe returned {returned} bytes");
    Ok(start.elapsed())
}

/// The median time from a key to its echo by a program in the box.
fn type_keys(command: &Command) -> Result<Duration> {
    let (child, mut terminal) = on_a_terminal(command)?;
    let mut shown = [0];
    while shown != *b">" {
        terminal.read_exact(&mut shown)?;
    }
    let mut times = Vec::new();
    for key in (b'a'..=b'z').cycle().take(KEYS) {
        let start = Instant::now();
        terminal.write_all(&[key])?;
        terminal.read_exact(&mut shown)?;
        times.push(start.elapsed());
        ensure!(shown == [key], "another key came back");
    }
    succeed(child)?;
    Ok(median(times))
}

/// Starts a command in a session of its own, and returns the user's end of its terminal.
fn on_a_terminal(command: &Command) -> Result<(Child, File)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let child = Command::new("setsid")
        .args(["--ctty", "--wait"])
        .arg(command.get_program())
        .args(command.get_args())
        .env_clear()
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(command.get_current_dir().context("the command has no directory")?)
        .stdin(theirs.try_clone()?)
        .stdout(theirs.try_clone()?)
        .stderr(theirs)
        .spawn()?;
    Ok((child, ours.into()))
}

fn succeed(mut child: Child) -> Result<()> {
    let status = child.wait()?;
    ensure!(status.success(), "the command failed, {status}");
    Ok(())
}
