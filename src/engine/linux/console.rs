//! Joins the user's terminal to the box's own.
//!
//! When stdin and stdout are both the terminal, agbox has it to itself: it goes raw, and the box's
//! terminal does the editing, echo and signals. Otherwise another program of the pipeline, such as a
//! pager, may be using it. Then the user's terminal keeps doing that work, and its modes change only
//! while the command has changed those of the box's.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios,
};
use tokio::sync::oneshot;

use super::streams::{STANDARD, same_file};
use crate::engine::signals::with_disposition;
use crate::engine::terminal::{self, SavedModes};

/// Nothing announces a change of modes or of the foreground job, so they are checked this often.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const BUFFER_BYTES: usize = 1 << 14;
/// More reads than a terminal's buffers can fill; a background writer must not hold up Ctrl-Z.
const MAX_DRAINING_READS: usize = 64;

pub struct UserTerminal {
    /// Which of the standard streams are this terminal.
    pub streams: [bool; 3],
    keyboard: BorrowedFd<'static>,
    screen: BorrowedFd<'static>,
}

impl UserTerminal {
    pub fn find() -> io::Result<Option<Self>> {
        let mut candidates = [1, 2, 0].map(|number| STANDARD[number]).into_iter();
        let Some(screen) = candidates.find(|stream| termios::isatty(stream)) else {
            return Ok(None);
        };
        let identity = rustix::fs::fstat(screen)?;
        // `/dev/tty` is a different file from the terminal that it stands for.
        let session = termios::tcgetsid(screen).ok();
        let streams = STANDARD.map(|stream| {
            rustix::fs::fstat(stream).is_ok_and(|stat| same_file(&stat, &identity))
                || (session.is_some() && termios::tcgetsid(stream).ok() == session)
        });
        Ok(Some(Self { streams, screen, keyboard: if streams[0] { STANDARD[0] } else { screen } }))
    }

    fn is_exclusive(&self) -> bool {
        self.streams[0] && self.streams[1]
    }

    /// `None` if this is not agbox's controlling terminal, so that job control does not apply.
    fn in_foreground(&self) -> Option<bool> {
        termios::tcgetpgrp(self.keyboard).ok().map(|group| group == rustix::process::getpgrp())
    }

    fn edits_lines(&self) -> bool {
        termios::tcgetattr(self.keyboard)
            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
    }
}

/// The modes that decide what typing does.
#[derive(Clone, Copy, PartialEq)]
struct Typing(LocalModes, InputModes);

impl Typing {
    fn of(modes: &Termios) -> Self {
        Self(modes.local_modes - LocalModes::EXTPROC, modes.input_modes)
    }
}

#[derive(Default)]
struct State {
    /// Present while agbox has changed the user's terminal.
    saved: Option<SavedModes>,
    applied: Option<Typing>,
    closed: bool,
}

struct Link {
    user: UserTerminal,
    master: OwnedFd,
    at_start: Typing,
    state: Mutex<State>,
    /// Held from reading output until it is written, to keep it in order.
    output: Mutex<Vec<u8>>,
}

/// Dropping this restores the user's terminal.
pub struct Console {
    link: Arc<Link>,
    output_ended: oneshot::Receiver<()>,
}

impl Console {
    pub fn open(user: UserTerminal, master: OwnedFd) -> io::Result<Self> {
        // Modes that another job has set are not the user's own, so the box starts without them.
        let are_own =
            user.in_foreground() != Some(false) && (user.is_exclusive() || user.edits_lines());
        let mut modes =
            if are_own { termios::tcgetattr(user.keyboard) } else { termios::tcgetattr(&master) }?;
        if !user.is_exclusive() {
            modes.local_modes |= LocalModes::EXTPROC;
            modes.output_modes -= OutputModes::OPOST;
        }
        termios::tcsetattr(&master, OptionalActions::Now, &modes)?;
        rustix::io::ioctl_fionbio(&master, true)?;

        let (at_start, output) = (Typing::of(&modes), Mutex::new(vec![0; BUFFER_BYTES]));
        let link = Arc::new(Link { user, master, at_start, state: Mutex::default(), output });
        let (ended, output_ended) = oneshot::channel();
        let console = Self { link: link.clone(), output_ended };
        console.resume();
        let for_input = link.clone();
        std::thread::Builder::new().spawn(move || for_input.relay_input())?;
        std::thread::Builder::new().spawn(move || {
            link.relay_output();
            ended.send(())
        })?;
        Ok(console)
    }

    /// The kernel tells the box's foreground job if the size has changed.
    pub fn resize(&self) {
        let size = termios::tcgetwinsize(self.link.user.screen);
        let _ = size.and_then(|size| termios::tcsetwinsize(&self.link.master, size));
    }

    /// Takes the terminal again; a shell sets its own modes while a job is stopped.
    pub fn resume(&self) {
        lock(&self.link.state).applied = None;
        self.link.match_modes();
        self.resize();
    }

