//! What the oracle concludes.

use serde::Serialize;

use crate::engine::EngineChoice;
use crate::error::{hints, one_line};

/// In order of weight: a report's verdict is the greatest of its checks'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    CouldNotTell,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub harness: String,
    pub version: Option<String>,
    pub engine: EngineChoice,
    pub live: bool,
    pub verdict: Verdict,
    pub checks: [Check; 5],
}

impl Report {
    pub(super) fn new(
        harness: &str,
        version: Option<String>,
        engine: EngineChoice,
        live: bool,
        checks: [Check; 5],
    ) -> Self {
        let verdict = checks.iter().map(|check| check.verdict).fold(Verdict::Pass, Verdict::max);
        Self { harness: harness.to_owned(), version, engine, live, verdict, checks }
    }
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub detail: String,
    /// `file:line` in the manifest.
    pub line: Option<String>,
    pub hint: Option<String>,
}

/// Why a check did not pass.
#[derive(Clone, Debug)]
pub(super) struct Doubt {
    verdict: Verdict,
    findings: Vec<Finding>,
}

/// A pass says what was seen.
pub(super) type Judged<T = String> = Result<T, Doubt>;

impl Finding {
    pub(super) fn at(line: String, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), line: Some(line), hint: None }
    }
}

impl Doubt {
    pub fn fail(line: String, detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fail, findings: vec![Finding::at(line, detail)] }
    }

    pub fn unsure(detail: impl Into<String>) -> Self {
        let finding = Finding { detail: detail.into(), line: None, hint: None };
        Self { verdict: Verdict::CouldNotTell, findings: vec![finding] }
    }

    pub fn at(mut self, line: String) -> Self {
        self.findings[0].line = Some(line);
        self
    }

    pub fn hint(mut self, hint: Option<String>) -> Self {
        self.findings[0].hint = hint;
        self
    }

    /// Fails with each distinct finding, if there is any.
    pub fn unless_empty(all: impl IntoIterator<Item = Finding>) -> Judged<()> {
        let mut findings = Vec::new();
        for finding in all {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
        if findings.is_empty() { Ok(()) } else { Err(Self { verdict: Verdict::Fail, findings }) }
    }
}

/// The oracle's own trouble says nothing about the harness.
impl From<anyhow::Error> for Doubt {
    fn from(error: anyhow::Error) -> Self {
        Self::unsure(one_line(&error)).hint(hints(&error).next().map(str::to_owned))
    }
}

impl Check {
    pub(super) fn new(name: &'static str, judged: Judged) -> Self {
        let Doubt { verdict, findings } = match judged {
            Ok(seen) => Doubt { verdict: Verdict::Pass, ..Doubt::unsure(seen) },
            Err(doubt) => doubt,
        };
        Self { name, verdict, findings }
    }

    pub(super) fn reworded(mut self, reword: impl Fn(&str) -> String) -> Self {
        for Finding { detail, line, hint } in &mut self.findings {
            [detail].into_iter().chain(line).chain(hint).for_each(|text| *text = reword(text));
        }
        self
    }
}
