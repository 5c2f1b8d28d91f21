//! What agbox itself says on stderr: notes, warnings, errors and progress.
//!
//! Messages quote names that a box chose, so everything passes through [`printable`]. A stderr
//! that has gone away is not an error: teardown must finish after the terminal is closed.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::environment::Environment;
use crate::error;

#[derive(Clone, Copy, Debug, Default)]
pub struct Ui {
    quiet: bool,
    color: bool,
    terminal: bool,
}

impl Ui {
    pub fn new(env: &Environment) -> Self {
        let terminal = env.terminals.stderr;
        Self { quiet: false, color: terminal && wants_color(env), terminal }
    }

    /// Drops notes and progress; warnings and errors still show.
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet: self.quiet || quiet, ..self }
    }

    pub fn is_quiet(&self) -> bool {
        self.quiet
    }

    pub fn note(&self, message: impl Display) {
        if !self.quiet {
            self.say("agbox:", "2", message);
        }
    }

    pub fn warn(&self, message: impl Display) {
        self.say("agbox: warning:", "33", message);
    }

    pub fn hint(&self, message: impl Display) {
        self.say("hint:", "36", message);
    }

    pub fn error(&self, error: &anyhow::Error) {
        for (depth, cause) in error::causes(error).enumerate() {
            match depth {
                0 => self.say("error:", "1;31", cause),
                _ => self.say("  caused by:", "2", cause),
            }
        }
        error::hints(error).for_each(|hint| self.hint(hint));
    }

    /// A bar that counts to `total` and leaves no trace once dropped.
    pub fn progress(&self, action: &str, total: u64) -> ProgressBar {
        if self.quiet || !self.terminal {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("agbox: {msg} {wide_bar} {percent}%")
            .expect("the template is a constant");
        ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::stderr())
            .with_style(style)
            .with_message(printable(action).into_owned())
    }

    fn say(&self, label: &str, color: &str, message: impl Display) {
        let message = message.to_string();
        let line = match self.color {
            true => format!("\x1b[{color}m{label}\x1b[0m {}\n", printable(&message)),
            false => format!("{label} {}\n", printable(&message)),
        };
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// Writes a command's result to stdout, with terminal escapes spelt out.
pub fn print(text: impl AsRef<str>) -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(printable(text.as_ref()).as_bytes())?)
}

/// Asks a question on the terminal. Without one, and by default, the answer is no.
pub fn confirm(env: &Environment, question: &str) -> bool {
    let question = dialoguer::Confirm::new().with_prompt(printable(question)).default(false);
    env.terminals.stdin
        && env.terminals.stderr
        && question.wait_for_newline(true).interact().unwrap_or(false)
}

/// Whether the user accepts colour on a terminal.
pub fn wants_color(env: &Environment) -> bool {
    env.var("NO_COLOR").is_none() && env.var("TERM") != Some("dumb")
}

/// Whether a terminal would act on `c` rather than show it.
pub fn is_obeyed(c: char) -> bool {
    let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders_text || (c.is_control() && c != '\n' && c != '\t')
}

/// Spells out the characters that a terminal would obey; newlines and tabs stay.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_obeyed) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match is_obeyed(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    Cow::Owned(shown)
}

/// `1 prompt`, `4 prompts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_shown_and_not_obeyed() {
        assert_eq!(printable("a\x1b[2J\u{9b}\rb\n\té"), "a\\u{1b}[2J\\u{9b}\\rb\n\té");
    }
}