    /// Stops agbox as the command has stopped, and returns on `fg`. Returns at once where no shell
    /// could continue it: the kernel does not stop such a job.
    pub fn suspend(&self) {
        let Some(in_foreground) = self.link.user.in_foreground() else { return };
        (0..MAX_DRAINING_READS).take_while(|_| self.link.show_output() == Ok(true)).for_each(drop);
        let mut state = lock(&self.link.state);
        state.saved = None;
        if in_foreground {
            // The shell waits for the whole job, which can include a script that started agbox.
            let _ = with_disposition(Signal::SIGTSTP, SigHandler::SigIgn, || {
                let _ = nix::sys::signal::killpg(nix::unistd::getpgrp(), Signal::SIGTSTP);
            });
        }
        let _ = with_disposition(Signal::SIGTSTP, SigHandler::SigDfl, || {
            let _ = nix::sys::signal::raise(Signal::SIGTSTP);
        });
        drop(state);
        self.resume();
    }

    /// Waits until everything that the box wrote is on the screen.
    pub async fn flushed(&mut self) {
        let _ = (&mut self.output_ended).await;
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        *lock(&self.link.state) = State { closed: true, ..State::default() };
    }
}

impl Link {
    /// Gives the user's terminal the modes that the box needs now. Says whether keys are the box's.
    fn match_modes(&self) -> bool {
        let mut state = lock(&self.state);
        if state.closed || self.user.in_foreground() == Some(false) {
            return false;
        }
        if self.user.is_exclusive() {
            self.apply(&mut state, self.at_start, Termios::make_raw);
            return true;
        }
        let Ok(mut in_box) = termios::tcgetattr(&self.master) else { return false };
        if !in_box.local_modes.contains(LocalModes::EXTPROC) {
            in_box.local_modes |= LocalModes::EXTPROC;
            let _ = termios::tcsetattr(&self.master, OptionalActions::Now, &in_box);
        }
        let wanted = Typing::of(&in_box);
        if wanted == self.at_start {
            *state = State::default();
            return self.user.streams[0] && self.user.edits_lines();
        }
        self.apply(&mut state, wanted, |modes| {
            Typing(modes.local_modes, modes.input_modes) = wanted;
            modes.special_codes[SpecialCodeIndex::VMIN] = 1;
            modes.special_codes[SpecialCodeIndex::VTIME] = 0;
        });
        true
    }

    fn apply(&self, state: &mut State, typing: Typing, change: impl FnOnce(&mut Termios)) {
        if state.applied.replace(typing) != Some(typing) {
            state.saved = state.saved.take().or_else(|| SavedModes::save(self.user.keyboard).ok());
            let _ = state.saved.as_ref().map(|saved| saved.apply(change));
        }
    }

    fn relay_input(&self) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while !lock(&self.state).closed {
            let mut keyboard = [PollFd::new(&self.user.keyboard, PollFlags::IN)];
            let listening = usize::from(self.match_modes());
            let typed = rustix::event::poll(&mut keyboard[..listening], Some(&TICK)) == Ok(1);
            if !typed || !self.match_modes() {
                continue;
            }
            if keyboard[0].revents().contains(PollFlags::HUP) {
                // Only a controlling terminal sends this by itself.
                if self.user.is_exclusive() {
                    nix::sys::signal::kill(nix::unistd::getpid(), Signal::SIGHUP)?;
                }
                break;
            }
            match rustix::io::read(self.user.keyboard, &mut buffer[..]) {
                Ok(0) => self.send_end_of_file()?,
                Ok(length) => terminal::write_all(&self.master, &buffer[..length])?,
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(Errno::IO) => std::thread::sleep(Duration::from_millis(10)),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// A terminal that does no editing takes this key for an end only when nothing else is waiting.
    fn send_end_of_file(&self) -> io::Result<()> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let has_unread_input = || -> io::Result<bool> {
            let in_box = rustix::pty::ioctl_tiocgptpeer(&self.master, flags)?;
            let mut watched = [PollFd::new(&in_box, PollFlags::IN)];
            Ok(rustix::event::poll(&mut watched, Some(&Timespec::default())) != Ok(0))
        };
        while self.match_modes() && has_unread_input()? {
            std::thread::sleep(Duration::from_millis(20));
        }
        let key = termios::tcgetattr(&self.master)?.special_codes[SpecialCodeIndex::VEOF];
        terminal::write_all(&self.master, &[key])
    }

    /// Ends when nothing in the box has the terminal open.
    fn relay_output(&self) {
        while let Ok(shown) = self.show_output() {
            if !shown {
                let _ = rustix::event::poll(&mut [PollFd::new(&self.master, PollFlags::IN)], None);
            }
        }
    }

    /// Shows one piece of output, and says whether there was any.
    fn show_output(&self) -> Result<bool, Errno> {
        let mut buffer = lock(&self.output);
        let length = match rustix::io::read(&self.master, &mut buffer[..]) {
            Ok(0) => return Err(Errno::IO),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            read => read?,
        };
        if !self.user.is_exclusive() {
            // A prompt must not appear before the modes that go with it.
            self.match_modes();
        }
        // With the screen gone the output is dropped, so that the command can go on to save its work.
        let _ = terminal::write_all(self.user.screen, &buffer[..length]);
        Ok(true)
    }
}

/// The terminal has to be restored after a panic too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
