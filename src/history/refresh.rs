//! Brings the index in step with the stores: reads what changed, and forgets what is gone.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use anyhow::Result;
use rayon::prelude::*;
use rustix::fs::{AtFlags, Mode, OFlags, open, statat};

use super::archive::Store;
use super::index::{Index, Row, Rows, Searchable, Text};
use super::{Archive, Conversation, Transcript, words};
use crate::files::Digest;
use crate::manifest::transcript::TextKind;
use crate::plan::workspace::Workspace;
use crate::store::database::log_of;
use crate::ui::Ui;

/// An interrupted build keeps all but this much of its work.
const COMMIT_EVERY: Duration = Duration::from_secs(3);
const MANY_TO_READ: usize = 50;
const LARGE_FILE_BYTES: i64 = 2 << 20;
/// Some harnesses note only whole seconds.
const CLOCK_SLACK_MS: i64 = 2_000;

pub type Known<'a> = (Conversation<'a>, Row);

pub struct Refresh<'a> {
    pub archive: &'a Archive,
    pub workspace: Option<&'a Workspace>,
    /// Index the text too.
    pub searchable: bool,
    pub ui: Ui,
}

impl<'a> Refresh<'a> {
    /// The workspace's conversations and those of no known workspace, and whether any was read.
    pub fn run(&self, index: &Index, mut rows: Rows) -> Result<(Vec<Known<'a>>, bool)> {
        let watchers: Vec<Watcher> = self.archive.stores.iter().map(Watcher::new).collect();
        let mut owned = HashMap::new();
        let mut wanted = Vec::new();
        for (store, watcher) in self.archive.stores.iter().zip(&watchers) {
            let rows = rows.entry(store.harness.name().to_owned()).or_default();
            for conversation in store.conversations() {
                let row = rows.remove(conversation.id);
                let is_wanted =
                    self.workspace.zip(conversation.workspace()).is_none_or(|(workspace, dir)| {
                        *owned.entry(dir.as_str()).or_insert_with(|| workspace.owns(dir))
                    });
                wanted.extend(is_wanted.then_some((conversation, watcher, row)));
            }
        }
        rows.retain(|harness, _| !self.archive.unopened.contains(harness));
        let mut outdated: Vec<Row> = rows.into_values().flat_map(HashMap::into_values).collect();

        let is_current = |(conversation, watcher, row): &(_, &Watcher, Option<Row>)| {
            row.as_ref().is_some_and(|row| {
                let tried = row.sources_tried as usize;
                (row.searchable || !self.searchable)
                    && watcher.look(*conversation, tried).last().map(|look| look.fingerprint)
                        == Some(row.fingerprint)
            })
        };
        let current: Vec<bool> = wanted.par_iter().map(is_current).collect();
        let (mut known, mut unread) = (Vec::with_capacity(wanted.len()), Vec::new());
        for ((conversation, watcher, row), is_current) in wanted.into_iter().zip(current) {
            match row {
                Some(row) if is_current => known.push((conversation, row)),
                row => {
                    outdated.extend(row);
                    unread.push((conversation, watcher));
                }
            }
        }
        let changed = !outdated.is_empty() || !unread.is_empty();
        if changed {
            index.begin()?;
            outdated.sort_by_key(|row| row.key);
            outdated.iter().try_for_each(|row| index.remove(row))?;
            self.add(index, &unread, &mut known)?;
            index.commit()?;
        }
        Ok((known, changed))
    }

