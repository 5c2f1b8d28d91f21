//! The manifest's recipe for `agbox oracle`: how to hold a throwaway conversation with a harness.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// Answers `{prompt}` in a new conversation, and exits.
    pub start_args: Vec<String>,
    /// Answers `{prompt}` in the latest conversation, or in `{id}`, and exits.
    pub resume_args: Vec<String>,
    /// Merged files that name a conversation after one typed turn.
    #[serde(default)]
    pub indexes: Vec<String>,
    pub terminal: Option<TerminalRecipe>,
    /// For every run.
    #[serde(default)]
    pub setup: Setup,
    /// Laid over `setup` to point the harness at the mock model, with `{url}` and `{key}`.
    #[serde(default)]
    pub mock: Setup,
}

/// How to type one turn.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TerminalRecipe {
    #[serde(default)]
    pub args: Vec<String>,
    /// Text that the screen shows once the harness takes input.
    pub ready: Option<String>,
    /// The line that ends the harness.
    pub quit: String,
    /// Files that only the user may make, such as a record of consent. They are copied.
    #[serde(default)]
    pub needs: Vec<String>,
}

/// What the scratch user has. Values can name the `{workspace}`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Setup {
    pub env: BTreeMap<String, String>,
    /// Content by path. A `[[config]]` file with a `format` is added to, and any other replaced.
    pub files: BTreeMap<String, String>,
}

impl Recipe {
    pub(super) fn places(&self) -> impl Iterator<Item = &String> {
        let needs = self.terminal.iter().flat_map(|terminal| &terminal.needs);
        self.setup.files.keys().chain(self.mock.files.keys()).chain(needs)
    }
}
