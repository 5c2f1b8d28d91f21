//! Antigravity's store, written the way the real `agy` writes it.
//!
//! The stand-in, the end-to-end suite and the benchmark all include this module. It shares no code
//! with agbox, so that one mistake cannot be made on both sides of a test.

mod conversation;
mod protobuf;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use jiff::Timestamp;
use serde_json::{Value, json};

pub use conversation::{Conversation, Metadata, Turn};

/// How many conversations survive a start.
pub const CONVERSATION_LIMIT: usize = 500;

const PROJECT_ID: &str = "default-cli-project";
const LATEST: &str = "cache/last_conversations.json";
const PROJECTS: &str = "cache/projects.json";
const SUMMARIES: &str = "cache/conversation_metadata.json";

#[derive(Clone, Debug)]
pub struct Store {
    pub root: Utf8PathBuf,
    /// The next three are what a new version could rename.
    pub conversations_dir: String,
    pub workspace_field: String,
    pub metadata_table: String,
}

impl Store {
    pub fn in_home(home: &Utf8Path) -> Self {
        Self {
            root: home.join(".gemini/antigravity-cli"),
            conversations_dir: "conversations".to_owned(),
            workspace_field: "workspace".to_owned(),
            metadata_table: "trajectory_metadata_blob".to_owned(),
        }
    }

    pub fn database(&self, id: &str) -> Utf8PathBuf {
        self.root.join(&self.conversations_dir).join(format!("{id}.db"))
    }

    pub fn transcript(&self, id: &str) -> Utf8PathBuf {
        self.root.join(format!("brain/{id}/.system_generated/logs/transcript_full.jsonl"))
    }

    pub fn annotation(&self, id: &str) -> Utf8PathBuf {
        self.root.join(format!("annotations/{id}.pbtxt"))
    }

    pub fn prompt_log(&self) -> Utf8PathBuf {
        self.root.join("history.jsonl")
    }

    /// The id of every conversation, sorted.
    pub fn ids(&self) -> Result<Vec<String>> {
        let entries = match self.root.join(&self.conversations_dir).read_dir_utf8() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut ids = Vec::new();
        for entry in entries {
            ids.extend(entry?.file_name().strip_suffix(".db").map(str::to_owned));
        }
        ids.sort();
        Ok(ids)
    }

    /// Marks a conversation as open until the file is dropped.
    pub fn hold_presence(&self, id: &str) -> Result<File> {
        let lock = open_to_append(&self.root.join(format!("presence/{id}.lock")))?;
        // A second process is let in all the same.
        let _ = lock.try_lock();
        Ok(lock)
    }

    /// Adds a file that is sealed and named after no conversation.
    pub fn add_implicit(&self, random: &mut fastrand::Rng) -> Result<()> {
        let mut sealed = [0; 256];
        random.fill(&mut sealed);
        append(&self.root.join(format!("implicit/{}.pb", new_id(random))), &sealed)
    }

    /// One line of the prompt log. A conversation's first prompt has no id yet.
    pub fn prompt_line(
        &self,
        text: &str,
        cwd: &Utf8Path,
        id: Option<&str>,
        at: Timestamp,
    ) -> String {
        let mut line = json!({"display": text, "timestamp": at.as_millisecond()});
        line[&self.workspace_field] = json!(cwd);
        if let Some(id) = id {
            line["conversationId"] = json!(id);
        }
        if text.starts_with('/') {
            line["type"] = json!("slash_command");
        }
        escaped_like_go(line.to_string()) + "\n"
    }

    pub fn log_prompt(&self, text: &str, cwd: &Utf8Path, id: Option<&str>) -> Result<()> {
        append(&self.prompt_log(), self.prompt_line(text, cwd, id, Timestamp::now()).as_bytes())
    }

    /// The conversation that `-c` continues in `cwd`.
    pub fn latest(&self, cwd: &Utf8Path) -> Option<String> {
        self.read_map(LATEST).get(cwd.as_str())?.as_str().map(str::to_owned)
    }

    pub fn set_latest(&self, cwd: &Utf8Path, id: &str) -> Result<()> {
        for (name, value) in [(LATEST, id), (PROJECTS, PROJECT_ID)] {
            let mut map = self.read_map(name);
            if map.insert(cwd.to_string(), json!(value)) != Some(json!(value)) {
                self.write_map(name, &map)?;
            }
        }
        Ok(())
    }

    /// Deletes all but the `limit` conversations with the newest file times.
    pub fn prune(&self, limit: usize) -> Result<()> {
        let mut ids = self.ids()?;
        let excess = ids.len().saturating_sub(limit);
        if excess > 0 {
            ids.sort_by_cached_key(|id| {
                self.database(id).metadata().and_then(|m| m.modified()).ok()
            });
        }
        ids[..excess].iter().try_for_each(|id| self.delete(id))
    }

    pub fn delete(&self, id: &str) -> Result<()> {
        let database = self.database(id);
        let logs = ["db-wal", "db-shm"].map(|extension| database.with_extension(extension));
        let files = [database, self.annotation(id)].into_iter().chain(logs).map(fs::remove_file);
        for removal in files.chain([fs::remove_dir_all(self.root.join("brain").join(id))]) {
            match removal {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => other.with_context(|| format!("cannot delete conversation {id}"))?,
            }
        }
        Ok(())
    }

    /// Adds the title and workspaces of every conversation in sight to the picker's index.
    pub fn summarize(&self) -> Result<()> {
        let mut summaries = self.read_map(SUMMARIES);
        let known = summaries.len();
        for id in self.ids()? {
            if !summaries.contains_key(&id)
                && let Ok(summary) = self.open(&id).and_then(|found| found.summary())
            {
                summaries.insert(id, summary);
            }
        }
        if summaries.len() > known { self.write_map(SUMMARIES, &summaries) } else { Ok(()) }
    }

    fn read_map(&self, name: &str) -> BTreeMap<String, Value> {
        serde_json::from_slice(&fs::read(self.root.join(name)).unwrap_or_default())
            .unwrap_or_default()
    }

    fn write_map(&self, name: &str, map: &BTreeMap<String, Value>) -> Result<()> {
        let path = self.root.join(name);
        let mut draft = tempfile::NamedTempFile::new_in(create_parent(&path)?)?;
        draft.write_all(escaped_like_go(serde_json::to_string_pretty(map)?).as_bytes())?;
        draft.persist(&path).with_context(|| format!("cannot replace {path}"))?;
        Ok(())
    }
}

/// A version 4 UUID.
pub fn new_id(random: &mut fastrand::Rng) -> String {
    let hex = format!("{:032x}", random.u128(..));
    format!("{}-{}-4{}-a{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

fn escaped_like_go(json: String) -> String {
    json.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026")
}

fn create_parent(path: &Utf8Path) -> Result<&Utf8Path> {
    let parent = path.parent().context("a store's files have a directory")?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(parent);
    created.with_context(|| format!("cannot create {parent}"))?;
    Ok(parent)
}

fn open_to_append(path: &Utf8Path) -> Result<File> {
    create_parent(path)?;
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot open {path}"))
}

/// Appends in one write, making the file and its directories if need be.
pub fn append(path: &Utf8Path, bytes: &[u8]) -> Result<()> {
    open_to_append(path)?.write_all(bytes).with_context(|| format!("cannot write to {path}"))
}
