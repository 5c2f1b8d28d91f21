//! Compares one unit on the host, in the box and in the ledger, and says which way each file goes.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::{Context, Result};
use camino::Utf8Path;

use super::ledger::{Entries, Entry};
use crate::files::{Digest, Stamp, Tree, digest};
use crate::manifest::{Part, PartKind};
use crate::store::{FileEntry, UnitFiles, database};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    ChangedInBox,
    ChangedOnHost,
    ChangedOnBoth,
    /// Untouched on the host, which keeps it.
    DeletedInBox,
    /// Untouched in the box.
    DeletedOnHost,
}

#[derive(Debug, Default)]
pub struct Comparison {
    /// The ledger's entries, brought up to date for the files that are equal or gone.
    pub entries: Entries,
    pub differences: Vec<(String, Verdict)>,
}

impl Comparison {
    pub fn has(&self, wanted: &[Verdict]) -> bool {
        self.paths(wanted).next().is_some()
    }

    pub fn paths(&self, wanted: &[Verdict]) -> impl Iterator<Item = &str> {
        let differences = self.differences.iter().filter(|(_, verdict)| wanted.contains(verdict));
        differences.map(|(path, _)| path.as_str())
    }

    pub fn box_has_news(&self) -> bool {
        self.has(&[Verdict::ChangedInBox, Verdict::ChangedOnBoth])
    }
}

/// One side's files, and the tree to read them from.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub tree: &'a Tree,
    pub unit: &'a UnitFiles,
}

pub struct Comparer<'a> {
    pub parts: &'a [Part],
    /// A private directory for snapshots.
    pub work: &'a Utf8Path,
    pub host: View<'a>,
    pub boxed: View<'a>,
}

/// Logs grow at their end, so the longer of two that start alike has everything.
pub fn is_log(part: &Part, path: &str) -> bool {
    part.kind == PartKind::Jsonl || path.ends_with(".jsonl")
}

impl Comparer<'_> {
    pub fn compare(&self, mut entries: Entries) -> Result<Comparison> {
        let (host, boxed) = (self.host.unit, self.boxed.unit);
        let paths: BTreeSet<String> =
            host.files.keys().chain(boxed.files.keys()).chain(entries.keys()).cloned().collect();
        let mut differences = Vec::new();
        for path in paths.into_iter().filter(|path| !host.hides(path) && !boxed.hides(path)) {
            let base = entries.get(&path).copied();
            let host_digest = |file| {
                self.digest(self.host.tree, &path, file, base.map(|base| (base.host, base.digest)))
            };
            let box_digest = |file| {
                self.digest(
                    self.boxed.tree,
                    &path,
                    file,
                    base.map(|base| (base.boxed, base.digest)),
                )
            };
            let is_base = |digest| base.is_some_and(|base| base.digest == digest);
            let verdict = match (host.files.get(&path), boxed.files.get(&path)) {
                (None, None) => {
                    entries.remove(&path);
                    continue;
                }
                (Some(file), None) if base.is_some() && is_base(host_digest(file)?) => {
                    Verdict::DeletedInBox
                }
                (Some(_), None) => Verdict::ChangedOnHost,
                (None, Some(file)) if base.is_some() && is_base(box_digest(file)?) => {
                    Verdict::DeletedOnHost
                }
                (None, Some(_)) => Verdict::ChangedInBox,
                (Some(on_host), Some(in_box)) => match (host_digest(on_host)?, box_digest(in_box)?)
                {
                    (digest, other) if digest == other => {
                        entries.insert(
                            path,
                            Entry { digest, host: on_host.stamp, boxed: in_box.stamp },
                        );
                        continue;
                    }
                    _ if was_cut_short(on_host, in_box, base) => Verdict::ChangedOnHost,
                    (digest, _) if is_base(digest) => Verdict::ChangedInBox,
                    (_, digest) if is_base(digest) => Verdict::ChangedOnHost,
                    (host_digest, box_digest) => {
                        self.judge_both(&path, (on_host, host_digest), (in_box, box_digest))?
                    }
                },
            };
            differences.push((path, verdict));
        }
        Ok(Comparison { entries, differences })
    }

    /// An append that a crash interrupted, or that the other side then continued, is no conflict.
    fn judge_both(
        &self,
        path: &str,
        host: (&FileEntry, Digest),
        boxed: (&FileEntry, Digest),
    ) -> Result<Verdict> {
        let starts_with = |tree: &Tree, (start, expected): (&FileEntry, Digest)| -> Result<bool> {
            Ok(is_log(&self.parts[start.part], path)
                && digest(tree.open(path)?.take(start.stamp.size))? == expected)
        };
        Ok(if starts_with(self.boxed.tree, host)? {
            Verdict::ChangedInBox
        } else if starts_with(self.host.tree, boxed)? {
            Verdict::ChangedOnHost
        } else {
            Verdict::ChangedOnBoth
        })
    }

    fn digest(
        &self,
        tree: &Tree,
        path: &str,
        file: &FileEntry,
        known: Option<(Stamp, Digest)>,
    ) -> Result<Digest> {
        let read = || match known {
            Some((stamp, digest)) if stamp == file.stamp => Ok(digest),
            _ if self.parts[file.part].kind == PartKind::Sqlite
                && database::has_log(tree, path)? =>
            {
                database::with_snapshot(tree, path, self.work, |copy| {
                    Ok(digest(std::fs::File::open(copy)?)?)
                })
            }
            _ => Ok(digest(tree.open(path)?.take(file.stamp.size))?),
        };
        read().with_context(|| format!("cannot read {}", tree.path(path)))
    }
}

/// Copies into a box are not synced, so a power cut can leave one empty with the time that agbox
/// gave it. An edit would have moved the time.
fn was_cut_short(on_host: &FileEntry, in_box: &FileEntry, base: Option<Entry>) -> bool {
    let given = [Some(on_host.stamp.modified), base.map(|base| base.boxed.modified)];
    in_box.stamp.size == 0 && given.contains(&Some(in_box.stamp.modified))
}
