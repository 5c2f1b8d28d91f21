//! Signals as values: they never end agbox, and while a box runs they are events in its loop.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal};
use tokio::signal::unix::SignalKind;
use tokio::time::Instant;

/// `timeout` and shells deliver one request twice, so a second signal leaves at least this long.
const SHORTEST_GRACE: Duration = Duration::from_millis(500);
/// How long a killed box has to report that it is empty.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

/// The last request to stop, or 0. Dispositions belong to the process, so this does too.
static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Proof that HUP, INT, QUIT and TERM are recorded and no longer end the process.
pub struct Signals {
    stop_requests: Vec<Signal>,
}

impl Signals {
    pub fn install() -> Result<Self> {
        let mut stop_requests = vec![Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
        // Under `nohup`, a hang-up must stay ignored.
        let under_nohup = with_disposition(Signal::SIGHUP, SigHandler::SigIgn, || ())?;
        if !under_nohup {
            stop_requests.push(Signal::SIGHUP);
        }
        for &signal in &stop_requests {
            signal_hook::flag::register_usize(signal as i32, RECEIVED.clone(), signal as usize)
                .with_context(|| format!("cannot handle {signal}"))?;
        }
        Ok(Self { stop_requests })
    }

    /// The number of the last signal that asked agbox to stop.
    pub fn received(&self) -> Option<i32> {
        received()
    }

    /// The exit status that stands for [`Self::received`].
    pub(super) fn status(&self) -> Option<u8> {
        received().map(|number| 128 + number as u8)
    }

    /// Starts listening, for `others` too. Needs a runtime; ask [`Self::status`] afterwards.
    pub(super) fn events(&self, grace: Duration, others: &[Signal]) -> Result<Events> {
        let listen = |&signal: &Signal| {
            Ok((signal, tokio::signal::unix::signal(SignalKind::from_raw(signal as i32))?))
        };
        let streams = self.stop_requests.iter().chain(others).map(listen).collect::<Result<_>>()?;
        Ok(Events { streams, grace, phase: Phase::Running })
    }
}

fn received() -> Option<i32> {
    Some(RECEIVED.load(Ordering::SeqCst) as i32).filter(|&number| number != 0)
}

/// Abandons slow work, such as a pull, when the user asks agbox to stop.
pub(super) async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let interrupted = async {
        while received().is_none() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! {
        biased;
        result = work => result,
        () = interrupted => anyhow::bail!("interrupted"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// Pass this request to stop on to the command.
    Forward(Signal),
    /// The command's time is up.
    Kill,
    /// The box did not answer even that.
    GiveUp,
    Other(Signal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    Stopping { since: Instant, deadline: Instant },
    Killed { deadline: Instant },
}

impl Phase {
    fn after_request(self, signal: Signal, now: Instant, grace: Duration) -> Self {
        match self {
            Self::Running => Self::Stopping { since: now, deadline: now + grace },
            // A closing terminal sends one hang-up and its shell another; neither is impatience.
            Self::Stopping { since, deadline } if signal != Signal::SIGHUP => {
                Self::Stopping { since, deadline: deadline.min(since + SHORTEST_GRACE) }
            }
            unchanged => unchanged,
        }
    }
}

pub(super) struct Events {
    streams: Vec<(Signal, tokio::signal::unix::Signal)>,
    grace: Duration,
    phase: Phase,
}

impl Events {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Event {
        let deadline = match self.phase {
            Phase::Running => None,
            Phase::Stopping { deadline, .. } | Phase::Killed { deadline } => Some(deadline),
        };
        let signal = std::future::poll_fn(|context| {
            let mut streams = self.streams.iter_mut();
            let ready = streams.find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        });
        let signal = match deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, signal).await.ok(),
            None => Some(signal.await),
        };
        match (signal, self.phase) {
            (
                Some(
                    signal @ (Signal::SIGHUP | Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM),
                ),
                _,
            ) => {
                self.phase = self.phase.after_request(signal, Instant::now(), self.grace);
                Event::Forward(signal)
            }
            (Some(signal), _) => Event::Other(signal),
            (None, Phase::Killed { .. }) => Event::GiveUp,
            (None, _) => {
                self.phase = Phase::Killed { deadline: Instant::now() + KILL_PATIENCE };
                Event::Kill
            }
        }
    }

    #[cfg(target_os = "linux")]
    pub fn is_stopping(&self) -> bool {
        self.phase != Phase::Running
    }
}

/// Runs `action` while `signal` is ignored or has its default effect. Says whether it was ignored before.
#[allow(unsafe_code)]
pub(super) fn with_disposition(
    signal: Signal,
    handler: SigHandler,
    action: impl FnOnce(),
) -> nix::Result<bool> {
    assert!(matches!(handler, SigHandler::SigIgn | SigHandler::SigDfl));
    let temporary = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: neither disposition runs any code.
    let previous = unsafe { nix::sys::signal::sigaction(signal, &temporary) }?;
    action();
    // SAFETY: this puts back exactly what was there.
    unsafe { nix::sys::signal::sigaction(signal, &previous) }?;
    Ok(matches!(previous.handler(), SigHandler::SigIgn))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_request_shortens_the_grace_period_unless_it_is_a_hang_up() {
        let (since, grace) = (Instant::now(), Duration::from_secs(10));
        let first = Phase::Running.after_request(Signal::SIGHUP, since, grace);
        assert_eq!(first, Phase::Stopping { since, deadline: since + grace });
        assert_eq!(first.after_request(Signal::SIGHUP, since, grace), first);
        let second = first.after_request(Signal::SIGINT, since, grace);
        assert_eq!(second, Phase::Stopping { since, deadline: since + SHORTEST_GRACE });
    }
}
