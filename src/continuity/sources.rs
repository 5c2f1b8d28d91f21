//! The Markdown that knowledge items are made from, and the rules file's pointer to a hand-off.

use anyhow::{Context, Result};
use camino::Utf8PathBuf;

use super::desk::{MAX_NOTE_BYTES, ORDINARY, append, put};
use super::templates::{ARCHITECTURE, OPERATOR, POINTER};
use super::{DIRECTORY, Desk, git};
use crate::error::{Hint, refusal};
use crate::files::{read_text, replace_file, without_bom};
use crate::history::markdown::inline;
use crate::manifest::Library;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Operator,
    Architecture,
}

fn architecture_path() -> String {
    format!("{DIRECTORY}/{}", ARCHITECTURE.name)
}

impl Source {
    pub const ALL: [Self; 2] = [Self::Operator, Self::Architecture];

    pub fn path(self, desk: &Desk<'_>) -> Utf8PathBuf {
        match self {
            Self::Operator => desk.env.config_dir().join("knowledge").join(OPERATOR.name),
            Self::Architecture => desk.path(&architecture_path()),
        }
    }

    /// Whether it had to be made.
    pub fn create(self, desk: &Desk<'_>) -> Result<bool> {
        if self.read_as_is(desk)?.is_some() {
            return Ok(false);
        }
        match self {
            Self::Operator => {
                let identity = git::identity(desk).unwrap_or_else(|| desk.env.user.name.clone());
                let text = OPERATOR.render(desk.env, &[("identity", &identity)])?;
                replace_file(&self.path(desk), text.as_bytes())?;
            }
            Self::Architecture => {
                let text = ARCHITECTURE.render(desk.env, &[("project", &inline(project(desk)))])?;
                put(&desk.tree, &architecture_path(), text.as_bytes(), ORDINARY)?;
            }
        }
        Ok(true)
    }

    fn read_as_is(self, desk: &Desk<'_>) -> Result<Option<String>> {
        let path = self.path(desk);
        match self {
            Self::Operator => path.symlink_metadata().ok().map(|_| read_text(&path)).transpose(),
            Self::Architecture => {
                let bytes = desk.read(&architecture_path(), MAX_NOTE_BYTES)?;
                let text = bytes.map(|bytes| String::from_utf8(without_bom(&bytes).to_owned()));
                text.transpose().with_context(|| format!("{path} is not saved as UTF-8"))
            }
        }
    }

    /// Its text, if it exists. A rules file is sent with every prompt already, so it is refused.
    pub(super) fn read(self, desk: &Desk<'_>) -> Result<Option<String>> {
        let Some(text) = self.read_as_is(desk)? else { return Ok(None) };
        let plain = |text: &str| text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let (text, library) = (plain(&text), Library::open(desk.env)?);
        let manifests = library.names().filter_map(|name| library.find(Some(name)).ok());
        for name in manifests.filter_map(|manifest| manifest.program.rules_file) {
            let rules = plain(&desk.rules(&name).unwrap_or_default());
            if !rules.trim().is_empty() && rules.trim() == text.trim() {
                let headline = format!("{} is a copy of the rules file {name}", self.path(desk));
                return Err(refusal(headline, "write there only what the rules do not say"));
            }
        }
        Ok(Some(text))
    }
}

pub(super) fn project<'a>(desk: &'a Desk<'_>) -> &'a str {
    desk.workspace.resolved.file_name().unwrap_or("project")
}

/// Adds the pointer to the rules file `name`, and says whether it was missing.
pub fn add_pointer(desk: &Desk<'_>, name: &str) -> Result<bool> {
    let pointer = POINTER.render(desk.env, &[])?;
    // A formatter may have wrapped it since.
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    if desk.rules(name).is_some_and(|rules| words(&rules).contains(&words(&pointer))) {
        return Ok(false);
    }
    let existing = (desk.tree.read(name, MAX_NOTE_BYTES))
        .with_context(|| format!("cannot add the pointer to {}", desk.path(name)))
        .hint(format!("agbox writes through no link; add these lines yourself:\n{pointer}"))?;
    let gap = if existing.as_ref().is_some_and(|rules| !rules.is_empty()) { "\n" } else { "" };
    append(&desk.tree, name, existing.as_deref(), &[gap, &pointer].concat())?;
    Ok(true)
}
