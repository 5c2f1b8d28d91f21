//! Live runs, and history that is not on the host yet. Only reads.

use anyhow::Result;
use camino::Utf8PathBuf;
use jiff::Timestamp;
use serde::Serialize;

use crate::engine::EngineChoice;
use crate::environment::Environment;
use crate::error::one_line;
use crate::state::{BoxHome, State};
use crate::sync::kept::Why;
use crate::sync::{HoldKind, Ledger, unknown_paths};

#[derive(Debug, Default, Serialize)]
pub struct Status {
    pub runs: Vec<Run>,
    pub held: Vec<HeldItem>,
    /// Box homes whose last run did not finish publishing.
    pub waiting: Vec<Place>,
    /// Versions that `recover --restore` can bring back.
    pub replaced: Vec<Replaced>,
    /// What a box made that is neither history as the manifest knows it nor in the workspace.
    pub unknown: Vec<Unknown>,
    pub errors: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Place {
    pub workspace: Utf8PathBuf,
    pub harness: String,
    pub profile: String,
    pub box_home: Utf8PathBuf,
}

#[derive(Debug, Serialize)]
pub struct Run {
    pub id: String,
    pub pid: u32,
    pub started: Timestamp,
    pub engine: EngineChoice,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Debug, Serialize)]
pub struct HeldItem {
    pub id: String,
    pub kind: HoldKind,
    pub reason: String,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Debug, Serialize)]
pub struct Unknown {
    /// Where the box sees it.
    pub path: Utf8PathBuf,
    pub kept_at: Utf8PathBuf,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Debug, Serialize)]
pub struct Replaced {
    /// The conversation's id, or a path in the store.
    pub id: String,
    pub version: String,
    pub harness: String,
    pub why: Why,
    pub time: Timestamp,
    /// Only `gc --force` drops it.
    pub precious: bool,
    pub path: Utf8PathBuf,
}

impl Status {
    pub fn read(env: &Environment) -> Result<Self> {
        let state = &State::new(env);
        let mut status = Self::default();
        for home in super::box_homes(state, |error| status.errors.push(one_line(&error)))? {
            if let Err(error) = status.add(&home, env) {
                status.errors.push(one_line(&error));
            }
        }
        for version in
            super::versions(state)?.into_iter().filter(|version| version.about.why != Why::Held)
        {
            let (name, path, about) =
                (version.id().to_owned(), version.tree().path(""), version.about);
            let (id, harness, why, time, precious) =
                (about.key, about.harness, about.why, about.time, about.precious);
            status.replaced.push(Replaced {
                id,
                version: name,
                harness,
                why,
                time,
                precious,
                path,
            });
        }
        Ok(status)
    }

    fn add(&mut self, home: &BoxHome, env: &Environment) -> Result<()> {
        let identity = home.identity.clone();
        let place = Place {
            workspace: identity.workspace.logical,
            harness: identity.harness,
            profile: identity.profile,
            box_home: home.dir.join("home"),
        };
        for path in home.harness(env).iter().flat_map(|harness| unknown_paths(home, harness)) {
            self.unknown.push(Unknown {
                kept_at: home.tree(&path)?.path(""),
                path,
                place: place.clone(),
            });
        }
        if !home.is_unsettled() {
            return Ok(());
        }
        let (runs, ledger) = (home.runs()?, Ledger::load(&home.dir)?);
        if runs.iter().any(|run| !run.live) || (runs.is_empty() && ledger.held.is_empty()) {
            self.waiting.push(place.clone());
        }
        for (run, info) in
            runs.iter().filter(|run| run.live).filter_map(|run| Some((run, run.info.as_ref()?)))
        {
            let (id, place) = (run.name().to_owned(), place.clone());
            self.runs.push(Run {
                id,
                pid: info.pid,
                started: info.started,
                engine: info.engine.kind,
                place,
            });
        }
        let held = ledger.held.into_iter();
        self.held.extend(held.map(|(id, held)| HeldItem {
            id,
            kind: held.kind,
            reason: held.reason,
            place: place.clone(),
        }));
        Ok(())
    }
}
