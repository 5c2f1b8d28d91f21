//! Checks a harness against its manifest by holding a throwaway conversation with it.
//!
//! It starts this very program as a scratch user would (`stage`, `session`), so all of `run` is
//! under test, and then reads what that left on disk (`evidence`). `docs/oracle.md` is the manual.

mod evidence;
pub mod mock;
mod process;
mod session;
mod stage;
mod trial;
mod verdict;

use anyhow::Result;

use self::mock::Mock;
use self::stage::Stage;
use self::trial::Trial;
pub use self::verdict::{Check, Report, Verdict};
use crate::engine::{Engine, Signals};
use crate::environment::Environment;
use crate::error::refusal;
use crate::plan::Subject;
use crate::plan::config::Settings;
use crate::state::State;
use crate::ui::Ui;

pub struct Request {
    pub harness: Option<String>,
    pub settings: Settings,
    /// Use the user's login and model instead of the mock.
    pub live: bool,
    /// Leave the scratch directory behind.
    pub keep: bool,
}

/// An error means that no check was reached.
pub fn examine(request: Request, env: &Environment, ui: Ui) -> Result<Report> {
    let subject = Subject::resolve(request.harness.as_deref(), request.settings, env)?;
    let ui = ui.quiet(subject.settings.quiet == Some(true));
    let manifest = &subject.harness.manifest;
    let recipe = manifest.oracle.clone().ok_or_else(|| {
        let headline = format!("{} has no [oracle] section", manifest.source.file);
        refusal(headline, "add one; `agbox manifest show claude` has an example")
    })?;
    let engine = Engine::connect(subject.settings.engine.unwrap_or_default(), env)?;
    let signals = Signals::install()?;
    let mock = (!request.live).then(Mock::start).transpose()?;
    let mut stage = Stage::build(subject, recipe, &engine, mock.as_ref(), env)?;
    if request.keep {
        ui.note(format!("the scratch directory stays at {}", stage.keep()));
    }

    let (version, checks) = Trial::new(&stage, mock.as_ref(), &signals, ui).hold();
    anyhow::ensure!(signals.received().is_none(), "interrupted");
    let checks = checks.map(|check| check.reworded(|text| stage.in_users_words(text)));
    let report = Report::new(stage.harness.name(), version, engine.kind(), request.live, checks);
    if let (Verdict::Pass, Some(program)) = (report.verdict, &stage.program) {
        State::new(env).remember_pass(&report.harness, report.version.clone(), program)?;
    }
    Ok(report)
}
