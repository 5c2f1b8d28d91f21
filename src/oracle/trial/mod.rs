//! The order of the runs, and the five checks that are made of them.

mod conversation;
mod isolation;
mod layout;

use super::mock::Mock;
use super::session::Session;
use super::stage::Stage;
use super::verdict::{Check, Judged};
use crate::engine::Signals;
use crate::manifest::{Manifest, Merge};
use crate::ui::Ui;

const CHECKS: [&str; 5] = ["conversation", "prompt", "resume", "isolation", "layout"];

pub struct Trial<'a> {
    stage: &'a Stage,
    manifest: &'a Manifest,
    session: Session<'a>,
    ui: Ui,
}

impl<'a> Trial<'a> {
    pub fn new(stage: &'a Stage, mock: Option<&'a Mock>, signals: &'a Signals, ui: Ui) -> Self {
        let session = Session { stage, signals, mock };
        Self { stage, manifest: &stage.harness.manifest, session, ui }
    }

    /// The harness's version, and the checks.
    pub fn hold(&self) -> (Option<String>, [Check; 5]) {
        let version = self.version();
        let judged = version.clone().and_then(|_| self.judge());
        let judged = judged.unwrap_or_else(|doubt| CHECKS.map(|_| Err(doubt.clone())));
        let checks = std::array::from_fn(|index| Check::new(CHECKS[index], judged[index].clone()));
        (version.unwrap_or_default(), checks)
    }

    /// Asked in a box, where the answer is also true of an image.
    fn version(&self) -> Judged<Option<String>> {
        let args = &self.manifest.program.version_args;
        if args.is_empty() {
            return Ok(None);
        }
        let printed = self.session.run(&self.stage.decoy, "version_args", args, &[])?;
        Ok(printed.lines().map(str::trim).find(|line| !line.is_empty()).map(str::to_owned))
    }

    fn judge(&self) -> Judged<[Judged; 5]> {
        let progress = self.ui.progress(&format!("trying {}", self.manifest.name), 5);
        progress.tick();
        let decoy = self.make_decoy()?;
        progress.inc(1);
        let started = self.start();
        progress.inc(1);
        let resumed = self.resume(started.as_ref().ok());
        progress.inc(1);
        let typed = decoy.typing.clone().and_then(|()| self.type_turn());
        progress.inc(1);
        // Before the decoy credentials are planted.
        let layout = self.check_layout();
        let isolation = self.check_isolation(&decoy);
        progress.finish_and_clear();
        Ok([started.map(|started| started.seen), typed, resumed, isolation, layout])
    }

    fn merge_line(&self, merge: &Merge) -> String {
        self.manifest.locate_value(merge.path.as_str())
    }

    fn main_line(&self) -> String {
        let main = self.manifest.parts.iter().find(|part| part.main);
        self.manifest.locate_value(main.map_or("", |part| part.path.as_str()))
    }
}

/// One word that is in no other text. It has no digits, which a reply could be mistaken for.
fn code_word() -> String {
    std::iter::repeat_with(fastrand::lowercase).take(14).collect()
}
