//! A box in an engine's virtual machine, as on macOS. agbox cannot be its init, so streams,
//! signals and the window size all go through the engine's API.

use std::io::{stderr, stdin, stdout};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::errors::Error as ApiError;
use bollard::query_parameters::{
    AttachContainerOptions, KillContainerOptions, ResizeContainerTTYOptions,
};
use futures_util::{Stream, StreamExt};
use nix::sys::signal::Signal;
use rustix::termios::{Termios, tcgetwinsize};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use super::{Client, Container, Flavor, Plan, Process, plain};
use crate::engine::etc::Etc;
use crate::engine::layout::Layout;
use crate::engine::signals::{Event, Events};
use crate::engine::terminal::{self, SavedModes};
use crate::engine::{BoxSpec, EngineLost, Finished, Root, Signals, network};
use crate::environment::Environment;
use crate::error::refusal;
use crate::ui::Ui;

/// Docker cannot switch detaching off, and holds back a key that might begin the sequence. No
/// keyboard sends the byte that begins this one by accident.
const DOCKER_DETACH_KEYS: &str = "ctrl-^,ctrl-],ctrl-^,ctrl-_,ctrl-\\,ctrl-^,ctrl-],ctrl-_";
/// Ctrl-Z, plain and in the two extended keyboard protocols.
const SUSPEND_KEYS: [&[u8]; 3] = [b"\x1a", b"\x1b[122;5u", b"\x1b[27;5;122~"];
/// How long a harness gets to stop itself after Ctrl-Z, before it is continued.
const SUSPEND_DELAY: Duration = Duration::from_millis(500);

pub struct AttachedBox {
    container: Container,
    has_terminal: bool,
    grace: Duration,
}

impl AttachedBox {
    pub fn prepare(client: &Client, spec: &BoxSpec, env: &Environment, ui: Ui) -> Result<Self> {
        let place = format!("{} runs in a virtual machine", client.facts.flavor);
        if spec.root == Root::HostSystem {
            return Err(refusal(
                format!("{place}, where this machine's programs cannot run"),
                "make an image with `agbox build`, or name one with --image",
            ));
        }
        if !spec.network.allow.is_empty() {
            return Err(refusal(
                format!("{place}, where agbox cannot enforce --allow"),
                "drop --allow, or use --network none",
            ));
        }
        let mut layout = Layout::default();
        let accounts = Etc::accounts(&spec.user, client.facts.ids(&spec.user), "/bin/sh");
        accounts.mount_each(&spec.scratch, &mut layout)?;
        layout.add_spec(spec)?;

        let has_terminal = env.terminals.stdin && env.terminals.stdout;
        let terminal = has_terminal.then(|| window_size().map(usize::from));
        let mut variables = network::variables(spec, env, None);
        // Makes Docker's init signal the whole job, as a terminal does.
        variables.insert("TINI_KILL_PROCESS_GROUP".to_owned(), "1".to_owned());
        let process = Process::Command { variables, terminal };
        let plan = Plan { facts: client.facts, spec, layout: &layout, process, groups: Vec::new() };
        Ok(Self { container: client.create(&plan, ui)?, has_terminal, grace: spec.grace })
    }

    pub fn run(self, signals: &Signals) -> Result<Finished> {
        let status = self.container.client.runtime.block_on(async {
            let events = signals.events(self.grace, &[Signal::SIGWINCH])?;
            if let Some(status) = signals.status() {
                return Ok(status);
            }
            let saved = self.has_terminal.then(|| SavedModes::save(stdin().as_fd())).transpose()?;
            saved.iter().try_for_each(|saved| saved.apply(Termios::make_raw))?;
            let streams = self.start().await.map_err(plain).context("cannot start the box")?;
            self.supervise(streams, events).await.or_else(EngineLost::error)
        })?;
        Ok(Finished::new(status, self.container))
    }

