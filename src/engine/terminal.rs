//! Changing the modes of the user's terminal so that they always come back, and writing to streams
//! that another program may have left non-blocking.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

/// A terminal's modes as they were found; dropping this puts them back.
pub(super) struct SavedModes {
    terminal: OwnedFd,
    found: Termios,
}

impl SavedModes {
    pub fn save(terminal: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self { found: tcgetattr(terminal)?, terminal: terminal.try_clone_to_owned()? })
    }

    /// Sets the modes that were found, with `change` made to them.
    pub fn apply(&self, change: impl FnOnce(&mut Termios)) -> io::Result<()> {
        let mut modes = self.found.clone();
        change(&mut modes);
        // With SIGTTOU blocked, losing the foreground cannot stop agbox halfway through a teardown.
        let mask = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let result = tcsetattr(&self.terminal, OptionalActions::Now, &modes);
        mask.thread_set_mask()?;
        Ok(result?)
    }
}

impl Drop for SavedModes {
    fn drop(&mut self) {
        let _ = self.apply(|_| ());
    }
}

pub(super) fn write_all(stream: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = when_ready(&stream, PollFlags::OUT, || rustix::io::write(&stream, bytes))?;
        bytes = &bytes[written..];
    }
    Ok(())
}

pub(super) fn read(stream: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    when_ready(&stream, PollFlags::IN, || rustix::io::read(&stream, &mut *buffer))
}

fn when_ready(
    stream: &impl AsFd,
    readiness: PollFlags,
    mut attempt: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    let mut hung_up = false;
    loop {
        match attempt() {
            Err(Errno::INTR) => {}
            // A terminal whose other side has gone says "try again" for ever.
            Err(Errno::AGAIN) if hung_up => return Err(io::ErrorKind::BrokenPipe.into()),
            Err(Errno::AGAIN) => {
                let mut watched = [PollFd::new(stream, readiness)];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
                hung_up = watched[0].revents().contains(PollFlags::HUP);
            }
            result => return Ok(result?),
        }
    }
}
