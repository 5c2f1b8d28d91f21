//! Describes a command, runs it with pipes for its streams, and checks how it ended.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use camino::Utf8Path;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::eventually;

#[derive(Clone)]
#[must_use]
pub struct Cmd {
    /// The program and its own options.
    words: Vec<String>,
    /// What the harness gets, after all options.
    passed: Vec<String>,
    env: BTreeMap<String, String>,
    input: Option<Vec<u8>>,
    pub(super) uid: u32,
    gid: u32,
}

impl Cmd {
    pub(super) fn new(program: &str, uid: u32, gid: u32) -> Self {
        let words = vec![program.to_owned()];
        Self { words, passed: Vec::new(), env: BTreeMap::new(), input: None, uid, gid }
    }

    pub fn with(mut self, options: &[&str]) -> Self {
        self.words.extend(options.iter().map(ToString::to_string));
        self
    }

    pub fn passing(mut self, arguments: &[&str]) -> Self {
        self.passed.extend(arguments.iter().map(ToString::to_string));
        self
    }

    /// Runs under a program such as `timeout`.
    pub fn prefixed(mut self, wrapper: &[&str]) -> Self {
        self.words.splice(..0, wrapper.iter().map(ToString::to_string));
        self
    }

    /// Adds one of the stand-in's actions; `agy --help` lists them.
    pub fn acting(self, action: impl AsRef<str>) -> Self {
        self.passing(&["--stand-in", action.as_ref()])
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn first_on_path(self, dir: impl std::fmt::Display) -> Self {
        let path = format!("{dir}:{}", self.env["PATH"]);
        self.env("PATH", path)
    }

    pub fn at(self, dir: &Utf8Path) -> Self {
        self.env("PWD", dir)
    }

    /// Pipes this in. Otherwise stdin is /dev/null.
    pub fn typing(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: Some(input.into()), ..self }
    }

    /// As one would type it into a shell.
    pub fn line(&self) -> String {
        shlex::try_join(self.words.iter().chain(&self.passed).map(String::as_str)).unwrap()
    }

    pub(super) fn build(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).args(&self.passed).env_clear().envs(&self.env);
        command.current_dir(&self.env["PWD"]).uid(self.uid).gid(self.gid);
        command
    }

    pub fn spawn(self) -> Running {
        let stdin = if self.input.is_some() { Stdio::piped() } else { Stdio::null() };
        let mut command = self.build();
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let line = self.line();
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{line}: {error}"));
        if let (Some(mut stdin), Some(input)) = (child.stdin.take(), self.input) {
            std::thread::spawn(move || stdin.write_all(&input));
        }
        let stdout = Capture::of(child.stdout.take().unwrap());
        let stderr = Capture::of(child.stderr.take().unwrap());
        Running { line, process: Process(child), stdout, stderr }
    }

    /// Starts the stand-in and returns once it waits for `file`, with its conversation open.
    #[track_caller]
    pub fn pause_until(self, file: &Utf8Path) -> Running {
        self.acting(format!("wait={file}")).spawn().once_it_prints("waiting")
    }

    #[track_caller]
    pub fn finish(self) -> Done {
        self.spawn().finish()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Done {
        self.finish().exits(code)
    }

    #[track_caller]
    pub fn succeeds(self) -> Done {
        self.exits(0)
    }
}

/// A child that does not outlive its test.
pub(super) struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id().try_into().unwrap()), signal).unwrap();
    }

    /// The status as a shell reports it, once there is one.
    pub fn code(&mut self) -> Option<i32> {
        let status = self.0.try_wait().unwrap()?;
        status.code().or(status.signal().map(|signal| 128 + signal))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn of(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = bytes.clone();
        let reader = std::thread::spawn(move || {
            let mut chunk = [0; 1 << 16];
            while let Ok(length @ 1..) = stream.read(&mut chunk) {
                shared.lock().unwrap().extend(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

pub struct Running {
    line: String,
    process: Process,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.process.code().is_none()
    }

    #[track_caller]
    pub fn once_it_prints(self, text: &str) -> Self {
        let describe = || format!("{text:?} from {}\n{}", self.line, self.stderr.text());
        let printed = eventually(describe, || {
            let has_ended = self.stdout.reader.is_finished();
            let printed = self.stdout.text().contains(text);
            (printed || has_ended).then_some(printed)
        });
        assert!(printed, "{text:?} never came from {}", self.finish());
        self
    }

    /// Waits for the process, and for all that inherited its output.
    #[track_caller]
    pub fn finish(self) -> Done {
        let Self { line, mut process, stdout, stderr } = self;
        let describe = || format!("the end of {line}\n{}", stderr.text());
        let is_closed = || stdout.reader.is_finished() && stderr.reader.is_finished();
        let code = eventually(describe, || process.code().filter(|_| is_closed()));
        let stdout = stdout.bytes.lock().unwrap().clone();
        Done { line, code, stdout, stderr: stderr.text() }
    }
}

pub struct Done {
    line: String,
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Done {
    /// Stdout without its last newline.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self}"))
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == code, "expected exit {code} from {self}");
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.text().contains(text), "expected {text:?} on stdout of {self}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr of {self}");
        self
    }

    /// On neither stream.
    #[track_caller]
    pub fn omits(self, text: &str) -> Self {
        let shown = self.text().contains(text) || self.stderr.contains(text);
        assert!(!shown, "did not expect {text:?} from {self}");
        self
    }
}

impl std::fmt::Display for Done {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { line, code, stderr, .. } = self;
        write!(f, "{line}\nexit: {code}\nstdout: {:.4000}\nstderr: {stderr}", self.text())
    }
}