    /// Reads on every core while this thread writes. To bound the memory, it reads the large
    /// conversations itself, one at a time.
    fn add(
        &self,
        index: &Index,
        unread: &[(Conversation<'a>, &Watcher)],
        known: &mut Vec<Known<'a>>,
    ) -> Result<()> {
        let is_small = |(conversation, watcher): &&(_, &Watcher)| {
            watcher.look(*conversation, usize::MAX).all(|look| look.largest <= LARGE_FILE_BYTES)
        };
        let (small, large): (Vec<_>, Vec<_>) = unread.par_iter().partition(is_small);
        let ui = self.ui.quiet(small.len() < MANY_TO_READ && large.is_empty());
        let progress = ui.progress("indexing conversations", unread.len() as u64);
        let read = |&(conversation, watcher)| (conversation, self.read(conversation, watcher));
        let (sender, receiver) = sync_channel(4);
        std::thread::scope(|scope| {
            let small = small.into_par_iter().map(read);
            scope.spawn(|| small.try_for_each_with(sender, |sender, one| sender.send(one).ok()));
            let all = receiver.into_iter().chain(large.into_iter().map(read));
            let mut committed = Instant::now();
            for (conversation, (row, text)) in progress.wrap_iter(all) {
                let key = index.add(conversation.harness(), conversation.id, &row, text)?;
                known.push((conversation, Row { key, ..row }));
                if committed.elapsed() > COMMIT_EVERY {
                    index.commit().and_then(|()| index.begin())?;
                    committed = Instant::now();
                }
            }
            Ok(())
        })
    }

    fn read(&self, conversation: Conversation<'_>, watcher: &Watcher) -> (Row, Option<Searchable>) {
        // Before reading, so that a write in between shows as a change next time.
        let looks: Vec<Look> = watcher.look(conversation, usize::MAX).collect();
        let transcript = Transcript::read(conversation);
        let Look { fingerprint, modified, .. } = looks[transcript.sources_tried];
        // A file's time is the finer one, but copying a store or merely opening it changes that.
        let said = transcript.last_time().map(|time| time.as_millisecond());
        let active = said.filter(|said| modified - said > CLOCK_SLACK_MS).unwrap_or(modified);
        let text = self.searchable.then(|| searchable(&transcript));
        let Transcript { title, turns, fault, sources_tried, .. } = transcript;
        let (sources_tried, searchable) = (sources_tried as u32, self.searchable);
        (Row { key: 0, fingerprint, sources_tried, searchable, title, turns, active, fault }, text)
    }
}

fn searchable(transcript: &Transcript) -> Searchable {
    let length = transcript.entries.iter().map(|entry| entry.text.len() + 1).sum();
    let mut body = String::with_capacity(length);
    let mut prompts = 0;
    for entry in &transcript.entries {
        match entry.kind {
            TextKind::Prompt => body.push(Text::PROMPT),
            TextKind::Reply => body.push(Text::REPLY),
            _ => continue,
        }
        prompts += u32::from(entry.kind == TextKind::Prompt);
        body.push_str(&entry.text.replace(Text::MARKS, " "));
    }
    let terms = |kind| {
        let entries = transcript.entries.iter().filter(|entry| entry.kind == kind);
        words::terms(entries.map(|entry| entry.text.as_str()))
    };
    Searchable {
        text: Text { first_turn: transcript.turns - prompts, body },
        prompt_terms: terms(TextKind::Prompt),
        reply_terms: terms(TextKind::Reply),
    }
}

/// Tells with one system call for each file whether a conversation of a store has changed.
struct Watcher {
    /// The directories at the top of the store. Starting there shortens every look-up.
    tops: Vec<(String, OwnedFd)>,
    /// Another manifest or another store reads differently.
    seed: Digest,
}

#[derive(Clone, Copy, Default)]
struct Look {
    fingerprint: i64,
    /// Milliseconds since 1970.
    modified: i64,
    largest: i64,
}

impl Watcher {
    fn new(store: &Store) -> Self {
        let (root, manifest) = (store.harness.store(), &store.harness.manifest);
        let seed = Digest::of_all([root.as_str(), &manifest.source.text]);
        let transcript = &manifest.transcript;
        let paths = transcript.sources.iter().filter_map(|source| source.path.as_ref());
        let paths = paths.chain(transcript.title_file.as_ref().map(|file| &file.path));
        let mains = manifest.parts.iter().filter(|part| part.main).map(|part| part.path.top());
        let open = |top: &str| {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            Some((format!("{top}/"), open(root.join(top).as_str(), flags, Mode::empty()).ok()?))
        };
        Self { tops: mains.chain(paths.map(|path| path.top())).filter_map(open).collect(), seed }
    }

    /// The state of the main and title files, and then the state with each further source.
    fn look(&self, conversation: Conversation<'_>, sources: usize) -> impl Iterator<Item = Look> {
        let transcript = &conversation.store.harness.manifest.transcript;
        let main = conversation.main.path.as_str();
        let mut first = self.add(Look { fingerprint: self.seed.0 as i64, ..Look::default() }, main);
        if let Some(file) = &transcript.title_file {
            first.fingerprint = self.add(first, &file.path.of(conversation.id)).fingerprint;
        }
        let further = transcript.sources.iter().take(sources).scan(first, move |look, source| {
            if let Some(path) = conversation.path_of(source) {
                if path != main {
                    *look = self.add(*look, &path);
                }
                if source.query.is_some() {
                    *look = self.add(*look, &log_of(&path));
                }
            }
            Some(*look)
        });
        std::iter::once(first).chain(further)
    }

    /// This follows links on the way, but only to notice a change: reading follows none.
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
    fn add(&self, look: Look, path: &str) -> Look {
        let start = self.tops.iter().find_map(|(top, dir)| Some((dir, path.strip_prefix(top)?)));
        let stat = start.map(|(dir, rest)| statat(dir, rest, AtFlags::SYMLINK_NOFOLLOW));
        let Some(Ok(stat)) = stat else { return look };
        let (seconds, nanoseconds) = (stat.st_mtime as i64, stat.st_mtime_nsec as i64);
        let changed = [stat.st_ctime as i64, stat.st_ctime_nsec as i64];
        let numbers = [look.fingerprint, stat.st_size as i64, seconds, nanoseconds];
        let fingerprint = Digest::of_all(numbers.into_iter().chain(changed).map(i64::to_le_bytes));
        let modified = seconds.saturating_mul(1_000).saturating_add(nanoseconds / 1_000_000);
        Look {
            fingerprint: fingerprint.0 as i64,
            modified: look.modified.max(modified),
            largest: look.largest.max(stat.st_size as i64),
        }
    }
}
