//! Merges a JSON object. The host's file is edited as text, so every other byte of it stays.

use std::collections::HashSet;

use anyhow::Result;
use indexmap::IndexMap;

use super::keyed::{Record, Records};
use super::{Job, Pass};
use crate::error::one_line;
use crate::store::records::{MAX_MAP_BYTES, MapEntry, map_entries};

impl Job<'_> {
    pub(super) fn merge_map(&self, pass: &mut Pass) -> Result<()> {
        let host_bytes = self.host.tree.read(&self.host.name, MAX_MAP_BYTES)?.unwrap_or_default();
        let box_bytes = self.boxed.tree.read(&self.boxed.name, MAX_MAP_BYTES)?.unwrap_or_default();
        let (on_host, in_box) = (self.parse(&host_bytes, "host")?, self.parse(&box_bytes, "box")?);
        let (host_records, box_records) = (on_host.records(), in_box.records());
        let moves = self.plan(&host_records, &box_records, pass)?;
        if !moves.to_host.is_empty() {
            let _lock = self.lock_host()?;
            let changes: Vec<_> = moves.to_host.iter().map(|key| &in_box.entries[*key]).collect();
            self.host.replace_with(pass.stamps[0], &on_host.with(&changes))?;
        }
        if pass.wrote_box {
            let mut entries: IndexMap<_, _> =
                in_box.entries.iter().map(|(key, entry)| (key.as_str(), entry.value)).collect();
            let leaving: HashSet<_> = moves.out_of_box.iter().collect();
            entries.retain(|key, _| !leaving.contains(key));
            entries.extend(moves.to_box.iter().map(|key| (*key, on_host.entries[*key].value)));
            self.boxed.replace_with(pass.stamps[1], &serde_json::to_vec_pretty(&entries)?)?;
        }
        Ok(())
    }

    fn parse<'b>(&self, bytes: &'b [u8], side: &str) -> Result<Map<'b>> {
        let entries = map_entries(self.merge, bytes)
            .map_err(|error| self.mismatch(side, one_line(&error)))?;
        Ok(Map {
            bytes,
            entries: entries.into_iter().map(|entry| (entry.key.to_string(), entry)).collect(),
        })
    }
}

struct Map<'a> {
    bytes: &'a [u8],
    /// Of repeated keys, the last.
    entries: IndexMap<String, MapEntry<'a>>,
}

impl Map<'_> {
    fn records(&self) -> Records {
        let record = |entry: &MapEntry<'_>| Record {
            identity: entry.identity(),
            names: entry.names.clone().into_owned(),
            newness: None,
        };
        self.entries.iter().map(|(key, entry)| (key.clone(), record(entry))).collect()
    }

    /// The file with these entries set, new ones at the end and indented like the first.
    fn with(&self, changes: &[&MapEntry<'_>]) -> Vec<u8> {
        let bytes = if self.bytes.contains(&b'{') { self.bytes } else { b"{\n}\n" };
        let span = |entry: &MapEntry<'_>| {
            let start = entry.value.get().as_ptr().addr() - bytes.as_ptr().addr();
            start..start + entry.value.get().len()
        };
        let opening = memchr::memchr(b'{', bytes).map_or(0, |brace| brace + 1);
        let space = &bytes[opening..bytes.len() - bytes[opening..].trim_ascii_start().len()];
        let indent = if self.entries.is_empty() && space.ends_with(b"\n") {
            [space, b"  "].concat()
        } else {
            space.to_vec()
        };
        let colon = if space.is_empty() { ":" } else { ": " };
        let end = self.entries.values().map(|entry| span(entry).end).max().unwrap_or(opening);

        let (mut edits, mut added) = (Vec::new(), Vec::new());
        for change in changes {
            let value = change.value.get().as_bytes();
            if let Some(old) = self.entries.get(change.key.as_ref()) {
                edits.push((span(old), value));
                continue;
            }
            added.extend((!self.entries.is_empty() || !added.is_empty()).then_some(b','));
            let key = serde_json::Value::from(change.key.as_ref()).to_string();
            added.extend([&indent, key.as_bytes(), colon.as_bytes(), value].concat());
        }
        edits.push((end..end, &added));
        edits.sort_by_key(|(span, _)| span.start);
        let (mut edited, mut done) = (Vec::new(), 0);
        for (span, text) in edits {
            edited.extend([&bytes[done..span.start], text].concat());
            done = span.end;
        }
        [&edited, &bytes[done..]].concat()
    }
}
