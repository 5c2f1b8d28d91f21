//! An engine goes on making a container after the agbox that asked for it is killed.
//!
//! A removal in that time is told that there is no such container, which then appears and stays.
//! Podman may also delete the half-made storage, and can then list no container at all. So a file
//! marks each request that has no answer yet, and whoever clears up waits for the container first.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use camino::Utf8Path;

use super::{Client, has_status};
use crate::ui::Ui;

const MARK_FILE: &str = "creating";

/// From the time of the request, which the engine may have refused or never got.
const CREATION_PATIENCE: Duration = Duration::from_secs(10);
const SILENT_WAIT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) async fn marked<T>(
    scratch: &Utf8Path,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mark = scratch.join(MARK_FILE);
    File::create(&mark).with_context(|| format!("cannot create {mark}"))?;
    let answer = request.await;
    // A mark that stays only costs one question to the engine.
    let _ = std::fs::remove_file(&mark);
    answer
}

impl Client {
    /// Returns at once unless the run that owned `scratch` was killed just now, in mid-request.
    pub fn wait_for_creation(&self, name: &str, scratch: &Utf8Path, ui: Ui) {
        let Ok(asked) = scratch.join(MARK_FILE).metadata().and_then(|mark| mark.modified()) else {
            return;
        };
        let patience = CREATION_PATIENCE.saturating_sub(asked.elapsed().unwrap_or_default());
        if !self.appears_within(name, patience.min(SILENT_WAIT)) && patience > SILENT_WAIT {
            let flavor = self.facts.flavor;
            ui.note(format!("waiting a few seconds: {flavor} may still be making box {name}"));
            self.appears_within(name, patience - SILENT_WAIT);
        }
    }

    fn appears_within(&self, name: &str, patience: Duration) -> bool {
        let is_missing = async || {
            let inspected = self.api.inspect_container(name, None).await;
            inspected.is_err_and(|error| has_status(&error, 404))
        };
        let appears = async {
            while is_missing().await {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        self.runtime.block_on(async { tokio::time::timeout(patience, appears).await.is_ok() })
    }
}
