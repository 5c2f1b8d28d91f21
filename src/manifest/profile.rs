//! The manifest's account of what is not history: settings, seeded files and the login.

use serde::Deserialize;

/// Files or directories that are mirrored into the box, one way.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub paths: Vec<String>,
    /// Defines MCP servers or hooks, so it is mirrored only when the user opts in.
    pub opt_in: bool,
    /// Mirrors the file key by key, which lets choices made in the box survive.
    pub format: Option<ConfigFormat>,
    /// When not empty, the only keys that cross. Keys are dotted paths in which `*` is any key.
    pub only: Vec<String>,
    /// Keys that never cross.
    pub drop: Vec<String>,
    /// Keys that cross only when the user opts in.
    pub opt_in_keys: Vec<String>,
    /// Lists of directories, or tables keyed by directory: only this workspace's entries cross.
    pub workspace_keys: Vec<String>,
    /// A document in the same format whose values are forced in the box.
    pub set: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConfigFormat {
    Json,
    Toml,
}

/// A file that the box gets when it has none. One under `/etc` is always there, read-only.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    pub path: String,
    pub content: String,
}

impl Seed {
    pub fn is_system_file(&self) -> bool {
        self.path.starts_with("/etc/")
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Auth {
    pub files: Vec<String>,
    /// Two copies of the login can refresh independently. Otherwise it is never copied.
    pub copy: bool,
    /// The harness's own API-key and token variables.
    pub variables: Vec<String>,
    /// How to get a login that every box can use, when the files cannot be copied.
    pub advice: Option<String>,
}
