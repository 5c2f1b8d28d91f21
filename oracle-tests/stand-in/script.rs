//! The misbehaviour that a test can ask of the stand-in, with `--stand-in` or `AGY_STAND_IN`.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use camino::Utf8PathBuf;

pub const HELP: &str = "\
Stand-in actions that change the whole run:
  save-nothing            keep no conversation and no index entry
  conversations-dir=NAME  keep databases in another directory
  workspace-field=NAME    rename that field of the prompt log
  metadata-table=NAME     rename that table of the database
  limit=N                 keep N conversations at the start, not 500
  ignore-signals          outlive HUP, INT and TERM

Stand-in actions taken in order after the prompts, with the conversation still open:
  type=PROMPT             one more turn, as if typed
  subagent=PROMPT         a conversation that names only its parent
  run=COMMAND             run a shell command; exit as it did if it fails
  wait=FILE               print `waiting`, then wait until the file exists
  stop                    suspend the process group, as a harness does on Ctrl-Z
  kill                    die by SIGKILL, leaving new rows in the write-ahead log
  exit=N                  close the conversation and exit with N";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    SaveNothing,
    ConversationsDir(String),
    WorkspaceField(String),
    MetadataTable(String),
    Limit(usize),
    IgnoreSignals,
    Step(Step),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Type(String),
    Subagent(String),
    Run(String),
    Wait(Utf8PathBuf),
    Stop,
    Kill,
    Exit(u8),
}

impl FromStr for Action {
    type Err = anyhow::Error;

    fn from_str(word: &str) -> Result<Self> {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        Ok(match name {
            "save-nothing" => Self::SaveNothing,
            "conversations-dir" => Self::ConversationsDir(value.into()),
            "workspace-field" => Self::WorkspaceField(value.into()),
            "metadata-table" => Self::MetadataTable(value.into()),
            "limit" => Self::Limit(value.parse()?),
            "ignore-signals" => Self::IgnoreSignals,
            "type" => Self::Step(Step::Type(value.into())),
            "subagent" => Self::Step(Step::Subagent(value.into())),
            "run" => Self::Step(Step::Run(value.into())),
            "wait" => Self::Step(Step::Wait(value.into())),
            "stop" => Self::Step(Step::Stop),
            "kill" => Self::Step(Step::Kill),
            "exit" => Self::Step(Step::Exit(value.parse()?)),
            _ => bail!("no action is called `{name}`; --help lists them"),
        })
    }
}

/// The actions in `AGY_STAND_IN`, which is split into words as a shell would.
pub fn from_environment() -> Result<Vec<Action>> {
    let script = std::env::var("AGY_STAND_IN").unwrap_or_default();
    let words = shlex::split(&script).context("AGY_STAND_IN has an unclosed quote")?;
    words.iter().map(|word| word.parse()).collect()
}
