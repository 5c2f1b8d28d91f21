//! What the tests stand on: a throwaway user, the processes they start, and the engines.

#[macro_use]
mod matrix;
mod engine_relay;
mod host_store;
mod namespaces;
mod process;
mod terminal;
mod world;

use std::time::{Duration, Instant};

pub use engine_relay::through_relay;
pub use matrix::{Engine, History, Setup, User, cannot_run};
pub use namespaces::{Listener, Network, as_root, in_private_namespaces};
pub use process::{Cmd, Running};
pub use terminal::Terminal;
pub use world::World;

/// How long anything may take before the test calls it a hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `check` gives a value. `what` describes the hang if it never does.
#[track_caller]
pub fn eventually<T>(what: impl Fn() -> String, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {}", what());
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The directory of a real harness that `oracle-tests/install.sh` pinned.
pub fn real_harness(bin: &str) -> Option<String> {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/.tools").to_owned();
    let bin = format!("{}/{bin}", std::env::var("AGBOX_TEST_TOOLS").unwrap_or(default));
    if !std::fs::exists(&bin).unwrap() {
        cannot_run(&format!("{bin} is missing"));
        return None;
    }
    Some(bin)
}
