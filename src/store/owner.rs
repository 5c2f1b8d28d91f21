//! Reads what a conversation's main file says of its workspace and its parent.

use std::borrow::Cow;
use std::io::Read;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};
use rusqlite::{Connection, OptionalExtension};

use super::database;
use super::fields::{Object, protobuf_text};
use crate::files::{Lines, Tree};
use crate::manifest::{Harness, PartKind};

/// Harnesses name the directory within the first few lines.
const MAX_HEAD_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    pub workspace: Option<Utf8PathBuf>,
    pub parent: Option<String>,
}

impl super::Unit {
    /// What a conversation in the user's store says now. One that cannot be read names nothing.
    pub fn claim(&self, harness: &Harness, tree: &Tree, work: &Utf8Path) -> Claim {
        let parts = &harness.manifest.parts;
        let read = |main: &super::Item| {
            read_claim(harness, parts[main.part].kind, tree, &main.path, work).ok()
        };
        self.main(parts).and_then(read).unwrap_or_default()
    }
}

/// Reads a file of the user's store, or a private copy. `work` is a private directory.
pub fn read_claim(
    harness: &Harness,
    kind: PartKind,
    tree: &Tree,
    path: &str,
    work: &Utf8Path,
) -> Result<Claim> {
    match kind {
        PartKind::Jsonl => from_lines(harness, tree.open(path)?.take(MAX_HEAD_BYTES)),
        PartKind::Sqlite => {
            // The row is written once, so the log matters only while the row is still in it.
            let quick = database::open_immutable(&tree.path(path));
            match quick.and_then(|connection| claim_in_database(harness, &connection)) {
                Ok(claim) if claim.workspace.is_some() => Ok(claim),
                quick if !database::has_log(tree, path)? => quick,
                _ => database::read(tree, path, work, |copy| claim_in_database(harness, copy)),
            }
        }
        PartKind::File | PartKind::Directory => Ok(Claim::default()),
    }
}

fn from_lines(harness: &Harness, reader: impl Read) -> Result<Claim> {
    let mut lines = Lines::new(reader);
    while let Some(line) = lines.next_line()? {
        let Ok(object) = Object::parse(line.text) else { continue };
        let claim = from_fields(harness, |path| object.text(path));
        if claim != Claim::default() {
            return Ok(claim);
        }
    }
    Ok(Claim::default())
}

pub fn claim_in_database(harness: &Harness, connection: &Connection) -> Result<Claim> {
    let Some(query) = &harness.manifest.conversation.query else { return Ok(Claim::default()) };
    let claim = connection.query_row(query, [], |row| {
        let value = row.get_ref(0)?.as_bytes().unwrap_or_default();
        Ok(from_fields(harness, |path| match path.starts_with(|c: char| c.is_ascii_digit()) {
            true => protobuf_text(value, path),
            false => Object::parse(value).ok()?.text(path),
        }))
    });
    Ok(claim.optional()?.unwrap_or_default())
}

fn from_fields<'a>(harness: &Harness, field: impl Fn(&str) -> Option<Cow<'a, str>>) -> Claim {
    let rules = &harness.manifest.conversation;
    let first = |paths: &[String]| {
        paths.iter().filter_map(|path| field(path)).find(|text| !text.is_empty())
    };
    // A subagent can work in a directory inside the store, which is nobody's workspace.
    let workspace = first(&rules.workspace).map(|text| directory(&text));
    Claim {
        workspace: workspace.filter(|path| !path.starts_with(harness.store())),
        parent: first(&rules.parent).map(Cow::into_owned),
    }
}

/// A plain path, or the path of a `file://` URI.
fn directory(text: &str) -> Utf8PathBuf {
    match text.strip_prefix("file://") {
        Some(path) => {
            percent_encoding::percent_decode_str(path).decode_utf8_lossy().as_ref().into()
        }
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_uri_is_percent_decoded_and_a_plus_stays() {
        assert_eq!(super::directory("file:///R&D%20%3Cx%3E/c++/%C3%A9"), "/R&D <x>/c++/é");
        assert_eq!(super::directory("/plain%20path"), "/plain%20path");
    }
}
