//! The shape of every error: a headline, its causes, and hints that say what to do next.

use std::fmt;

/// A link in an error chain that is printed as advice rather than as a cause.
#[derive(Debug)]
struct Hinted {
    hint: String,
    error: anyhow::Error,
}

impl fmt::Display for Hinted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hint: {}", self.hint)
    }
}

impl std::error::Error for Hinted {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.error.as_ref())
    }
}

/// Attaches the user's next step to a failure.
pub trait Hint<T> {
    fn hint(self, hint: impl Into<String>) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> Hint<T> for Result<T, E> {
    fn hint(self, hint: impl Into<String>) -> anyhow::Result<T> {
        self.map_err(|error| with_hint(error.into(), hint))
    }
}

/// A new error made of a headline and the next step.
pub fn refusal(headline: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    with_hint(anyhow::Error::msg(headline.into()), hint)
}

fn with_hint(error: anyhow::Error, hint: impl Into<String>) -> anyhow::Error {
    anyhow::Error::new(Hinted { hint: hint.into(), error })
}

/// The headline and then each cause, without the hints.
pub fn causes(error: &anyhow::Error) -> impl Iterator<Item = String> {
    error.chain().filter(|link| !link.is::<Hinted>()).map(ToString::to_string)
}

/// The hints, the most specific first.
pub fn hints(error: &anyhow::Error) -> impl Iterator<Item = &str> {
    let hinted = error.chain().rev().filter_map(|link| link.downcast_ref::<Hinted>());
    hinted.map(|link| link.hint.as_str())
}

/// The headline and causes on one line, for tables and JSON.
pub fn one_line(error: &anyhow::Error) -> String {
    causes(error).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn hints_are_kept_apart_from_causes() {
        let failure: anyhow::Result<()> = Err(refusal("disk full", "free some space"));
        let error = failure.context("cannot save").hint("try again").unwrap_err();
        assert_eq!(one_line(&error), "cannot save: disk full");
        assert_eq!(hints(&error).collect::<Vec<_>>(), ["free some space", "try again"]);
    }
}
