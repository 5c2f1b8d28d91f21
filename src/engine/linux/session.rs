//! One run of a box's command, from agbox's side: a loop over the init's reports and the signals.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use tokio::sync::mpsc;

use super::Enclosure;
use super::console::{Console, UserTerminal};
use super::control::{Channel, FromInit, Inbox, Setting, ToInit};
use super::gateway::{Gateway, SocketRequest};
use super::streams::Streams;
use crate::engine::signals::{Event, Events};
use crate::engine::{BoxSpec, EngineLost, Finished, Root, Signals};
use crate::error::refusal;
use crate::ui::Ui;

const KILLED: u8 = 128 + Signal::SIGKILL as u8;

/// A box whose init is waiting for its command.
pub struct Session {
    /// First, so that dropping a session lets the init end before its enclosure is removed.
    pub(super) channel: Channel,
    pub(super) enclosure: Enclosure,
    pub(super) lock: File,
    pub(super) gateway: Gateway,
    pub(super) spec: BoxSpec,
    pub(super) ui: Ui,
    pub(super) tried_directly: std::cell::Cell<bool>,
}

enum Ending {
    /// The init vouches that the box is empty.
    Exited(u8),
    /// The init died or fell silent.
    Unreported,
}

impl Session {
    pub fn run(mut self, signals: &Signals) -> Result<Finished> {
        let runtime = crate::engine::runtime()?;
        let ending = runtime.block_on(self.attend(signals));
        // Closes the box's connections, without waiting for a name that is being resolved.
        runtime.shutdown_background();
        let tried_directly =
            self.tried_directly.get() && self.spec.network.mode == crate::engine::NetworkMode::Open;
        let Self { channel, mut enclosure, gateway, .. } = self;
        let status = match ending.inspect_err(|_| channel.close())? {
            Ending::Exited(status) => status,
            Ending::Unreported => {
                channel.close();
                let emptied = match &mut enclosure {
                    Enclosure::Container(container) => container.remove(),
                    Enclosure::Native(native) => native.wait(),
                };
                emptied.map(|()| KILLED).or_else(EngineLost::error)?
            }
        };
        // An engine takes long to remove a box, so it starts now. A native box, which is empty, goes
        // when agbox's exit closes the channel: any sooner, and taking it apart delays that exit.
        let finished = match enclosure {
            Enclosure::Container(container) => Finished::new(status, container),
            Enclosure::Native(_) => Finished::new(status, ManuallyDrop::new(channel)),
        };
        Ok(Finished { refused_hosts: gateway.refused_hosts(), tried_directly, ..finished })
    }

    /// An error means that the command did not start.
    async fn attend(&mut self, signals: &Signals) -> Result<Ending> {
        let terminal = UserTerminal::find()?;
        let job_control = [Signal::SIGWINCH, Signal::SIGTSTP, Signal::SIGCONT];
        let others = if terminal.is_some() { &job_control[..] } else { &[] };
        let mut events = signals.events(self.spec.grace, others)?;
        if let Some(status) = signals.status() {
            return Ok(Ending::Exited(status));
        }

        let mut streams = Streams::open(terminal.as_ref()).context("cannot pass on the streams")?;
        let mut descriptors = self.set_up(&mut streams)?.into_iter();
        let console =
            terminal.and_then(|terminal| Some(Console::open(terminal, descriptors.next()?)));
        let mut console = console.transpose().context("cannot set up the terminal")?;
        let socket_requests = self.gateway.serve(descriptors)?;
        let reports = self.channel.inbox()?;
        self.channel.send(&ToInit::Start, &[])?;

        let ending = self.follow(reports, socket_requests, &mut events, console.as_ref()).await?;
        let Ending::Exited(status) = ending else { return Ok(ending) };
        let flushed = async {
            if let Some(console) = &mut console {
                console.flushed().await;
            }
            streams.flushed().await
        };
        // A reader that has stalled is waited for, but not past the user's patience.
        let impatient =
            async { while !matches!(events.next().await, Event::Kill | Event::GiveUp) {} };
        let flushed = tokio::select! {
            flushed = flushed => flushed,
            () = impatient => Err(std::io::ErrorKind::Interrupted.into()),
        };
        drop(console);
        Ok(Ending::Exited(flushed.map_or_else(
            |error| {
                self.ui.warn(format!("some of the command's output was not written: {error}"));
                status.max(1)
            },
            |()| status,
        )))
    }

