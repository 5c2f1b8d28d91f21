//! The threads that share out work, which is mostly system calls.

/// More would spend longer on starting, and on the kernel's locks, than they save.
const MAX_THREADS: usize = 8;

/// Sizes rayon's pool, of which this thread becomes a member. Call it before any parallel work.
pub fn start_workers() {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    // One is always another, as this one may be waiting for something else.
    let threads = threads.clamp(2, MAX_THREADS);
    // It fails only if the pool exists already.
    let _ =
        rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build_global();
}

/// Runs `other` on a thread of its own while this one runs `own`. For work that mostly waits, and
/// so would hold up the pool.
pub fn beside<A: Send, B>(other: impl FnOnce() -> A + Send, own: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let other = scope.spawn(other);
        let own = own();
        (other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), own)
    })
}
