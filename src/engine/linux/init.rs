//! Process 1 of a box. It starts the command, passes signals on, reaps, and leaves nothing running:
//! neither when the command ends nor when agbox dies.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{DumpableBehavior, WaitOptions, WaitStatus};
use rustix::pty::OpenptFlags;

use super::control::{Channel, FromInit, Setting, Stream, ToInit};

/// With no agbox to watch it, a command gets no longer than this to save its work.
const LONGEST_ORPHAN_GRACE: Duration = Duration::from_secs(2);
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn main(open_channel: fn() -> std::io::Result<Channel>) -> Result<()> {
    // It ends by killing every process that it can see.
    ensure!(std::process::id() == 1, "only a box runs agbox as its init");
    // The command has the same uid, and must not reach this process's descriptors or memory.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let watched =
        [Signal::SIGCHLD, Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
    let watched = SigSet::from_iter(watched);
    (watched | Signal::SIGTTOU).thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;

    let channel = open_channel().context("cannot reach agbox")?;
    let Ok((ToInit::Set(setting), descriptors)) = channel.receive() else { return Ok(()) };
    // From here the end of the channel tells of agbox's death, and the box ends in good order.
    rustix::process::set_parent_process_death_signal(None)?;
    let mut descriptors = descriptors.into_iter();
    let lock = descriptors.next();
    let report = match start(&channel, &setting, descriptors) {
        Ok((command, _terminal)) => {
            let status = supervise(&channel, &signals, command, setting.grace);
            kill_all();
            while rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok()
            {
            }
            if !setting.ports.is_empty()
                && std::fs::read_to_string("/proc/net/snmp")
                    .is_ok_and(|counters| shows_dead_ends(&counters))
            {
                channel.send(&FromInit::TriedDirectly, &[])?;
            }
            FromInit::Exited(status?)
        }
        Err(error) => FromInit::Failed(crate::error::one_line(&error)),
    };
    drop(lock);
    channel.send(&report, &[])?;
    // Taking the namespaces apart is work that nobody waits for, so it comes last and at leisure.
    let _ = rustix::process::nice(19);
    while channel.receive::<ToInit>().is_ok() {}
    Ok(())
}

/// Whether the kernel counted a connection with no route, or a look-up that no resolver answered.
/// Each protocol has a line of names and then a line of values.
fn shows_dead_ends(counters: &str) -> bool {
    let rows: Vec<_> = counters.lines().map(str::split_whitespace).collect();
    let mut counters = rows.chunks_exact(2).flat_map(|pair| pair[0].clone().zip(pair[1].clone()));
    counters.any(|(name, value)| matches!(name, "OutNoRoutes" | "NoPorts") && value != "0")
}

/// Returns the command's pid, and its terminal, which stays open so that agbox sees no early end.
fn start(
    channel: &Channel,
    setting: &Setting,
    mut passed: impl Iterator<Item = OwnedFd>,
) -> Result<(Pid, Option<OwnedFd>)> {
    // Most engines have done this already, and then it fails.
    let _ = rustix::process::setsid();
    let pty = setting.streams.contains(&Stream::Terminal).then(open_terminal).transpose();
    let (master, terminal) = pty.context("cannot open a terminal in the box")?.unzip();
    let mut for_agbox = Vec::from_iter(master);
    for &port in &setting.ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        for_agbox.push(listener.with_context(|| format!("cannot listen on port {port}"))?.into());
        for_agbox.extend(TcpListener::bind((Ipv6Addr::LOCALHOST, port)).map(OwnedFd::from));
    }
    send_with(channel, &FromInit::Ready, for_agbox)?;
    let (ToInit::Start, _) = channel.receive()? else { bail!("agbox did not start the command") };

    let [stdin, stdout, stderr] = setting.streams.map(|stream| -> Result<Stdio> {
        Ok(match (stream, &terminal) {
            (Stream::Terminal, Some(terminal)) => terminal.try_clone()?.into(),
            (Stream::Passed, _) => passed.next().context("a stream is missing")?.into(),
            _ => Stdio::null(),
        })
    });
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(setting.umask));
    std::env::set_current_dir(&setting.workdir)
        .with_context(|| format!("cannot enter {} in the box", setting.workdir))?;
    let (program, arguments) = setting.command.split_first().context("there is no command")?;
    let mut command = Command::new(program);
    if !setting.inherits_variables {
        command.env_clear().env("PATH", DEFAULT_PATH);
    }
    command.args(arguments).envs(&setting.variables).stdin(stdin?).stdout(stdout?).stderr(stderr?);
    run_in_foreground(&mut command, terminal.as_ref().map(OwnedFd::try_clone).transpose()?);
    let child = command.spawn().with_context(|| format!("cannot run {program} in the box"))?;
    Ok((Pid::from_raw(child.id().cast_signed()), terminal))
}

