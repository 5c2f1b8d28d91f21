//! The private conversation between agbox and a box's init: JSON messages that carry descriptors.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

use crate::engine::network::MAX_PORTS;

const SOCKET_NAME: &str = "control.sock";
/// Well above the kernel's limit for a command line and its variables.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// Two listeners for each port, and a few besides.
const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(2 * MAX_PORTS + 8));
const INIT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub enum ToInit {
    /// Carries the run's lock, then one descriptor for each [`Stream::Passed`].
    Set(Setting),
    Start,
    /// For the command's process group.
    Signal(i32),
    KillAll,
    /// Asks for [`FromInit::Sockets`].
    OpenSockets,
}

#[derive(Serialize, Deserialize)]
pub struct Setting {
    pub command: Vec<String>,
    pub variables: BTreeMap<String, String>,
    /// Whether the command also gets the init's own variables, which are the image's.
    pub inherits_variables: bool,
    pub workdir: Utf8PathBuf,
    pub umask: u32,
    pub streams: [Stream; 3],
    /// Ports to listen on, on the box's loopback.
    pub ports: Vec<u16>,
    pub grace: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Terminal,
    Null,
    Passed,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromInit {
    /// Carries the terminal's master side if a stream needs one, then the listeners.
    Ready,
    /// The command did not start.
    Failed(String),
    /// The command stopped, as on Ctrl-Z.
    Stopped,
    /// Carries unconnected TCP sockets of the box's network: IPv4, then IPv6 if it has that.
    Sockets,
    /// Before [`Self::Exited`]: something in the box tried to get out without the proxy.
    TriedDirectly,
    /// The command ended with this status, and nothing else in the box is left.
    Exited(u8),
}

pub struct Channel(UnixStream);

impl Channel {
    /// The init's end, in a container.
    pub fn connect() -> io::Result<Self> {
        UnixStream::connect(format!("{}/{SOCKET_NAME}", super::OWN_DIR)).map(Self)
    }

    /// agbox's end, and the stdin for an init that agbox starts itself.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        UnixStream::pair().map(|(own, other)| (Self(own), other.into()))
    }

    /// The init's end of a [`Self::pair`].
    pub fn on_stdin() -> io::Result<Self> {
        let mut stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        stream.write_all(&[0]).map(|()| Self(stream))
    }

    /// Waits until the other end of a [`Self::pair`] has reached the init, or is closed.
    pub fn await_init(&self) -> io::Result<()> {
        self.0.set_read_timeout(Some(INIT_PATIENCE))?;
        (&self.0).read_exact(&mut [0])?;
        self.0.set_read_timeout(None)
    }

    /// Lets the init end.
    pub fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    /// Needs a runtime.
    pub fn inbox(&self) -> io::Result<Inbox<'_>> {
        // tokio takes only a socket that does not block, but it just reports when this one is readable.
        self.0.set_nonblocking(true)?;
        let readiness = tokio::net::UnixStream::from_std(self.0.try_clone()?)?;
        self.0.set_nonblocking(false).map(|()| Inbox { channel: self, readiness })
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let body = serde_json::to_vec(message)?;
        let length = u32::try_from(body.len())?.to_ne_bytes();
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ensure!(
            ancillary.push(SendAncillaryMessage::ScmRights(descriptors)),
            "too many descriptors"
        );
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(
                &self.0,
                &[IoSlice::new(&length)],
                &mut ancillary,
                SendFlags::NOSIGNAL,
            )
        })?;
        Ok((&self.0).write_all(&[&length[sent..], &body].concat())?)
    }

    /// Fails when the other side has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; 4];
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(&mut length)];
            rustix::net::recvmsg(&self.0, buffers, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut descriptors = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        (&self.0).read_exact(&mut length[received.bytes..])?;
        let length = u32::from_ne_bytes(length) as usize;
        ensure!(length <= MAX_MESSAGE_BYTES, "a message of {length} bytes is too long");
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        Ok((serde_json::from_slice(&body)?, descriptors))
    }
}

/// A channel's messages as events.
pub struct Inbox<'a> {
    channel: &'a Channel,
    readiness: tokio::net::UnixStream,
}

impl Inbox<'_> {
    /// Safe to cancel. The init writes a message in one go, so only its start is waited for.
    pub async fn next(&self) -> Result<(FromInit, Vec<OwnedFd>)> {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let peek = || Ok(rustix::net::recv(self.channel, &mut [0], flags)?.0);
        self.readiness.async_io(Interest::READABLE, peek).await?;
        self.channel.receive()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Channel {
    /// A fork of agbox may have the descriptor too.
    fn drop(&mut self) {
        self.close();
    }
}

/// The socket that a container's init connects to. It admits one caller, before any command runs, and is gone.
pub struct Doorway {
    listener: UnixListener,
    path: Utf8PathBuf,
}

impl Doorway {
    pub fn open(dir: &Utf8Path) -> Result<Self> {
        let path = dir.join(SOCKET_NAME);
        // A socket's path is limited to 108 bytes and `dir` is not, so go through a descriptor.
        let listener = File::open(dir).and_then(|dir| {
            UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET_NAME}", dir.as_raw_fd()))
        });
        Ok(Self { listener: listener.with_context(|| format!("cannot listen at {path}"))?, path })
    }

    pub async fn admit(self) -> Result<Channel> {
        self.listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(self.listener)?;
        let accepted = tokio::time::timeout(INIT_PATIENCE, listener.accept()).await;
        let stream = accepted.context("the box's init did not report")??.0.into_std()?;
        stream.set_nonblocking(false)?;
        std::fs::remove_file(&self.path)?;
        Ok(Channel(stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_messages_keep_their_own_descriptors() {
        let (near, far) = UnixStream::pair().unwrap();
        let (near, far) = (Channel(near), Channel(far));
        let long = "x".repeat(1 << 20);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                near.send(&long, &[]).unwrap();
                near.send(&"short", &[near.as_fd(), near.as_fd()]).unwrap();
            });
            for (text, count) in [(long.as_str(), 0), ("short", 2)] {
                let (received, descriptors) = far.receive::<String>().unwrap();
                assert_eq!((received.as_str(), descriptors.len()), (text, count));
            }
        });
        drop(near);
        assert!(far.receive::<String>().is_err());
    }

    #[test]
    fn a_doorway_opens_in_a_directory_too_deep_for_a_socket_path() {
        let dir = tempfile::tempdir().unwrap();
        let deep = Utf8Path::from_path(dir.path()).unwrap().join("d".repeat(200));
        std::fs::create_dir(&deep).unwrap();
        let doorway = Doorway::open(&deep).unwrap();
        assert!(doorway.path.exists());
    }
}