    async fn start(&self) -> Result<AttachContainerResults> {
        let Container { client, name, .. } = &self.container;
        let is_docker = client.facts.flavor == Flavor::Docker;
        let options = AttachContainerOptions {
            detach_keys: Some(if is_docker { DOCKER_DETACH_KEYS } else { "" }.to_owned()),
            logs: false,
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
        };
        let streams = client.api.attach_container(name, Some(options)).await?;
        // Podman takes a size before the start; a Docker too old for `ConsoleSize` only after it.
        self.resize().await;
        client.api.start_container(name, None).await?;
        self.resize().await;
        Ok(streams)
    }

    async fn supervise(&self, streams: AttachContainerResults, mut events: Events) -> Result<u8> {
        let Container { client, name, .. } = &self.container;
        let input = async {
            self.relay_input(streams.input).await;
            std::future::pending().await
        };
        // The end of output is not the end of the container, nor the other way round.
        let ended = async {
            let (_, status) =
                tokio::join!(self.relay_output(streams.output), client.wait(name, "not-running"));
            Ok(status?)
        };
        let obey = async {
            loop {
                match events.next().await {
                    Event::Forward(signal) => self.signal(signal).await,
                    Event::Kill => self.signal(Signal::SIGKILL).await,
                    Event::Other(_) => self.resize().await,
                    Event::GiveUp => {
                        return client.remove(name).await.map(|()| 128 + Signal::SIGKILL as u8);
                    }
                }
            }
        };
        tokio::select! {
            status = ended => status,
            status = obey => status,
            never = input => never,
        }
    }

    async fn relay_input(&self, mut input: Pin<Box<dyn AsyncWrite + Send>>) {
        let (sender, mut chunks) = mpsc::channel(2);
        // A read of stdin cannot be cancelled, so it gets a thread that no one waits for.
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = terminal::read(stdin(), &mut buffer)
                && sender.blocking_send(buffer[..length].to_vec()).is_ok()
            {}
        });
        while let Some(chunk) = chunks.recv().await
            && input.write_all(&chunk).await.is_ok()
        {
            // No shell in the box could resume a harness that stops itself.
            if self.has_terminal && SUSPEND_KEYS.contains(&chunk.as_slice()) {
                tokio::time::sleep(SUSPEND_DELAY).await;
                self.signal(Signal::SIGCONT).await;
            }
        }
        // On a terminal, Docker would take this for the end of output too.
        if !self.has_terminal {
            let _ = input.shutdown().await;
        }
    }

    async fn relay_output(
        &self,
        mut output: impl Stream<Item = Result<LogOutput, ApiError>> + Unpin,
    ) {
        let mut told = false;
        while let Some(Ok(chunk)) = output.next().await {
            // A reader that has stalled must not keep signals from being handled.
            let write = tokio::task::spawn_blocking(move || match chunk {
                LogOutput::StdErr { message } => terminal::write_all(stderr(), &message),
                chunk => terminal::write_all(stdout(), chunk.as_ref()),
            });
            if !matches!(write.await, Ok(Ok(()))) && !std::mem::replace(&mut told, true) {
                self.signal(if self.has_terminal { Signal::SIGHUP } else { Signal::SIGPIPE }).await;
            }
        }
    }

    /// By name, because the box's numbers are Linux's. A box that has just ended refuses, harmlessly.
    async fn signal(&self, signal: Signal) {
        let Container { client, name, .. } = &self.container;
        let options = KillContainerOptions { signal: signal.as_str().to_owned() };
        let _ = client.api.kill_container(name, Some(options)).await;
    }

    async fn resize(&self) {
        if self.has_terminal {
            let Container { client, name, .. } = &self.container;
            let [h, w] = window_size().map(i32::from);
            let _ = client.api.resize_container_tty(name, ResizeContainerTTYOptions { h, w }).await;
        }
    }
}

fn window_size() -> [u16; 2] {
    tcgetwinsize(stdout()).map_or([24, 80], |size| [size.ws_row, size.ws_col])
}