/// A terminal of the box's own, so that nothing in the box ever holds the user's.
fn open_terminal() -> Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    Ok((master, terminal))
}

/// Does what a shell does for a job: its own process group, the terminal, and no blocked signals.
#[allow(unsafe_code)]
fn run_in_foreground(command: &mut Command, terminal: Option<OwnedFd>) {
    let before_exec = move || {
        if let Some(terminal) = &terminal {
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        // A script's background job ignores these, and a native box would inherit that.
        for signal in [Signal::SIGINT, Signal::SIGQUIT] {
            // SAFETY: the default action runs no handler.
            unsafe { nix::sys::signal::signal(signal, nix::sys::signal::SigHandler::SigDfl) }?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the init has one thread, and the closure makes only system calls.
    unsafe { command.process_group(0).pre_exec(before_exec) };
}

/// Returns the command's exit status.
fn supervise(channel: &Channel, signals: &SignalFd, command: Pid, grace: Duration) -> Result<u8> {
    let mut orphaned = false;
    let mut deadline: Option<Instant> = None;
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.map(Timespec::try_from).transpose()?;
        let mut watched =
            [PollFd::new(signals, PollFlags::IN), PollFd::new(channel, PollFlags::IN)];
        let count = if orphaned { 1 } else { 2 };
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched[..count], left.as_ref()))?
            == 0
        {
            deadline = None;
            kill_all();
        }
        let [signalled, spoken_to] = watched.map(|watched| !watched.revents().is_empty());

        if signalled && let Some(info) = signals.read_signal()? {
            match Signal::try_from(info.ssi_signo.cast_signed())? {
                Signal::SIGCHLD => {
                    if let Some(status) = reap(channel, command) {
                        return Ok(status);
                    }
                }
                signal => signal_job(command, signal),
            }
        }
        if spoken_to {
            match channel.receive() {
                Ok((ToInit::Signal(number), _)) => signal_job(command, number.try_into()?),
                Ok((ToInit::KillAll, _)) => kill_all(),
                Ok((ToInit::OpenSockets, _)) => {
                    drop(send_with(channel, &FromInit::Sockets, sockets()))
                }
                Ok((ToInit::Set(_) | ToInit::Start, _)) | Err(_) => {
                    orphaned = true;
                    deadline = Some(Instant::now() + grace.min(LONGEST_ORPHAN_GRACE));
                    signal_job(command, Signal::SIGHUP);
                }
            }
        }
    }
}

/// Collects every child that has ended, and returns the command's status if it is among them.
fn reap(channel: &Channel, command: Pid) -> Option<u8> {
    while let Ok(Some((pid, status))) =
        rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
    {
        if pid.as_raw_pid() != command.as_raw() {
            continue;
        }
        match exit_status(status) {
            Some(status) => return Some(status),
            None => drop(channel.send(&FromInit::Stopped, &[])),
        }
    }
    None
}

fn exit_status(status: WaitStatus) -> Option<u8> {
    let by_signal = status.terminating_signal().map(|number| 128 + number);
    status.exit_status().or(by_signal).map(|status| status as u8)
}

fn signal_job(command: Pid, signal: Signal) {
    // A stopped job acts on a signal only once it is continued.
    let wake = (!matches!(signal, Signal::SIGTSTP | Signal::SIGCONT)).then_some(Signal::SIGCONT);
    let group = nix::unistd::getpgid(Some(command)).unwrap_or(command);
    for signal in std::iter::once(signal).chain(wake) {
        let _ = killpg(group, signal);
    }
}

/// Every process of the box but this one.
fn kill_all() {
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
}

fn sockets() -> Vec<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let open = |family| rustix::net::socket_with(family, SocketType::STREAM, flags, None).ok();
    [AddressFamily::INET, AddressFamily::INET6].into_iter().map_while(open).collect()
}

/// Gives descriptors away: the init keeps no copy.
fn send_with(channel: &Channel, message: &FromInit, descriptors: Vec<OwnedFd>) -> Result<()> {
    channel.send(message, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_failed_connections_and_look_ups_are_dead_ends() {
        let counters = |routes, ports| {
            format!(
                "Ip: InReceives OutNoRoutes\nIp: 9 {routes}\nUdp: InDatagrams NoPorts\nUdp: 4 {ports}\n"
            )
        };
        let verdicts = [(0, 0), (1, 0), (0, 2)]
            .map(|(routes, ports)| super::shows_dead_ends(&counters(routes, ports)));
        assert_eq!(verdicts, [false, true, true]);
    }
}
