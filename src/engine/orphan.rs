//! Making sure that the box of an agbox that was killed can write no more.
//!
//! agbox locks a file in the scratch directory and hands the lock to the box's init along with the
//! command. The init outlives everything else in the box, so a free lock means that the command has
//! ended or will never start, whether or not the engine answers.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::EngineChoice;
use super::container::Client;
use crate::error::{Hint, one_line, refusal};
use crate::ui::Ui;

pub(super) const LOCK_FILE: &str = "box.lock";

/// How long the kernel gets to end processes that were killed.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

/// Enough to find an engine again from another process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locator {
    pub kind: EngineChoice,
    pub socket: Option<Utf8PathBuf>,
    /// Whether this engine's boxes run agbox's init, and so hold the lock.
    pub has_init: bool,
}

/// Succeeds once the named box is gone or never existed.
pub fn stop_orphan(
    locator: &Locator,
    name: &str,
    scratch: &Utf8Path,
    grace: Duration,
    ui: Ui,
) -> Result<()> {
    let connect = || locator.socket.as_deref().map(Client::connect).transpose();
    let remove = |client: Client, grace| {
        client.wait_for_creation(name, scratch, ui);
        client.stop_and_remove(name, grace)
    };
    if !locator.has_init {
        return connect()
            .and_then(|client| client.map_or(Ok(()), |client| remove(client, grace)))
            .with_context(|| format!("cannot tell whether box {name} is still running"))
            .hint("start the engine and try again");
    }
    // The init ends the box by itself when agbox dies. The engine is only asked to tidy up.
    let ended = is_released_within(scratch, grace)?;
    if let Ok(Some(client)) = connect()
        && let Err(error) = remove(client, Duration::ZERO)
    {
        ui.warn(format!("the engine did not remove container {name}: {}", one_line(&error)));
    }
    match ended || is_released_within(scratch, EXIT_PATIENCE)? {
        true => Ok(()),
        false => Err(refusal(
            format!("box {name} is still running"),
            format!("end the process that holds {} and try again", scratch.join(LOCK_FILE)),
        )),
    }
}

fn is_released_within(scratch: &Utf8Path, patience: Duration) -> Result<bool> {
    let path = scratch.join(LOCK_FILE);
    let lock = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        opened => opened.with_context(|| format!("cannot open {path}"))?,
    };
    let deadline = Instant::now() + patience;
    loop {
        match lock.try_lock_shared() {
            Ok(()) => return Ok(true),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(false),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {path}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_socket_proves_nothing_without_the_lock() {
        let dir = tempfile::tempdir().unwrap();
        let scratch = Utf8Path::from_path(dir.path()).unwrap();
        let stop = |has_init| {
            let socket = Some(scratch.join("dead.sock"));
            let locator = Locator { kind: EngineChoice::Docker, socket, has_init };
            stop_orphan(&locator, "box", scratch, Duration::ZERO, Ui::default())
        };
        assert!(stop(true).is_ok());
        assert!(stop(false).is_err());

        let lock = File::create(scratch.join(LOCK_FILE)).unwrap();
        lock.lock().unwrap();
        assert!(!is_released_within(scratch, Duration::ZERO).unwrap());
        lock.unlock().unwrap();
        assert!(stop(true).is_ok());
    }
}
