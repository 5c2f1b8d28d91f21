//! The main thread's helpers: workers, which share out work that is mostly system calls, and
//! waiters, for work that mostly waits for the disk and so would hold up the workers.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use super::processors::Share;

/// More would spend longer on starting, and on the kernel's locks, than they save.
const MAX_WORKERS: usize = 8;
/// As many as publishing one conversation keeps waiting at once.
const USUAL_WAITERS: usize = 7;

/// It runs no tasks. Its blocking pool starts a thread whenever none is idle, and keeps it.
static WAITERS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    builder.thread_keep_alive(Duration::MAX).on_thread_start(|| _ = Share::Helpers.adopt());
    builder.build().expect("a runtime without drivers asks nothing of the system")
});

/// Sizes rayon's pool, of which this thread becomes a member. Call it before any parallel work.
pub fn start_workers() {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    // One is always another, as this one may be waiting for something else.
    let threads = threads.clamp(2, MAX_WORKERS);
    let start = |worker: rayon::ThreadBuilder| {
        // Before it reports that it has started: after that it may be stuck behind this thread.
        let work = || {
            let _ = Share::Helpers.adopt();
            worker.run()
        };
        std::thread::Builder::new().spawn(work).map(drop)
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread();
    // It fails only if the pool exists already.
    let _ = apart_from_helpers(|| pool.spawn_handler(start).build_global());
}

/// Has waiters ready ahead of need, as starting one takes longer than a fast disk's sync.
pub fn start_waiters() {
    // Each is still busy when the next is asked for.
    let start_one = |_| drop(Pending::start(|| std::thread::sleep(Duration::from_millis(1))));
    // tokio panics if the system refuses the first thread, and rayon would then abort the run.
    rayon::spawn(move || _ = std::panic::catch_unwind(|| (0..USUAL_WAITERS).for_each(start_one)));
}

/// Runs `job` on the processor that the helpers keep off. Call it on the main thread.
pub fn apart_from_helpers<T>(job: impl FnOnce() -> T) -> T {
    // Only speed depends on it.
    let _ = Share::Main.adopt();
    let result = job();
    let _ = Share::All.adopt();
    result
}

/// The result of a job that a waiter has been given. The job goes on if this is dropped.
#[derive(Debug)]
pub struct Pending<T>(oneshot::Receiver<T>);

impl<T: Send + 'static> Pending<T> {
    pub fn start(job: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, receiver) = oneshot::channel();
        WAITERS.spawn_blocking(move || _ = sender.send(job()));
        Self(receiver)
    }

    /// Not for async code, where it panics.
    pub fn wait(self) -> T {
        self.0.blocking_recv().expect("the job did not panic")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use super::*;

    #[test]
    fn no_job_waits_for_a_waiter_to_be_free() {
        let count = 3 * USUAL_WAITERS;
        let all_running = Arc::new(Barrier::new(count));
        let start = |all: Arc<Barrier>| Pending::start(move || all.wait().is_leader());
        let jobs: Vec<_> = std::iter::repeat_n(all_running, count).map(start).collect();
        assert_eq!(jobs.into_iter().map(Pending::wait).filter(|leader| *leader).count(), 1);
    }
}
