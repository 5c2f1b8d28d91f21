//! The manifest's account of what a conversation says, and of where knowledge items live.
//! `docs/history.md` is the reference.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Pattern, StorePath};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Transcript {
    /// The first that holds a prompt or a reply counts.
    #[serde(rename = "source")]
    pub sources: Vec<TextSource>,
    pub title_file: Option<TitleFile>,
    pub title_log: Option<TitleLog>,
}

/// A sequence of records: the lines of a JSON log, or the rows that `query` selects.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TextSource {
    /// Without it, the conversation's main file.
    pub path: Option<ConversationPath>,
    pub query: Option<String>,
    /// The field that holds a record's time.
    pub time: Option<String>,
    /// The field that numbers records. One that repeats its number and its text is dropped.
    pub step: Option<String>,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
}

/// Takes one kind of text from the records that it fits.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub is: TextKind,
    /// Every one of these fields must have one of its values.
    #[serde(default)]
    pub when: Conditions,
    /// None of these may.
    #[serde(default)]
    pub unless: Conditions,
    /// A list in the record. `block`, `name` and `text` then address each of its members.
    pub blocks: Option<String>,
    #[serde(default)]
    pub block: Conditions,
    /// The field that holds a tool's name.
    pub name: Option<String>,
    /// Fields, the first that holds text counting.
    pub text: Strings,
    /// Where both marks are present, only what stands between them counts.
    pub between: Option<[String; 2]>,
    /// Text that starts with one of these is the harness's own.
    #[serde(default)]
    pub skip: Vec<String>,
    /// Only the rest of each line that starts with one of these counts.
    #[serde(default)]
    pub lines: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TextKind {
    Prompt,
    Reply,
    Tool,
    /// The path of a file that a tool changed.
    File,
    Title,
}

pub type Conditions = BTreeMap<String, Strings>;

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
pub enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Strings {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

/// A text protobuf for each conversation.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TitleFile {
    pub path: ConversationPath,
    pub field: String,
}

/// A JSON log for all conversations, in which the last line for an id counts.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TitleLog {
    pub path: StorePath,
    pub id: String,
    pub field: String,
}

/// A path in the store in which only the conversation's id varies.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Pattern")]
pub struct ConversationPath(Vec<String>);

impl TryFrom<Pattern> for ConversationPath {
    type Error = String;

    fn try_from(pattern: Pattern) -> Result<Self, String> {
        match pattern.path_of("\0").filter(|_| pattern.has_id()) {
            Some(path) => Ok(Self(path.split('\0').map(str::to_owned).collect())),
            None => Err(format!("`{}` needs {{id}} and no other placeholder", pattern.as_str())),
        }
    }
}

impl ConversationPath {
    pub fn of(&self, id: &str) -> String {
        self.0.join(id)
    }

    /// The directory at the top of the store.
    pub fn top(&self) -> &str {
        self.0[0].split('/').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Knowledge {
    /// The directory that holds one directory for each item.
    pub path: String,
    /// Both lie in an item's directory.
    pub metadata: StorePath,
    pub content: StorePath,
}
