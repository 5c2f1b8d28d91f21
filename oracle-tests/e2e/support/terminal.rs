//! A pseudo-terminal with a command in it, and a user at its keyboard.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Instant;

use nix::sys::signal::Signal;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use super::process::Process;
use super::{Cmd, eventually};

pub struct Terminal {
    process: Process,
    /// Gone once the window is closed.
    window: Option<File>,
    device: File,
    first_modes: String,
    screen: Vec<u8>,
    /// How much of the screen earlier expectations used up.
    seen: usize,
}

impl Terminal {
    /// Starts the command as the leader of a session of 50 rows and 132 columns.
    pub fn start(command: Cmd) -> Self {
        let window =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&window).unwrap();
        rustix::io::ioctl_fionbio(&window, true).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let device = rustix::fs::open(ptsname(&window, []).unwrap(), flags, Mode::empty());
        let device = File::from(device.unwrap());
        std::os::unix::fs::fchown(&device, Some(command.uid), None).unwrap();
        set_size(&device, 50, 132);
        let first_modes = modes(&device);
        let stream = || device.try_clone().unwrap();
        let mut command = command.prefixed(&["setsid", "--ctty"]).build();
        let child = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
        let (process, window) = (Process(child), Some(window.into()));
        Self { process, window, device, first_modes, screen: Vec::new(), seen: 0 }
    }

    pub fn press(&mut self, keys: &str) {
        self.window.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line into a full-screen program until `is_taken` or it exits. Such a program
    /// takes keys that come at once for a paste, and can drop them while it is busy.
    #[track_caller]
    pub fn submit(&mut self, line: &str, is_taken: impl Fn() -> bool) {
        let clear_line = "\x15";
        for (keys, seconds) in [(clear_line, 1), (line, 1), ("\r", 15)].repeat(4) {
            self.press(keys);
            let start = Instant::now();
            if self.watch("a pause", |_, has_exited| {
                let is_over = has_exited || is_taken();
                (is_over || start.elapsed().as_secs() >= seconds).then_some(is_over)
            }) {
                return;
            }
        }
        panic!("{line:?} had no effect on:\n{}", self.screen().escape_debug());
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.device, rows, columns);
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn close_window(&mut self) {
        self.window = None;
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        self.expect_any(&[text]);
    }

    /// Waits for one of the texts to appear after the last expected one, and returns it.
    #[track_caller]
    pub fn expect_any<'a>(&mut self, texts: &[&'a str]) -> &'a str {
        let found = self.watch(&format!("{texts:?}"), |terminal, has_exited| {
            let unseen = &terminal.screen[terminal.seen..];
            let end =
                |text: &str| Some(memchr::memmem::find(unseen, text.as_bytes())? + text.len());
            let found = texts.iter().find_map(|text| Some((*text, end(text)?)));
            (found.is_some() || has_exited).then_some(found)
        });
        let (text, end) = found.unwrap_or_else(|| panic!("no {texts:?} in:\n{}", self.screen()));
        self.seen += end;
        text
    }

    #[track_caller]
    pub fn finish(&mut self) -> i32 {
        self.watch("the exit", |terminal, has_exited| {
            terminal.process.code().filter(|_| has_exited)
        })
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32) {
        assert_eq!(self.finish(), code, "{}", self.screen());
        assert_eq!(modes(&self.device), self.first_modes, "the terminal was not restored");
    }

    pub fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen).into_owned()
    }

    /// Reads the screen until `check`, which is told whether the command had exited, is content.
    #[track_caller]
    fn watch<T>(&mut self, what: &str, mut check: impl FnMut(&mut Self, bool) -> Option<T>) -> T {
        let this = std::cell::RefCell::new(self);
        let describe = || format!("{what} in:\n{}", this.borrow().screen().escape_debug());
        eventually(describe, || {
            let this = &mut **this.borrow_mut();
            let has_exited = this.process.code().is_some();
            if let Some(window) = &mut this.window {
                // Ends in "would block", having kept all that there was.
                let _ = window.read_to_end(&mut this.screen);
            }
            check(this, has_exited)
        })
    }
}

fn set_size(device: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(device, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

fn modes(device: &File) -> String {
    let modes = tcgetattr(device).unwrap();
    format!("{:?} {:?} {:?}", modes.input_modes, modes.output_modes, modes.local_modes)
}
