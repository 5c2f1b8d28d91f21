//! How each of agbox's standard streams reaches the command.
//!
//! A pipe is handed over as it is, so the command sees just what it would outside a box. A file or a
//! socket is relayed through a pipe instead: its descriptor would let the box reopen the host's file
//! for writing, or use the host's network.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{FileType, Stat};
use tokio::sync::oneshot;

use super::console::UserTerminal;
use super::control::Stream;
use crate::engine::terminal;

pub const STANDARD: [BorrowedFd<'static>; 3] =
    [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];

pub struct Streams {
    pub kinds: [Stream; 3],
    /// The command's end of each [`Stream::Passed`], in order.
    pub passed: Vec<OwnedFd>,
    relays: Vec<oneshot::Receiver<io::Result<()>>>,
}

impl Streams {
    pub fn open(terminal: Option<&UserTerminal>) -> io::Result<Self> {
        let mut streams =
            Self { kinds: [Stream::Passed; 3], passed: Vec::new(), relays: Vec::new() };
        for (number, stream) in STANDARD.into_iter().enumerate() {
            let stat = rustix::fs::fstat(stream)?;
            if terminal.is_some_and(|terminal| terminal.streams[number]) {
                streams.kinds[number] = Stream::Terminal;
            } else if is_null(&stat) {
                streams.kinds[number] = Stream::Null;
            } else {
                let end = streams.end_for_command(number, &stat)?;
                streams.passed.push(end);
            }
        }
        Ok(streams)
    }

    fn end_for_command(&mut self, number: usize, stat: &Stat) -> io::Result<OwnedFd> {
        let stream = STANDARD[number];
        if FileType::from_raw_mode(stat.st_mode) == FileType::Fifo {
            return stream.try_clone_to_owned();
        }
        // After `>file 2>&1`, one pipe keeps the two in order.
        if number == 2
            && same_file(stat, &rustix::fs::fstat(STANDARD[1])?)
            && let Some(stdout) = self.passed.last()
        {
            return stdout.try_clone();
        }
        let (reader, writer) = io::pipe()?;
        if number == 0 {
            std::thread::Builder::new().spawn(move || copy(stream, writer))?;
            return Ok(reader.into());
        }
        let (done, relay) = oneshot::channel();
        std::thread::Builder::new().spawn(move || done.send(copy(reader, stream)))?;
        self.relays.push(relay);
        Ok(writer.into())
    }

    /// Waits until all output is written. A reader that left early is no failure.
    pub async fn flushed(&mut self) -> io::Result<()> {
        let left = [io::ErrorKind::BrokenPipe, io::ErrorKind::ConnectionReset];
        let mut result = Ok(());
        for relay in &mut self.relays {
            match relay.await {
                Ok(Err(error)) if !left.contains(&error.kind()) => result = Err(error),
                _ => {}
            }
        }
        result
    }
}

pub fn same_file(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

fn is_null(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
        && stat.st_rdev == rustix::fs::makedev(1, 3)
}

pub fn copy(from: impl std::os::fd::AsFd, to: impl std::os::fd::AsFd) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match terminal::read(&from, &mut buffer)? {
            0 => return Ok(()),
            length => terminal::write_all(&to, &buffer[..length])?,
        }
    }
}
