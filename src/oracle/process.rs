//! A child agbox, on pipes or on a pseudo-terminal. Every wait has a limit.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use wait_timeout::ChildExt;

use crate::engine::Signals;

const POLL: Duration = Duration::from_millis(20);
/// How long output may trail the exit.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);
/// Two requests make agbox kill its box, and then it only has to publish.
const STOP_PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const MAX_QUOTED_CHARS: usize = 300;

pub struct Process<'a> {
    child: Child,
    signals: &'a Signals,
    /// On a terminal, the screen.
    pub stdout: Output,
    stderr: Option<Output>,
    keyboard: Option<File>,
}

impl<'a> Process<'a> {
    pub fn on_pipes(mut command: Command, signals: &'a Signals) -> Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn().context("cannot start agbox")?;
        let stdout = Output::of(child.stdout.take().context("the child has no stdout")?);
        let stderr = child.stderr.take().map(Output::of);
        Ok(Self { child, signals, stdout, stderr, keyboard: None })
    }

    pub fn on_terminal(command: Command, signals: &'a Signals) -> Result<Self> {
        let (window, device) = pty_process::blocking::open().context("cannot open a terminal")?;
        window.resize(pty_process::Size::new(50, 160))?;
        let keyboard = File::from(OwnedFd::from(window));
        let screen = keyboard.try_clone()?;
        let command = pty_process::blocking::Command::from(command);
        let child = command.spawn(device).context("cannot start agbox")?;
        let stdout = Output::of(screen);
        Ok(Self { child, signals, stdout, stderr: None, keyboard: Some(keyboard) })
    }

    /// Keys for a program that has gone are dropped; the next wait notices.
    pub fn press(&self, keys: &str) {
        if let Some(mut keyboard) = self.keyboard.as_ref() {
            let _ = keyboard.write_all(keys.as_bytes());
        }
    }

    /// The status as a shell reports it, once there is one.
    pub fn status(&mut self) -> Option<i32> {
        let status = self.child.try_wait().ok()??;
        status.code().or(status.signal().map(|signal| 128 + signal))
    }

    /// Whether there is still something to wait for.
    pub fn is_awaited(&mut self) -> bool {
        self.status().is_none() && self.signals.received().is_none()
    }

    /// False when time ran out, the child ended, or the user interrupted first.
    pub fn wait_for(&mut self, patience: Duration, is_done: impl Fn(&Output) -> bool) -> bool {
        let start = Instant::now();
        while !is_done(&self.stdout) {
            if self.status().is_some() {
                self.drain();
                return is_done(&self.stdout);
            } else if start.elapsed() > patience || self.signals.received().is_some() {
                return false;
            }
            std::thread::sleep(POLL);
        }
        true
    }

    pub fn wait_for_exit(&mut self, patience: Duration) -> Option<i32> {
        self.wait_for(patience, |_| false);
        self.status()
    }

    fn drain(&self) {
        let start = Instant::now();
        let is_open = |output: &Output| !output.reader.is_finished();
        while self.stderr.iter().chain([&self.stdout]).any(is_open)
            && start.elapsed() < DRAIN_PATIENCE
        {
            std::thread::sleep(POLL / 10);
        }
    }

    /// The end of what it printed, on one line.
    pub fn last_words(&self) -> String {
        let text = [Some(&self.stdout), self.stderr.as_ref()].into_iter().flatten();
        let text = text.map(Output::text).collect::<Vec<_>>().join(" ");
        let is_word = |word: &&str| word.contains(char::is_alphanumeric);
        let line = text.split_whitespace().filter(is_word).collect::<Vec<_>>().join(" ");
        match line.char_indices().nth_back(MAX_QUOTED_CHARS) {
            Some((cut, _)) => format!("…{}", &line[cut..]),
            None if line.is_empty() => "nothing".to_owned(),
            None => line,
        }
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        for patience in STOP_PATIENCE {
            if let (None, Ok(pid)) = (self.status(), self.child.id().try_into()) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
                let _ = self.child.wait_timeout(patience);
            }
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a stream has carried lately.
pub struct Output {
    seen: Arc<Mutex<Seen>>,
    reader: JoinHandle<()>,
}

#[derive(Default)]
struct Seen {
    bytes: Vec<u8>,
    last: Option<Instant>,
}

impl Output {
    fn of(mut stream: impl Read + Send + 'static) -> Self {
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = seen.clone();
        let reader = std::thread::spawn(move || {
            let mut chunk = [0; 1 << 14];
            while let Ok(length @ 1..) = stream.read(&mut chunk) {
                let mut seen = lock(&shared);
                if seen.bytes.len() > MAX_OUTPUT_BYTES {
                    seen.bytes.drain(..MAX_OUTPUT_BYTES / 2);
                }
                seen.bytes.extend(&chunk[..length]);
                seen.last = Some(Instant::now());
            }
        });
        Self { seen, reader }
    }

    pub fn text(&self) -> String {
        console::strip_ansi_codes(&String::from_utf8_lossy(&lock(&self.seen).bytes)).into_owned()
    }

    /// Ignores spaces, which a full-screen program draws by moving the cursor.
    pub fn shows(&self, text: &str) -> bool {
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        squeezed(&self.text()).contains(&squeezed(text))
    }

    /// Whether there was output, and then none for this long.
    pub fn has_rested(&self, time: Duration) -> bool {
        lock(&self.seen).last.is_some_and(|last| last.elapsed() >= time)
    }
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}
