//! The private cache of each conversation's summary and text, with FTS5 over its words.
//!
//! One command at a time holds it, so it can be thrown away whenever it turns out to be damaged.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::time::Duration;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use rusqlite::{Connection, OpenFlags, params};

use super::words::{OVERFLOW, Query};
use crate::environment::Environment;
use crate::error::Hint;
use crate::files::{create_private_dir, found, private_file};
use crate::store::database::remove_sidecars;
use crate::ui::Ui;

/// The number changes with the schema and with anything that decides what is stored.
const FILE: &str = "history.v1.db";
const LOCK_FILE: &str = "history.lock";
const SILENT_WAIT: Duration = Duration::from_secs(1);

const SCHEMA: &str = "
    PRAGMA page_size = 16384;
    PRAGMA auto_vacuum = FULL;
    BEGIN;
    CREATE TABLE conversations (
        key INTEGER PRIMARY KEY AUTOINCREMENT, harness TEXT, id TEXT, fingerprint INTEGER,
        sources_tried INTEGER, searchable INTEGER, title TEXT, turns INTEGER, active INTEGER,
        fault TEXT);
    CREATE TABLE texts (key INTEGER PRIMARY KEY, first_turn INTEGER, body TEXT);
    CREATE VIRTUAL TABLE terms USING fts5(
        prompts, replies, content = '', contentless_delete = 1, tokenize = 'ascii');
    INSERT INTO terms (terms, rank) VALUES ('hashsize', 16777216);
    PRAGMA user_version = 1;
    COMMIT;";

/// The right to use the index.
pub struct Lease {
    path: Utf8PathBuf,
    _lock: File,
}

impl Lease {
    pub fn take(env: &Environment, ui: Ui) -> Result<Self> {
        let dir = env.cache_dir();
        let lock = create_private_dir(&dir)
            .and_then(|()| lock(&dir.join(LOCK_FILE), ui))
            .hint("set XDG_CACHE_HOME to a directory that you can write")?;
        Ok(Self { path: dir.join(FILE), _lock: lock })
    }

    pub fn path(&self) -> &Utf8Path {
        &self.path
    }

    pub fn discard(&self) -> Result<()> {
        let removed =
            remove_sidecars(&self.path).and_then(|()| found(std::fs::remove_file(&self.path)));
        removed.map(drop).with_context(|| format!("cannot remove {}", self.path))
    }
}

fn lock(path: &Utf8Path, ui: Ui) -> Result<File> {
    let file = private_file().open(path).with_context(|| format!("cannot open {path}"))?;
    if let Err(TryLockError::WouldBlock | TryLockError::Error(_)) = file.try_lock() {
        let (waiting, done) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || {
            if done.recv_timeout(SILENT_WAIT) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                ui.note("waiting for another agbox, which is updating the history index");
            }
        });
        file.lock().with_context(|| format!("cannot lock {path}"))?;
        drop(waiting);
    }
    Ok(file)
}

/// What is remembered of one conversation.
#[derive(Debug)]
pub struct Row {
    pub key: i64,
    pub fingerprint: i64,
    pub sources_tried: u32,
    /// Its text is indexed too. Listing alone does not go to that trouble.
    pub searchable: bool,
    pub title: String,
    pub turns: u32,
    /// Milliseconds since 1970.
    pub active: i64,
    pub fault: Option<String>,
}

/// Prompts and replies in one string, each after its mark.
pub struct Text {
    /// The number of prompts that came before the body.
    pub first_turn: u32,
    pub body: String,
}

impl Text {
    pub const PROMPT: char = '\u{1}';
    pub const REPLY: char = '\u{2}';
    pub const MARKS: [char; 2] = [Self::PROMPT, Self::REPLY];
}

pub struct Searchable {
    pub text: Text,
    pub prompt_terms: String,
    pub reply_terms: String,
}

/// By harness, then by id.
pub type Rows = HashMap<String, HashMap<String, Row>>;

pub struct Index(Connection);

impl Index {
    pub fn open(lease: &Lease) -> Result<Self> {
        // SQLite would make it readable by all.
        private_file().open(&lease.path).with_context(|| format!("cannot open {}", lease.path))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&lease.path, flags)?;
        connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL",
        )?;
        if connection.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0))? == 0 {
            connection.execute_batch(SCHEMA)?;
        }
        Ok(Self(connection))
    }

    pub fn rows(&self) -> Result<Rows> {
        let mut statement = self.0.prepare("SELECT * FROM conversations")?;
        let mut selected = statement.query([])?;
        let mut rows = Rows::new();
        while let Some(row) = selected.next()? {
            let remembered = Row {
                key: row.get(0)?,
                fingerprint: row.get(3)?,
                sources_tried: row.get(4)?,
                searchable: row.get(5)?,
                title: row.get(6)?,
                turns: row.get(7)?,
                active: row.get(8)?,
                fault: row.get(9)?,
            };
            rows.entry(row.get(1)?).or_default().insert(row.get(2)?, remembered);
        }
        Ok(rows)
    }

    /// The keys of the conversations that may match, with their scores; lower is better.
    pub fn candidates(&self, query: &Query) -> Result<HashMap<i64, f64>> {
        // Of two rows for one key, the later stays.
        let sql = "SELECT rowid, 0.0 FROM terms WHERE terms MATCH ? UNION ALL
                   SELECT rowid, bm25(terms, 2.0, 1.0) FROM terms WHERE terms MATCH ?";
        let mut statement = self.0.prepare(sql)?;
        let rows = statement.query_map([OVERFLOW, &query.expression()], |row| row.try_into())?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    pub fn text(&self, key: i64) -> Result<Text> {
        let mut statement =
            self.0.prepare_cached("SELECT first_turn, body FROM texts WHERE key = ?")?;
        Ok(statement
            .query_row([key], |row| Ok(Text { first_turn: row.get(0)?, body: row.get(1)? }))?)
    }

    pub fn begin(&self) -> Result<()> {
        Ok(self.0.execute_batch("BEGIN")?)
    }

    pub fn commit(&self) -> Result<()> {
        Ok(self.0.execute_batch("COMMIT")?)
    }

    pub fn remove(&self, row: &Row) -> Result<()> {
        let tables = ["conversations", "texts", "terms"];
        for table in &tables[..if row.searchable { 3 } else { 1 }] {
            let sql = format!("DELETE FROM {table} WHERE rowid = ?");
            self.0.prepare_cached(&sql)?.execute([row.key])?;
        }
        Ok(())
    }

    /// Returns the key that the row was given.
    pub fn add(&self, harness: &str, id: &str, row: &Row, text: Option<Searchable>) -> Result<i64> {
        let sql = "INSERT INTO conversations VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let key = self.0.prepare_cached(sql)?.insert(params![
            harness,
            id,
            row.fingerprint,
            row.sources_tried,
            row.searchable,
            row.title,
            row.turns,
            row.active,
            row.fault,
        ])?;
        if let Some(Searchable { text, prompt_terms, reply_terms }) = text {
            let mut texts = self.0.prepare_cached("INSERT INTO texts VALUES (?, ?, ?)")?;
            // SQLite copies what it is given, so ours is freed before it builds the row.
            texts.raw_bind_parameter(1, key)?;
            texts.raw_bind_parameter(2, text.first_turn)?;
            texts.raw_bind_parameter(3, text.body)?;
            texts.raw_execute()?;
            let sql = "INSERT INTO terms (rowid, prompts, replies) VALUES (?, ?, ?)";
            self.0.prepare_cached(sql)?.execute(params![key, prompt_terms, reply_terms])?;
        }
        Ok(key)
    }
}
