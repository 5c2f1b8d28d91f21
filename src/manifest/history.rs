//! The manifest's account of history: per-conversation files, their owner, and shared files.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Pattern, SlugEncoding, StorePath};

/// How a conversation's main file names its workspace, and how the harness marks it open.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Conversation {
    /// For a database: selects one protobuf or JSON value, which the field paths then address.
    pub query: Option<String>,
    /// Field paths, the first that is present counting: `payload.cwd` in JSON, `1.2` in protobuf.
    pub workspace: Vec<String>,
    pub parent: Vec<String>,
    /// A file that the harness `flock`s while conversation `{id}` is open.
    pub lock: Option<Pattern>,
    pub slug: Option<SlugEncoding>,
}

/// One kind of file or directory that holds history.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub path: Pattern,
    #[serde(default)]
    pub kind: PartKind,
    /// The file that makes the harness list a conversation, and that names its workspace.
    #[serde(default)]
    pub main: bool,
    /// Every conversation has this part.
    #[serde(default)]
    pub expected: bool,
    #[serde(default)]
    pub append_only: bool,
    /// Globs below a directory that are code rather than history, and so never cross.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// The text that stands before this file's `{key}` in the transcripts and logs that use it.
    pub reference: Option<String>,
    /// Fields, each with the values that mark a line from which the harness restores permissions.
    #[serde(default)]
    pub grants: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PartKind {
    #[default]
    File,
    Jsonl,
    Sqlite,
    Directory,
}

impl Part {
    /// Whether `--history shared` binds the host's directory. A harness drops side files that no
    /// transcript it can see refers to, so those are copied in either mode.
    pub fn is_shareable(&self) -> bool {
        self.reference.is_none()
    }
}

/// A file that all workspaces share.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Merge {
    pub path: StorePath,
    pub format: MergeFormat,
    #[serde(default = "yes")]
    pub enabled: bool,
    /// Its records are prompts, and the receipt counts them.
    #[serde(default)]
    pub prompts: bool,
    /// The field that holds a record's directory. In a map the fields are `key` and `value`.
    pub workspace: Option<String>,
    /// The field that holds the id of a record's conversation.
    pub conversation: Option<String>,
    /// The field that holds what was typed. A slash command can name a conversation that the
    /// harness never saves, so that is no sign of a loss.
    pub text: Option<String>,
    #[serde(default)]
    pub required: BTreeMap<String, FieldType>,
    pub lock: Option<Lock>,
    pub table: Option<Table>,
}

impl Merge {
    /// The columns that a table must have; a harness adds others as it goes.
    pub fn needed_columns(&self) -> impl Iterator<Item = &String> {
        let of_table = self.table.iter().flat_map(|table| {
            let own = [&table.key, &table.newest].into_iter().chain(&table.conversation_path);
            own.chain(table.reset.keys())
        });
        of_table.chain(&self.workspace).chain(&self.conversation).chain(self.required.keys())
    }
}

fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MergeFormat {
    Jsonl,
    JsonMap,
    Sqlite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FieldType {
    String,
    Number,
    Any,
}

/// The lock that the harness itself takes before it writes a shared file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    pub kind: LockKind,
    pub path: StorePath,
    /// The age at which a `mkdir` lock is taken over.
    #[serde(default = "default_stale_seconds")]
    pub stale_seconds: u64,
}

fn default_stale_seconds() -> u64 {
    10
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LockKind {
    Flock,
    Mkdir,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub name: String,
    /// The column that identifies a row.
    pub key: String,
    /// The column whose larger value wins when a row changed on both sides.
    pub newest: String,
    /// Columns that each database fills in for itself.
    #[serde(default)]
    pub omit: Vec<String>,
    /// Columns that hold permissions. They never cross, and a new row gets these values.
    #[serde(default)]
    pub reset: BTreeMap<String, String>,
    /// A column that must hold the absolute path of the row's own conversation.
    pub conversation_path: Option<String>,
    /// Makes the database where it is missing. Without this the harness is left to rebuild it.
    pub create: Option<String>,
    /// Without `create`: a box gets the host's schema, and all the rows of these tables.
    #[serde(default)]
    pub schema_tables: Vec<String>,
    /// Repairs the box's indexes after rows have left it.
    pub after_delete: Option<String>,
}
