//! A stand-in for Antigravity's `agy`: its options, its store, and misbehaviour on request.
//!
//! It is test code and no part of the installed binary.

mod model;
mod script;
mod session;
#[allow(dead_code, reason = "the suite and the benchmark use the rest")]
mod store;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use clap::Parser;
use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::unistd::Pid;

use script::{Action, Step};
use session::{ModelFailed, Session};
use store::{CONVERSATION_LIMIT, Store};

const VERSION: &str = "1.5.0-stand-in";

/// A stand-in for Antigravity's agy
#[derive(Parser)]
#[command(name = "agy", after_help = script::HELP)]
struct Arguments {
    /// Answer one prompt and exit
    #[arg(short, long, value_name = "PROMPT", conflicts_with = "prompt_interactive")]
    print: Option<String>,
    /// Answer a prompt, then read more
    #[arg(short = 'i', long, value_name = "PROMPT")]
    prompt_interactive: Option<String>,
    /// Continue this directory's latest conversation
    #[arg(short, long = "continue")]
    continue_latest: bool,
    /// Continue this conversation, or start a new one if there is none
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// Name another workspace
    #[arg(long, value_name = "DIR")]
    add_dir: Vec<Utf8PathBuf>,
    #[arg(long, value_parser = ["text", "json"], default_value = "text")]
    output_format: String,
    #[arg(long)]
    dangerously_skip_permissions: bool,
    #[arg(long)]
    version: bool,
    /// Misbehave; AGY_STAND_IN holds more actions
    #[arg(long, value_name = "ACTION")]
    stand_in: Vec<Action>,
}

fn main() -> ExitCode {
    ExitCode::from(run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("agy: {error:#}");
        if error.is::<ModelFailed>() { 3 } else { 1 }
    }))
}

fn run(arguments: Arguments) -> Result<u8> {
    if arguments.version {
        return say(VERSION).map(|()| 0);
    }
    let home = Utf8PathBuf::from(std::env::var("HOME").context("HOME is not set")?);
    let mut store = Store::in_home(&home);
    let (mut limit, mut saves, mut steps) = (CONVERSATION_LIMIT, true, Vec::new());
    for action in script::from_environment()?.into_iter().chain(arguments.stand_in) {
        match action {
            Action::SaveNothing => saves = false,
            Action::ConversationsDir(name) => store.conversations_dir = name,
            Action::WorkspaceField(name) => store.workspace_field = name,
            Action::MetadataTable(name) => store.metadata_table = name,
            Action::Limit(number) => limit = number,
            Action::IgnoreSignals => {
                (SigSet::from(Signal::SIGHUP) | Signal::SIGINT | Signal::SIGTERM).thread_block()?
            }
            Action::Step(step) => steps.push(step),
        }
    }
    store.prune(limit)?;
    store.summarize()?;

    let cwd = logical_cwd()?;
    let latest = || store.latest(&cwd).filter(|_| arguments.continue_latest);
    let wanted = arguments.conversation.or_else(latest);
    let workspaces = [cwd].into_iter().chain(arguments.add_dir).collect();
    let mut session = Session::start(store, workspaces, wanted, saves)?;
    match arguments.print {
        Some(prompt) if arguments.output_format == "json" => {
            let reply = session.ask(&prompt)?;
            say(serde_json::json!({"conversation_id": session.id(), "response": reply}))?
        }
        Some(prompt) => say(session.ask(&prompt)?)?,
        None => converse(&mut session, arguments.prompt_interactive)?,
    }
    take_steps(&mut session, steps)
}

/// `PWD` while it names the current directory, as Go's `os.Getwd` has it.
fn logical_cwd() -> Result<Utf8PathBuf> {
    let resolved = Utf8PathBuf::try_from(std::env::current_dir()?)?;
    let logical = std::env::var("PWD").ok().map(Utf8PathBuf::from);
    let identity = |dir: &Utf8PathBuf| dir.metadata().ok().map(|dir| (dir.dev(), dir.ino()));
    let is_current = |pwd: &Utf8PathBuf| identity(pwd) == identity(&resolved);
    Ok(logical.filter(is_current).unwrap_or(resolved))
}

fn converse(session: &mut Session, first: Option<String>) -> Result<()> {
    if let Some(prompt) = first {
        say(session.ask(&prompt)?)?;
    }
    loop {
        let mut stdout = std::io::stdout();
        stdout.write_all(b"> ")?;
        stdout.flush()?;
        let mut line = String::new();
        if std::io::stdin().read_line(&mut line)? == 0 {
            return say("");
        }
        match line.trim() {
            "" => {}
            "/quit" | "/exit" => return Ok(()),
            typed => type_line(session, typed)?,
        }
    }
}

fn type_line(session: &mut Session, line: &str) -> Result<()> {
    session.log(line)?;
    match line {
        "/rewind" => session.rewind(),
        command if command.starts_with('/') => Ok(()),
        prompt => say(session.ask(prompt)?),
    }
}

fn take_steps(session: &mut Session, steps: Vec<Step>) -> Result<u8> {
    for step in steps {
        match step {
            Step::Type(line) => type_line(session, &line)?,
            Step::Subagent(prompt) => session.run_subagent(&prompt)?,
            Step::Run(command) => {
                let status = Command::new("/bin/sh").args(["-c", &command]).status()?;
                if !status.success() {
                    return Ok(status.code().unwrap_or(1).try_into()?);
                }
            }
            Step::Wait(file) => {
                say("waiting")?;
                while !file.exists() {
                    std::thread::sleep(Duration::from_millis(20));
                }
            }
            Step::Stop => kill(Pid::from_raw(0), Signal::SIGTSTP)?,
            Step::Kill => raise(Signal::SIGKILL)?,
            Step::Exit(code) => return Ok(code),
        }
    }
    Ok(0)
}

fn say(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}
