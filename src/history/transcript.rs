//! Reads what was said in one conversation, from the first source of its manifest that has it.

use std::collections::{HashSet, VecDeque};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Serialize;

use super::record::{Record, Taken};
use super::{Conversation, one_line, title};
use crate::error;
use crate::files::{Digest, Lines, MAX_LINE_BYTES, found};
use crate::manifest::PartKind;
use crate::manifest::transcript::{TextKind, TextSource};
use crate::store::fields::Object;
use crate::store::{database, read_claim};
use crate::ui::count;

/// Of prompts, replies and the names of tools; what tools put out is not kept at all.
const MAX_TEXT_BYTES: usize = 32 << 20;
const MAX_STEPS_REMEMBERED: usize = 1 << 18;
const MAX_TOOL_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Entry {
    pub kind: TextKind,
    /// The number of prompts up to and including this entry.
    pub turn: u32,
    #[serde(serialize_with = "as_text")]
    pub time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    pub text: String,
}

fn as_text<S: serde::Serializer>(time: &Option<Timestamp>, out: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.to_string()).serialize(out)
}

#[derive(Debug, Default)]
pub struct Transcript {
    /// The harness's title, else the start of the opening request.
    pub title: String,
    pub opening: String,
    pub turns: u32,
    pub entries: VecDeque<Entry>,
    /// Why some or all of it is missing.
    pub fault: Option<String>,
    /// How many of the manifest's sources were looked at.
    pub(super) sources_tried: usize,
}

impl Transcript {
    /// Never fails: what cannot be read is told in `fault`.
    pub fn read(conversation: Conversation<'_>) -> Self {
        let Conversation { store, id, main, .. } = conversation;
        let (manifest, tree) = (&store.harness.manifest, &store.catalog.tree);
        let mut transcript = Self::default();
        for (index, source) in manifest.transcript.sources.iter().enumerate() {
            let earlier_fault = transcript.fault;
            transcript = Reader::new(source).read(conversation);
            transcript.sources_tried = index + 1;
            if !transcript.entries.is_empty() {
                break;
            }
            transcript.fault = earlier_fault.or(transcript.fault);
        }
        // The harness cannot resume without its database, however good the transcript is.
        if conversation.kind() == PartKind::Sqlite
            && let Err(error) =
                read_claim(&store.harness, PartKind::Sqlite, tree, &main.path, &store.state)
        {
            transcript.fault = Some(describe(&main.path, &error));
        }
        let file = manifest.transcript.title_file.as_ref();
        let named = file.and_then(|file| title::from_file(tree, file, id));
        let within = Some(&transcript.title).filter(|title| !title.is_empty());
        transcript.title = title::tidy(named.as_ref().or(within).unwrap_or(&transcript.opening));
        transcript
    }

    pub fn last_time(&self) -> Option<Timestamp> {
        self.entries.iter().rev().find_map(|entry| entry.time)
    }
}

fn describe(path: &str, error: &anyhow::Error) -> String {
    format!("{path}: {}", error::causes(error).next().unwrap_or_default())
}

struct Reader<'a> {
    source: &'a TextSource,
    transcript: Transcript,
    seen: HashSet<Digest>,
    bytes: usize,
    overflowed: bool,
    /// The rule that gave the title. An earlier rule outranks a later one.
    title_rule: usize,
}

impl<'a> Reader<'a> {
    fn new(source: &'a TextSource) -> Self {
        let (transcript, seen) = Default::default();
        Self { source, transcript, seen, bytes: 0, overflowed: false, title_rule: usize::MAX }
    }

    fn read(mut self, conversation: Conversation<'_>) -> Transcript {
        let Some(path) = conversation.path_of(self.source) else { return self.transcript };
        let outcome = match &self.source.query {
            Some(query) => self.read_rows(conversation, &path, query),
            None => self.read_lines(conversation, &path),
        };
        let outcome = outcome.and_then(|()| {
            let limit = MAX_TEXT_BYTES >> 20;
            ensure!(!self.overflowed, "only the last {limit} MiB of its text are read");
            Ok(())
        });
        Transcript { fault: outcome.err().map(|error| describe(&path, &error)), ..self.transcript }
    }

