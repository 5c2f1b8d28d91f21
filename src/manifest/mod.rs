//! What agbox knows about a harness, as data. `docs/manifest.md` is the reference.
//!
//! The rest of the code knows kinds of file and encodings, never a harness by name.

mod check;
mod harness;
mod history;
mod library;
mod oracle;
mod pattern;
mod profile;
mod slug;
pub mod transcript;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use harness::{Harness, RootCandidate, RootVariable, Roots};
pub use history::{
    Conversation, FieldType, Lock, LockKind, Merge, MergeFormat, Part, PartKind, Table,
};
pub use library::Library;
pub use oracle::{Recipe, Setup, TerminalRecipe};
pub use pattern::{Captures, Pattern, StorePath};
pub use profile::{Auth, Config, ConfigFormat, Seed};
pub use slug::{SlugEncoding, Slugs};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub source: Source,
    pub version: u32,
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The harness that runs when none is named.
    #[serde(default)]
    pub default: bool,
    pub program: Program,
    pub roots: BTreeMap<String, Vec<RootCandidate>>,
    #[serde(default, rename = "variable")]
    pub variables: BTreeMap<String, RootVariable>,
    #[serde(default)]
    pub conversation: Conversation,
    #[serde(rename = "mount")]
    pub parts: Vec<Part>,
    #[serde(default, rename = "merge")]
    pub merges: Vec<Merge>,
    #[serde(default, rename = "config")]
    pub configs: Vec<Config>,
    #[serde(default, rename = "seed")]
    pub seeds: Vec<Seed>,
    #[serde(default)]
    pub auth: Auth,
    #[serde(default)]
    pub local: Local,
    #[serde(default)]
    pub transcript: transcript::Transcript,
    pub knowledge: Option<transcript::Knowledge>,
    pub oracle: Option<Recipe>,
}

/// The text that a manifest was read from, for `manifest show` and for naming a line.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub file: String,
    pub text: String,
    pub built_in: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub command: String,
    #[serde(default)]
    pub version_args: Vec<String>,
    #[serde(default)]
    pub continue_args: Vec<String>,
    /// Continues the conversation `{id}`.
    #[serde(default)]
    pub resume_args: Vec<String>,
    /// Starts an interactive conversation with `{prompt}`.
    #[serde(default)]
    pub prompt_args: Vec<String>,
    /// Arguments whose value names a conversation.
    #[serde(default)]
    pub resume_flags: Vec<String>,
    /// Arguments that move the history, each with what to do instead.
    #[serde(default)]
    pub refused_flags: BTreeMap<String, String>,
    /// The instructions file that the harness reads in a workspace.
    pub rules_file: Option<String>,
    #[serde(default = "default_grace_seconds")]
    pub grace_seconds: u64,
    #[serde(default)]
    pub hosts: Vec<String>,
    /// Shell commands that install the harness in an image, as root.
    pub install: Option<String>,
    pub base_image: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Host variables that configure the harness and hold no login.
    #[serde(default)]
    pub forward: Vec<String>,
}

fn default_grace_seconds() -> u64 {
    10
}

/// Paths that stay in the box home, as globs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Local {
    /// May hold the user's work, so `gc` does not drop it unasked.
    pub keep: Vec<String>,
    /// Indexes that the harness rebuilds from conversations; they leave with a lent one.
    pub derived: Vec<String>,
    pub ignore: Vec<String>,
}

impl Manifest {
    pub fn enabled_merges(&self) -> impl Iterator<Item = &Merge> {
        self.merges.iter().filter(|merge| merge.enabled)
    }

    /// `file:line` of the first line that is not a comment and contains `text`.
    pub fn locate(&self, text: &str) -> String {
        let holds = |line: &str| !line.trim_start().starts_with('#') && line.contains(text);
        let line = self.source.text.lines().position(holds).unwrap_or(0) + 1;
        format!("{}:{line}", self.source.file)
    }

    /// `file:line` of `key` in the tables whose names start with `section`; failing that, of the
    /// key anywhere, or of the section.
    pub fn locate_key(&self, section: &str, key: &str) -> String {
        let lines = || self.source.text.lines().map(str::trim_start).enumerate();
        let header = format!("[{section}");
        let start = lines().position(|(_, line)| line.starts_with(&header)).unwrap_or(0);
        let sets_key = |(_, line): &(usize, &str)| {
            line.split_once('=').is_some_and(|(name, _)| name.trim().trim_matches('"') == key)
        };
        let found = lines().skip(start).chain(lines()).find(sets_key);
        format!("{}:{}", self.source.file, found.map_or(start, |(index, _)| index) + 1)
    }

    /// The variables that can move a root.
    pub fn root_variables(&self) -> impl Iterator<Item = &str> {
        let names = self.roots.values().flatten().flat_map(|root| root.template().split('/'));
        let fallbacks = self.variables.values().filter_map(|variable| variable.fallback.as_deref());
        names.filter_map(|name| name.strip_prefix('$')).chain(fallbacks)
    }

    /// Like [`Self::locate`], for a whole string value.
    pub fn locate_value(&self, value: &str) -> String {
        self.locate(&format!("\"{value}\""))
    }
}

/// Replaces each `{name}` in one pass, so that a value which contains braces stays as it is.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let mut pieces = template.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = piece.split_once('}').and_then(|(name, rest)| {
            values.iter().find(|(key, _)| *key == name).map(|(_, value)| [*value, rest])
        });
        filled.extend(known.unwrap_or(["{", piece]));
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filled_value_is_never_read_as_a_template() {
        let values = [("a", "{b}"), ("b", "x")];
        assert_eq!(fill(r#"{"k":"{a}{b}{c}"}"#, &values), r#"{"k":"{b}x{c}"}"#);
    }
}
