//! `agbox history`, `show` and `search`.

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;
use rayon::prelude::*;
use serde_json::json;

use super::{print, print_json};
use crate::environment::Environment;
use crate::history::{self, Archive, Hit, Overview, Query, Scope, markdown};
use crate::plan::workspace::Workspace;
use crate::ui::{Ui, count, printable, wants_color};

const TITLE_CHARS: usize = 60;

#[derive(clap::Args)]
pub struct Filter {
    /// Every workspace, not only this one
    #[arg(long, short)]
    all: bool,
    /// Only this harness
    #[arg(long, value_name = "NAME")]
    harness: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  agbox history                          this workspace, every harness
  agbox history --all --harness claude   Claude Code's, wherever they were held
  agbox history --json | jq -r '.conversations[0].id'")]
pub struct List {
    #[command(flatten)]
    filter: Filter,
    /// List only the newest so many
    #[arg(long, short = 'n', value_name = "NUMBER")]
    limit: Option<usize>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  agbox show 646a5ecc | less
  agbox show 646a --json | jq -r '.entries[] | select(.kind == \"prompt\") | .text'")]
pub struct Show {
    /// A conversation's id, or the start of it
    id: String,
    /// Look only in this harness
    #[arg(long, value_name = "NAME")]
    harness: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  agbox search cart total        conversations that have both words
  agbox search --all C++ 购物车  words are literal, in any case
  agbox search -- --force        a word that looks like an option")]
pub struct Search {
    /// Words that must all occur in a conversation's prompts or replies
    #[arg(required = true)]
    words: Vec<String>,
    #[command(flatten)]
    filter: Filter,
    /// Show only the best so many
    #[arg(long, short = 'n', value_name = "NUMBER", default_value_t = 20)]
    limit: usize,
}

impl Filter {
    fn scope(&self, env: &Environment) -> Result<Scope> {
        let workspace = (!self.all).then(|| Workspace::find(env)).transpose()?;
        Ok(Scope { workspace, harness: self.harness.clone() })
    }

    fn note_nothing(&self, what: &str, ui: Ui) {
        match self.all {
            true => ui.note(what),
            false => ui.note(format!("{what} in this workspace; --all looks in every one")),
        }
    }
}

impl List {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let Self { filter, limit } = self;
        let found = history::list(env, &filter.scope(env)?, limit.unwrap_or(usize::MAX), ui)?;
        if filter.json {
            print_json(&found)?;
        } else if found.conversations.is_empty() && !found.more {
            filter.note_nothing("no conversations", ui);
        } else {
            let table = Table::new(found.conversations.iter(), filter.all, env);
            let rows = found.conversations.par_iter().map(|row| table.row(row) + "\n");
            let text = table.header() + "\n" + &rows.collect::<String>();
            std::io::stdout().write_all(text.as_bytes())?;
        }
        found.warn_of_damage(ui);
        Ok(0)
    }
}

impl Show {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let archive = Archive::open(env, self.harness.as_deref(), ui)?;
        let conversation = archive.find(&self.id)?;
        let transcript = conversation.read();
        match self.json {
            true => print_json(&json!({
                "id": conversation.id,
                "harness": conversation.harness(),
                "workspace": conversation.workspace(),
                "parent": conversation.owner.parent,
                "title": transcript.title,
                "turns": transcript.turns,
                "fault": transcript.fault,
                "entries": transcript.entries,
            }))?,
            false => print(markdown::conversation(conversation, &transcript))?,
        }
        let Some(fault) = &transcript.fault else { return Ok(0) };
        ui.warn(format!("conversation {} is damaged: {fault}", conversation.id));
        Ok(transcript.entries.is_empty().into())
    }
}

impl Search {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let Self { words, filter, limit } = self;
        let query = Query::new(&words.join(" "))?;
        let found = history::search(env, &filter.scope(env)?, &query, limit, ui)?;
        if filter.json {
            print_json(&found)?;
        } else if found.conversations.is_empty() && !found.more {
            filter.note_nothing("nothing found", ui);
        } else {
            let hits = found.conversations.iter();
            let table = Table::new(hits.clone().map(|hit| &hit.conversation), filter.all, env);
            let color = env.terminals.stdout && wants_color(env);
            let lines = |hit: &Hit| {
                format!("{}\n    {}\n", table.row(&hit.conversation), snippet(hit, color))
            };
            let text = table.header() + "\n" + &hits.map(lines).collect::<String>();
            std::io::stdout().write_all(text.as_bytes())?;
            if found.more {
                ui.note(format!("these are the best {limit}; --limit shows more"));
            }
        }
        found.warn_of_damage(ui);
        Ok(0)
    }
}

fn snippet(Hit { snippet, subagent, .. }: &Hit, color: bool) -> String {
    let (on, off) = if color { ("\x1b[1;33m", "\x1b[0m") } else { ("**", "**") };
    let mut line = match subagent {
        Some(id) => format!("subagent {}: ", printable(id)),
        None => format!("turn {}: ", snippet.turn),
    };
    let mut done = 0;
    for place in &snippet.highlights {
        let (before, word) = (&snippet.text[done..place.start], &snippet.text[place.clone()]);
        line.extend([&printable(before), on, &printable(word), off]);
        done = place.end;
    }
    line + &printable(&snippet.text[done..])
}

/// Lays conversations out one to a line, fit for a terminal.
pub struct Table<'a> {
    id_width: usize,
    harness_width: usize,
    /// Present when each row names its directory.
    home: Option<&'a Environment>,
    now: Timestamp,
}

impl<'a> Table<'a> {
    pub fn new<'b>(
        rows: impl Iterator<Item = &'b Overview>,
        with_directory: bool,
        env: &'a Environment,
    ) -> Self {
        let widest = |(id, harness): (usize, usize), row: &Overview| {
            (id.max(row.short_id().len()), harness.max(row.harness.len()))
        };
        let (id_width, harness_width) = rows.fold(("ID".len(), "HARNESS".len()), widest);
        Self { id_width, harness_width, home: with_directory.then_some(env), now: Timestamp::now() }
    }

    fn header(&self) -> String {
        self.columns("ID", "AGE", "HARNESS", "TURNS", "TITLE")
    }

    pub fn row(&self, row: &Overview) -> String {
        let title = history::one_line(&row.title, TITLE_CHARS);
        let age = age(self.now.as_second() - row.updated.as_second());
        let mut line =
            self.columns(row.short_id(), &age, &row.harness, &row.turns.to_string(), &title);
        if row.subagents > 0 {
            line += &format!(" (+{})", count(row.subagents as usize, "subagent"));
        }
        if let Some((env, dir)) = self.home.zip(row.workspace.as_ref()) {
            line.extend(["  [", &env.abbreviate(dir).replace('\n', "\\n"), "]"]);
        }
        printable(line.trim_end()).into_owned()
    }

    fn columns(&self, id: &str, age: &str, harness: &str, turns: &str, title: &str) -> String {
        let Self { id_width, harness_width, .. } = *self;
        format!("{id:id_width$}  {age:>4}  {harness:harness_width$}  {turns:>5}  {title}")
    }
}

fn age(seconds: i64) -> String {
    const DAY: i64 = 24 * 3_600;
    let units = [(365 * DAY, "y"), (DAY, "d"), (3_600, "h"), (60, "m")];
    let unit = units.into_iter().find(|(length, _)| seconds >= *length);
    unit.map_or("now".to_owned(), |(length, name)| format!("{}{name}", seconds / length))
}
