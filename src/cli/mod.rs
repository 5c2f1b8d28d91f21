//! The command line: arguments as typed, handed to the library, and an exit status back.

mod carry_on;
mod continuity;
mod doctor;
mod history;
mod maintenance;
mod manifest;
mod oracle;
mod profile;
mod reference;
mod run;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::environment::Environment;
use crate::ui::{Ui, print};

/// Run a coding agent in a container, and keep its history on the host
#[derive(Parser)]
#[command(name = "agbox", version, max_term_width = 100)]
#[command(after_help = "\
Examples:
  agbox run              Start agy in a box around this project
  agbox run claude       The same with Claude Code
  agbox search cart      Find a conversation, of any harness
  agbox doctor           Check that everything is in place")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Start a harness in a box around this workspace, and save its history to the host
    Run(run::Run),
    /// Open a shell, or run a command, in the same box
    Shell(run::Shell),
    /// Check, after an upgrade, that a harness still keeps history as its manifest says
    Oracle(oracle::Oracle),
    /// List live runs, and anything held or not yet published
    Status(maintenance::Status),
    /// Publish what is waiting, settle a conflict, or undo a replacement
    Recover(maintenance::Recover),
    /// Drop box homes and copies that hold nothing unpublished
    Gc(crate::maintenance::gc::Options),
    /// List this workspace's conversations, of every harness, the newest first
    History(history::List),
    /// Print a conversation as Markdown
    Show(history::Show),
    /// Search prompts and replies
    Search(history::Search),
    /// Continue a conversation in a box, with its own harness and in its own directory
    Resume(carry_on::Resume),
    /// Write HANDOFF.md, from which another agent or harness can carry on
    Handoff(continuity::Handoff),
    /// Keep lasting notes on you and the project as knowledge items
    #[command(subcommand)]
    Knowledge(continuity::Knowledge),
    /// List, show and check the descriptions of harnesses
    #[command(subcommand)]
    Manifest(manifest::Command),
    /// List and make profiles, each with its own settings and login
    #[command(subcommand)]
    Profile(profile::Command),
    /// Make an image with a harness in it
    Build(run::Build),
    /// Check the engines, the harness, its store and its login
    Doctor(doctor::Doctor),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man {
        /// Write a page for every command into this directory instead
        #[arg(long)]
        dir: Option<camino::Utf8PathBuf>,
    },
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let on_error = match command {
        Command::Run(_) | Command::Shell(_) | Command::Resume(_) => crate::run::CANNOT_LAUNCH,
        Command::Oracle(_) => oracle::COULD_NOT_TELL,
        _ => 1,
    };
    crate::files::start_workers();
    let mut ui = Ui::default();
    let outcome = Environment::capture().and_then(|env| {
        ui = Ui::new(&env);
        if matches!(
            command,
            Command::History(_) | Command::Show(_) | Command::Search(_) | Command::Handoff(_)
        ) {
            maintenance::mention_unpublished(&env, ui);
        }
        dispatch(command, &env, ui)
    });
    ExitCode::from(match outcome {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => 0,
        Err(error) => {
            ui.error(&error);
            on_error
        }
    })
}

/// Each command returns its exit status.
fn dispatch(command: Command, env: &Environment, ui: Ui) -> Result<u8> {
    match command {
        Command::Run(command) => command.execute(env, ui),
        Command::Shell(command) => command.execute(env, ui),
        Command::Oracle(command) => command.execute(env, ui),
        Command::Status(command) => command.execute(env, ui),
        Command::Recover(command) => command.execute(env, ui),
        Command::Gc(options) => maintenance::collect(options, env, ui),
        Command::History(command) => command.execute(env, ui),
        Command::Show(command) => command.execute(env, ui),
        Command::Search(command) => command.execute(env, ui),
        Command::Resume(command) => command.execute(env, ui),
        Command::Handoff(command) => command.execute(env, ui),
        Command::Knowledge(command) => command.execute(env, ui),
        Command::Manifest(command) => command.execute(env, ui),
        Command::Profile(command) => command.execute(env, ui),
        Command::Build(command) => command.execute(env, ui),
        Command::Doctor(command) => command.execute(env),
        Command::Completions { shell } => reference::completions(shell),
        Command::Man { dir } => reference::manual(dir.as_deref()),
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe)
}

/// Writes one line of JSON. What a terminal would obey is escaped, and decodes to what it was.
fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string(value)?;
    let mut line = String::with_capacity(json.len() + 1);
    let mut done = 0;
    for (at, obeyed) in json.match_indices(crate::ui::is_obeyed) {
        let units = obeyed.encode_utf16().map(|unit| format!("\\u{unit:04x}"));
        line.extend([&json[done..at], &units.collect::<String>()]);
        done = at + obeyed.len();
    }
    line.extend([&json[done..], "\n"]);
    Ok(std::io::stdout().write_all(line.as_bytes())?)
}

/// Writes rows in aligned columns.
fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    print(rows.iter().map(line).collect::<String>())
}
