//! What the library's tests share.

use camino::{Utf8Path, Utf8PathBuf};
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A temporary directory under its resolved name.
pub struct Scratch {
    pub path: Utf8PathBuf,
    _dir: tempfile::TempDir,
}

pub fn scratch() -> Scratch {
    // In memory where possible: these tests sync thousands of files.
    let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    Scratch { path: dir.path().canonicalize().unwrap().try_into().unwrap(), _dir: dir }
}

/// Writes a file and the directories above it.
pub fn write(path: &Utf8Path, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

thread_local! {
    static STEPS_LEFT: std::cell::Cell<Option<u32>> = const { std::cell::Cell::new(None) };
}

/// Abandons `work` at its `step`th write step. Unwinding closes files, as a kill would; the sync
/// code has no destructor that tidies up on disk. `None` if it was abandoned.
pub fn crashing_at<T: Send>(step: u32, work: impl FnOnce() -> T + Send) -> Option<T> {
    // In a pool of one, parallel work takes its steps on this thread, and always in the same order.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let outcome = pool.install(|| {
        STEPS_LEFT.set(Some(step));
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
    });
    match outcome {
        Err(panic) if !panic.is::<Crash>() => std::panic::resume_unwind(panic),
        outcome => outcome.ok(),
    }
}

struct Crash;

pub fn maybe_crash() {
    match STEPS_LEFT.get() {
        Some(0) => std::panic::resume_unwind(Box::new(Crash)),
        left => STEPS_LEFT.set(left.map(|left| left - 1)),
    }
}