    /// Tells the init what to run, and returns the descriptors that it opened for agbox.
    fn set_up(&self, streams: &mut Streams) -> Result<Vec<OwnedFd>> {
        let setting = Setting {
            command: self.spec.command.clone(),
            variables: self.spec.env.clone(),
            inherits_variables: self.spec.root != Root::HostSystem,
            workdir: self.spec.workdir.clone(),
            umask: umask().context("cannot read the umask")?,
            streams: streams.kinds,
            ports: self.gateway.box_ports(),
            grace: self.spec.grace,
        };
        let passed = std::mem::take(&mut streams.passed);
        let descriptors: Vec<_> =
            std::iter::once(self.lock.as_fd()).chain(passed.iter().map(AsFd::as_fd)).collect();
        let reply = self.channel.send(&ToInit::Set(setting), &descriptors);
        match reply
            .and_then(|()| self.channel.receive())
            .context("the box ended before its command started")?
        {
            (FromInit::Ready, descriptors) => Ok(descriptors),
            (FromInit::Failed(reason), _) => bail!(reason),
            (other, _) => bail!("the box's init answered {other:?}"),
        }
    }

    async fn follow(
        &self,
        reports: Inbox<'_>,
        mut socket_requests: mpsc::Receiver<SocketRequest>,
        events: &mut Events,
        console: Option<&Console>,
    ) -> Result<Ending> {
        // If the init has gone, the end of its reports says so.
        let tell = |message| drop(self.channel.send(&message, &[]));
        let mut awaiting_sockets = None::<SocketRequest>;
        loop {
            tokio::select! {
                report = reports.next() => match report.ok() {
                    Some((FromInit::Exited(status), _)) => return Ok(Ending::Exited(status)),
                    Some((FromInit::Failed(reason), _)) => return Err(refusal(
                        reason,
                        "check that it, and any interpreter that it names, is in the image or a --mount",
                    )),
                    Some((FromInit::Stopped, _)) => {
                        if let Some(console) = console.filter(|_| !events.is_stopping()) {
                            console.suspend();
                        }
                        tell(ToInit::Signal(Signal::SIGCONT as i32));
                    }
                    Some((FromInit::TriedDirectly, _)) => self.tried_directly.set(true),
                    Some((FromInit::Sockets, sockets)) => {
                        awaiting_sockets.take().map(|request| request.send(sockets));
                    }
                    Some((FromInit::Ready, _)) | None => return Ok(Ending::Unreported),
                },
                event = events.next() => match event {
                    Event::Forward(signal) | Event::Other(signal @ Signal::SIGTSTP) => {
                        tell(ToInit::Signal(signal as i32));
                    }
                    Event::Other(Signal::SIGCONT) => console.into_iter().for_each(Console::resume),
                    Event::Other(_) => console.into_iter().for_each(Console::resize),
                    Event::Kill => tell(ToInit::KillAll),
                    Event::GiveUp => return Ok(Ending::Unreported),
                },
                // One at a time, so that neither side can fill the channel while the other writes.
                Some(request) = socket_requests.recv(), if awaiting_sockets.is_none() => {
                    awaiting_sockets = Some(request);
                    tell(ToInit::OpenSockets);
                }
            }
        }
    }
}

/// The system call can read the mask only by changing it, under the feet of other threads.
fn umask() -> Result<u32> {
    let status = std::fs::read("/proc/self/status")?;
    let status = String::from_utf8_lossy(&status);
    let mask =
        status.lines().find_map(|line| line.strip_prefix("Umask:")).context("no such field")?;
    Ok(u32::from_str_radix(mask.trim(), 8)?)
}
