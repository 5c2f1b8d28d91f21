//! One conversation: its database, its transcripts and its title.

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use rusqlite::{Connection, OpenFlags, params};
use serde_json::{Value, json};

use super::protobuf::{self, DONE, PLANNER_RESPONSE, Step, TrajectoryMetadata, USER_INPUT};
use super::{PROJECT_ID, Store, append};

const SCHEMA: &str = "
    PRAGMA user_version = 1;
    CREATE TABLE trajectory_meta (
        trajectory_id text PRIMARY KEY, cascade_id text, trajectory_type integer, source integer);
    CREATE TABLE steps (
        idx integer PRIMARY KEY, step_type integer NOT NULL DEFAULT 0,
        status integer NOT NULL DEFAULT 0, has_subtrajectory numeric NOT NULL DEFAULT false,
        metadata blob, error_details blob, permissions blob, task_details blob, render_info blob,
        step_payload blob, step_format integer NOT NULL DEFAULT 0);
    CREATE INDEX idx_steps_status ON steps (status);
    CREATE INDEX idx_steps_step_type ON steps (step_type);
    CREATE TABLE gen_metadata (idx integer PRIMARY KEY, data blob, size integer NOT NULL DEFAULT 0);
    CREATE TABLE executor_metadata (idx integer PRIMARY KEY, data blob);
    CREATE TABLE parent_references (idx integer PRIMARY KEY, data blob);
    CREATE TABLE battle_mode_infos (idx integer PRIMARY KEY, data blob);";

/// What Go's `net/url` escapes in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'$')
    .remove(b'&')
    .remove(b'+')
    .remove(b',')
    .remove(b':')
    .remove(b';')
    .remove(b'=')
    .remove(b'@');

#[derive(Clone, Debug)]
pub struct Metadata {
    pub id: String,
    /// The current directory, then each `--add-dir`. Old conversations have none.
    pub workspaces: Vec<Utf8PathBuf>,
    pub parent: Option<String>,
    pub created: Timestamp,
}

impl Metadata {
    pub fn new(id: String, workspace: &Utf8Path) -> Self {
        Self { id, workspaces: vec![workspace.to_owned()], parent: None, created: Timestamp::now() }
    }

    fn encode(&self) -> Vec<u8> {
        let uri =
            |path: &Utf8PathBuf| format!("file://{}", utf8_percent_encode(path.as_str(), ESCAPED));
        let uris = self.workspaces.iter().map(uri);
        let message = TrajectoryMetadata {
            workspaces: uris.clone().map(|folder_uri| protobuf::Workspace { folder_uri }).collect(),
            created: Some(self.created.into()),
            parent_id: self.parent.clone().unwrap_or_default(),
            root_id: self.parent.clone().unwrap_or_else(|| self.id.clone()),
            workspace_uris: uris.collect(),
            project_id: PROJECT_ID.to_owned(),
        };
        message.encode_to_vec()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    pub prompt: String,
    pub reply: String,
}

/// An open conversation. New rows stay in the write-ahead log until it is dropped.
pub struct Conversation {
    pub id: String,
    store: Store,
    database: Connection,
}

impl Store {
    pub fn create(&self, metadata: &Metadata) -> Result<Conversation> {
        // Made here for its mode; SQLite would make it readable by all.
        append(&self.database(&metadata.id), b"")?;
        let conversation = self.open(&metadata.id)?;
        let (database, table) = (&conversation.database, &self.metadata_table);
        database.execute_batch(&format!(
            "PRAGMA page_size = 32768; PRAGMA journal_mode = WAL; BEGIN; {SCHEMA}
             CREATE TABLE {table} (id text PRIMARY KEY DEFAULT 'main', data blob);"
        ))?;
        database.execute("INSERT INTO trajectory_meta VALUES (?1, ?1, 4, 0)", [&metadata.id])?;
        database
            .execute(&format!("INSERT INTO {table} (data) VALUES (?1)"), [metadata.encode()])?;
        database.execute_batch("COMMIT")?;
        Ok(conversation)
    }

    pub fn open(&self, id: &str) -> Result<Conversation> {
        let path = self.database(id);
        let database = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)
            .with_context(|| format!("cannot open {path}"))?;
        database.execute_batch("PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 0;")?;
        Ok(Conversation { id: id.to_owned(), store: self.clone(), database })
    }
}

