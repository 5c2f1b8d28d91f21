//! What the scratch user types: one `agbox run` at a time, headless or at a terminal.

use std::process::Command;
use std::time::{Duration, Instant};

use super::mock::{Mock, REPLY};
use super::process::{Output, Process};
use super::stage::{Seat, Stage};
use super::verdict::{Doubt, Judged};
use crate::engine::Signals;
use crate::manifest::{TerminalRecipe, fill};
use crate::run::{CANNOT_LAUNCH, HISTORY_WAITING};

const MOCK_PATIENCE: Duration = Duration::from_secs(60);
const LIVE_PATIENCE: Duration = Duration::from_secs(180);
/// Full-screen programs take keys that come close together for a paste, and do not submit them.
const PAUSE: Duration = Duration::from_millis(400);
/// Without a `ready` text, a screen that stays still this long is taken to be ready.
const STILLNESS: Duration = Duration::from_secs(1);
/// A screen with a clock or an animation never rests.
const REST_PATIENCE: Duration = Duration::from_secs(3);
/// A program that is still starting can drop keys, so they are typed again after this long.
const ECHO_PATIENCE: Duration = Duration::from_secs(4);
const TYPING_TRIES: usize = 3;

/// A real model's answer to [`prompt`].
const SUM: &str = "4337";

/// A prompt that carries `word`, and whose answer is not part of it.
pub fn prompt(word: &str) -> String {
    format!("The code word is {word}. Use no tools. Say only the sum of 4100 and 237, in digits.")
}

pub struct Session<'a> {
    pub stage: &'a Stage,
    pub signals: &'a Signals,
    /// `None` in a live trial.
    pub mock: Option<&'a Mock>,
}

impl Session<'_> {
    /// Runs the harness on the arguments at the manifest's `key`, and returns its stdout.
    pub fn run(
        &self,
        seat: &Seat,
        key: &str,
        args: &[String],
        values: &[(&str, &str)],
    ) -> Judged<String> {
        let args: Vec<_> = args.iter().map(|arg| fill(arg, values)).collect();
        let mut process = Process::on_pipes(self.command(seat, "run", &args)?, self.signals)?;
        process.wait_for_exit(self.patience());
        self.judge_exit(&mut process, key).map(|()| process.stdout.text())
    }

    /// Runs a shell script in the box, and returns its stdout.
    pub fn shell(&self, seat: &Seat, script: &str, args: &[&str]) -> Judged<String> {
        let words = ["sh", "-c", script, "sh"].into_iter().chain(args.iter().copied());
        let command = self.command(seat, "shell", &words.map(str::to_owned).collect::<Vec<_>>())?;
        let mut process = Process::on_pipes(command, self.signals)?;
        match process.wait_for_exit(self.patience()) {
            Some(status) if is_clean(status) => Ok(process.stdout.text()),
            _ => {
                Err(Doubt::unsure(format!("cannot look inside the box: {}", process.last_words())))
            }
        }
    }

    /// Types one prompt that carries `word`, waits for the reply, and quits.
    pub fn type_turn(&self, seat: &Seat, word: &str) -> Judged<()> {
        let TerminalRecipe { args, ready, quit, .. } = self.terminal_recipe()?;
        let mut process = Process::on_terminal(self.command(seat, "run", args)?, self.signals)?;
        let is_ready = process.wait_for(self.patience(), |screen| match ready {
            Some(text) => screen.shows(text),
            None => screen.has_rested(STILLNESS),
        });
        if !is_ready {
            return Err(self.stalled(&mut process, "did not get ready for a prompt", "ready"));
        }
        let mut type_prompt = |_| {
            rest(&mut process);
            process.press(&prompt(word));
            process.wait_for(ECHO_PATIENCE, |screen| screen.shows(word))
        };
        if !(0..TYPING_TRIES).any(&mut type_prompt) {
            return Err(self.stalled(&mut process, "did not take the prompt", "ready"));
        }
        // A list of earlier conversations can show the same reply, as a title.
        let is_answered = |screen: &Output| match self.mock {
            Some(mock) => mock.saw_together(&[word]) && screen.shows(REPLY),
            None => screen.shows(SUM),
        };
        if !self.submit(&mut process, is_answered) {
            return Err(self.stalled(&mut process, "showed no reply", "ready"));
        }
        rest(&mut process);
        process.press(quit);
        self.submit(&mut process, |_| false);
        self.judge_exit(&mut process, "quit")
    }

    /// Presses Enter until it has its effect or the harness ends. On an empty line it does nothing.
    fn submit(&self, process: &mut Process<'_>, is_done: impl Fn(&Output) -> bool) -> bool {
        let start = Instant::now();
        while start.elapsed() < self.patience() && process.is_awaited() {
            rest(process);
            process.press("\r");
            if process.wait_for(ECHO_PATIENCE, &is_done) {
                return true;
            }
        }
        false
    }

    fn terminal_recipe(&self) -> Judged<&TerminalRecipe> {
        let Stage { recipe, harness, lacking, .. } = self.stage;
        let (manifest, command) = (&harness.manifest, &harness.manifest.program.command);
        let recipe = recipe.terminal.as_ref().ok_or_else(|| {
            Doubt::unsure("the recipe has no [oracle.terminal]").at(manifest.locate("[oracle"))
        })?;
        match lacking {
            None => Ok(recipe),
            Some(path) => Err(Doubt::unsure(format!("a typed turn needs your own {path}"))
                .hint(Some(format!("start `{command}` once on the host and finish its set-up")))),
        }
    }

    fn command(&self, seat: &Seat, subcommand: &str, args: &[String]) -> Judged<Command> {
        if self.signals.received().is_some() {
            return Err(Doubt::unsure("interrupted"));
        }
        let Stage { agbox, harness, is_sealed, .. } = self.stage;
        let mut command = Command::new(agbox);
        command.args([subcommand, harness.name()]);
        command.args(is_sealed.then_some("--allowed-only")).arg("--").args(args);
        command.env_clear().envs(&seat.env.vars).current_dir(&seat.env.cwd);
        Ok(command)
    }

    fn judge_exit(&self, process: &mut Process<'_>, key: &str) -> Judged<()> {
        match process.status() {
            Some(status) if is_clean(status) => Ok(()),
            Some(_) => Err(self.stalled(process, "failed", key)),
            None => Err(self.stalled(process, "did not exit in time", key)),
        }
    }

    fn stalled(&self, process: &mut Process<'_>, what: &str, key: &str) -> Doubt {
        let manifest = &self.stage.harness.manifest;
        let (command, words) = (&manifest.program.command, process.last_words());
        let ending = match process.status() {
            Some(status) if status == i32::from(CANNOT_LAUNCH) => {
                return Doubt::unsure(format!("{command} did not start: {words}"));
            }
            Some(status) => format!(" (exit status {status})"),
            None => String::new(),
        };
        Doubt::unsure(format!("{command} {what}{ending}; it printed: {words}"))
            .at(manifest.locate_key("oracle", key))
            .hint(self.stage.login_advice.clone())
    }

    fn patience(&self) -> Duration {
        if self.stage.live { LIVE_PATIENCE } else { MOCK_PATIENCE }
    }
}

/// History that is held is for the checks to explain.
fn is_clean(status: i32) -> bool {
    status == 0 || status == i32::from(HISTORY_WAITING)
}

fn rest(process: &mut Process<'_>) {
    let start = Instant::now();
    process.wait_for(REST_PATIENCE, |screen| start.elapsed() >= PAUSE && screen.has_rested(PAUSE));
}