    fn read_lines(&mut self, conversation: Conversation<'_>, path: &str) -> Result<()> {
        let Some(file) = found(conversation.store.catalog.tree.open(path))? else { return Ok(()) };
        let mut lines = Lines::new(file);
        let (mut sound, mut broken, mut long) = (0usize, 0, 0);
        while let Some(line) = lines.next_line()? {
            match Object::parse(line.text) {
                Ok(object) => {
                    sound += 1;
                    self.add(&Record::Json(object));
                }
                Err(_) if line.too_long => long += 1,
                Err(_) if line.text.is_empty() => {}
                // The harness may be writing it just now.
                Err(_) if !line.terminated && sound > 0 => {}
                Err(_) => broken += 1,
            }
        }
        ensure!(broken == 0, "{} cannot be read", count(broken, "line"));
        ensure!(long == 0, "{} over {} MiB left out", count(long, "line"), MAX_LINE_BYTES >> 20);
        Ok(())
    }

    fn read_rows(&mut self, conversation: Conversation<'_>, path: &str, query: &str) -> Result<()> {
        let store = conversation.store;
        if store.catalog.tree.metadata(path)?.is_none() {
            return Ok(());
        }
        database::read(&store.catalog.tree, path, &store.state, |connection| {
            let mut statement = connection.prepare(query)?;
            let mut rows = statement.query([])?;
            while let Some(row) = rows.next()? {
                let value = row.get_ref(0)?.as_bytes().unwrap_or_default();
                self.add(&Object::parse(value).map_or(Record::Protobuf(value), Record::Json));
            }
            Ok(())
        })
    }

    fn add(&mut self, record: &Record<'_>) {
        let source = self.source;
        for (index, rule) in source.rules.iter().enumerate() {
            for taken in record.take(rule) {
                if rule.is == TextKind::Title {
                    if index <= self.title_rule {
                        (self.title_rule, self.transcript.title) = (index, taken.text);
                    }
                } else if !self.is_repeat(record, index, &taken) {
                    let time = source.time.as_ref().and_then(|path| record.time(path));
                    self.push(rule.is, time, taken);
                }
            }
        }
    }

    fn is_repeat(&mut self, record: &Record<'_>, rule: usize, taken: &Taken) -> bool {
        let Some(step) = self.source.step.as_ref().and_then(|path| record.scalar(path)) else {
            return false;
        };
        if self.seen.len() >= MAX_STEPS_REMEMBERED {
            self.seen.clear();
        }
        let tool = taken.tool.as_deref().unwrap_or_default();
        !self.seen.insert(Digest::of_all([&*step, &rule.to_string(), tool, &taken.text]))
    }

    fn push(&mut self, kind: TextKind, time: Option<Timestamp>, Taken { tool, text }: Taken) {
        let transcript = &mut self.transcript;
        if kind == TextKind::Prompt {
            transcript.turns = transcript.turns.saturating_add(1);
            if transcript.turns == 1 {
                transcript.opening.clone_from(&text);
            }
        }
        let tool = tool.map(|name| one_line(&name, MAX_TOOL_CHARS));
        let text = if kind == TextKind::Tool { one_line(&text, MAX_TOOL_CHARS) } else { text };
        let weight = |entry: &Entry| {
            size_of::<Entry>() + entry.text.len() + entry.tool.as_ref().map_or(0, String::len)
        };
        let entry = Entry { kind, turn: transcript.turns, time, tool, text };
        self.bytes += weight(&entry);
        transcript.entries.push_back(entry);
        // The end is what a reader carries on from.
        while self.bytes > MAX_TEXT_BYTES
            && let Some(oldest) = transcript.entries.pop_front()
        {
            self.bytes -= weight(&oldest);
            self.overflowed = true;
        }
    }
}