impl Conversation {
    pub fn turns(&self) -> Result<Vec<Turn>> {
        // A writer that was killed at its start leaves a database without tables.
        if !self.database.table_exists(None, "steps")? {
            return Ok(Vec::new());
        }
        let mut query = self.database.prepare("SELECT step_payload FROM steps ORDER BY idx")?;
        let mut turns = Vec::new();
        for payload in query.query_map([], |row| row.get::<_, Vec<u8>>(0))? {
            let step = Step::decode(payload?.as_slice())?;
            if let Some(input) = step.input {
                turns.push(Turn { prompt: input.text, reply: String::new() });
            } else if let (Some(response), Some(turn)) = (step.response, turns.last_mut()) {
                turn.reply = response.text;
            }
        }
        Ok(turns)
    }

    pub fn add_turn(&self, turn: &Turn, at: Timestamp) -> Result<()> {
        let index: i64 =
            self.database.query_row("SELECT count(*) FROM steps", [], |row| row.get(0))?;
        let step = |kind| Step {
            kind,
            status: DONE,
            metadata: Some(protobuf::StepMetadata { created: Some(at.into()) }),
            ..Step::default()
        };
        let input = Some(protobuf::Input { text: turn.prompt.clone() });
        let response = Some(protobuf::Response { text: turn.reply.clone() });
        let steps =
            [Step { input, ..step(USER_INPUT) }, Step { response, ..step(PLANNER_RESPONSE) }];
        let transaction = self.database.unchecked_transaction()?;
        for (index, step) in (index..).zip(steps) {
            transaction.execute(
                "INSERT INTO steps (idx, step_type, status, step_payload) VALUES (?1, ?2, ?3, ?4)",
                params![index, step.kind, step.status, step.encode_to_vec()],
            )?;
        }
        transaction.commit()?;
        self.transcribe(index, turn, at)?;
        let annotation = self.store.annotation(&self.id);
        if !annotation.exists() {
            let title: String = turn.prompt.chars().take(60).collect();
            append(&annotation, format!("title:{}\n", json!(title)).as_bytes())?;
        }
        Ok(())
    }

    /// Drops the last turn from the database; the transcripts keep it.
    pub fn rewind(&self) -> Result<()> {
        let shrink = "DELETE FROM steps WHERE idx >= (SELECT count(*) FROM steps) - 2; VACUUM;";
        Ok(self.database.execute_batch(shrink)?)
    }

    pub fn is_intact(&self) -> Result<bool> {
        let verdict: String =
            self.database.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
        Ok(verdict == "ok")
    }

    pub fn workspace_uris(&self) -> Result<Vec<String>> {
        let query = format!("SELECT data FROM {} WHERE id = 'main'", self.store.metadata_table);
        let data: Vec<u8> = self.database.query_row(&query, [], |row| row.get(0))?;
        Ok(TrajectoryMetadata::decode(data.as_slice())?.workspace_uris)
    }

    pub(super) fn summary(&self) -> Result<Value> {
        let title = std::fs::read_to_string(self.store.annotation(&self.id)).unwrap_or_default();
        Ok(json!({"title": title.trim_end(), "workspaces": self.workspace_uris()?}))
    }

    fn transcribe(&self, index: i64, turn: &Turn, at: Timestamp) -> Result<()> {
        let time = at.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let line = |index: i64, source: &str, kind: &str, content: &str| {
            let line = json!({
                "step_index": index,
                "source": source,
                "type": kind,
                "status": "DONE",
                "created_at": time,
                "content": content,
            });
            format!("{line}\n")
        };
        let request = format!(
            "<USER_REQUEST>\n{}\n</USER_REQUEST>\n<ADDITIONAL_METADATA>\n\
             The current local time is: {time}.\n</ADDITIONAL_METADATA>",
            turn.prompt
        );
        let lines = line(index, "USER_EXPLICIT", "USER_INPUT", &request)
            + &line(index + 1, "MODEL", "PLANNER_RESPONSE", &turn.reply);
        let full = self.store.transcript(&self.id);
        append(&full, lines.as_bytes())?;
        append(&full.with_file_name("transcript.jsonl"), lines.as_bytes())
    }
}
