//! Merges a log of JSON lines. A line's identity is its content, so merging twice is harmless.
//!
//! While both logs have only grown, just their ends are read. Once either was trimmed or rewritten,
//! both are read whole, and the identities that were in step tell a trimmed line from a new one.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};

use super::admit::{Crossing, Wants};
use super::bag::Bag;
use super::log_file::{Appender, Entry, LogFile};
use super::{Job, Pass};
use crate::files::{
    Digest, Stamp, Unsynced, create_private_dir, found, private_file, replace_file,
};
use crate::manifest::Merge;
use crate::state::{BoxHome, remove_all};
use crate::store::records::LogLine;
use crate::sync::ledger::Cursor;

const MAX_BOX_LINES: usize = 2_000_000;
const FEW_TORN_LINES: u64 = 3;
const KNOWN_DIR: &str = "known.v1";

/// The lines of the box's log that need no publishing, eight bytes each in a file of their own.
pub enum Known {
    More(Bag),
    Exactly(Bag),
}

impl Known {
    fn path(home: &BoxHome, merge: &Merge) -> Utf8PathBuf {
        home.dir.join(KNOWN_DIR).join(Digest::of(merge.path.as_str().as_bytes()).to_string())
    }

    fn load(home: &BoxHome, merge: &Merge) -> Result<Bag> {
        let bytes = found(std::fs::read(Self::path(home, merge)))?.unwrap_or_default();
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .map(|id| Digest(u64::from_le_bytes(*id)))
            .collect::<Vec<_>>()
            .into())
    }

    pub fn save(&self, home: &BoxHome, merge: &Merge) -> Result<()> {
        let (Self::More(ids) | Self::Exactly(ids)) = self;
        let bytes: Vec<u8> = ids.as_slice().iter().flat_map(|id| id.0.to_le_bytes()).collect();
        let path = Self::path(home, merge);
        match self {
            Self::Exactly(_) => replace_file(&path, &bytes),
            Self::More(_) if bytes.is_empty() => Ok(()),
            Self::More(_) => {
                create_private_dir(&home.dir.join(KNOWN_DIR))?;
                let mut file = private_file().append(true).open(path)?;
                // A full disk can have cut the last identity short.
                file.set_len(file.metadata()?.len() / 8 * 8)?;
                Ok(file.write_all(&bytes)?)
            }
        }
    }

    pub fn forget_all(home: &BoxHome) -> Result<()> {
        remove_all(&home.dir.join(KNOWN_DIR))
    }
}

/// What a pass found in the host's log.
#[derive(Clone)]
pub struct Reading {
    /// The file's stamp, and where the reading began.
    of: (Option<Stamp>, Cursor),
    lines: Bag,
    end: Cursor,
    passed_over: Vec<bool>,
}

impl Job<'_> {
    pub(super) fn merge_log(&self, pass: &mut Pass) -> Result<()> {
        let (mut host, mut boxed) =
            (LogFile::open(&self.host, self.merge)?, LogFile::open(&self.boxed, self.merge)?);
        let cursors = self
            .state()
            .cursors
            .filter(|[on_host, in_box]| host.continues(on_host) && boxed.continues(in_box));
        let mut known = Bag::default();
        match cursors {
            Some(cursors) => [host.start, boxed.start] = cursors,
            None => known = Known::load(self.syncer.home, self.merge)?,
        }
        let (in_box, box_cursor) = box_lines(&boxed)?;
        // With no box running, one that was given the host's lines gives no cause to read them again.
        let of = (pass.stamps[0], host.start);
        let reading = self.last_reading.take().filter(|last| last.of == of && self.syncer.alone);
        let reading = reading.map_or_else(|| self.read_host(&host, of, &in_box), Ok)?;
        self.last_reading.set(Some(reading.clone()));
        let Reading { lines: on_host, end: host_cursor, passed_over, .. } = reading;
        host.passed_over = passed_over;

        let only_in_box = in_box.minus(&on_host);
        let new = only_in_box.minus(&known.minus(&on_host));
        let is_trimmed = new.as_slice().len() < only_in_box.as_slice().len();
        let (admitted, waiting) = self.judge(&boxed, new, pass)?;
        if !admitted.is_empty() {
            pass.added_to_host = admitted.as_slice().len();
            return self.append_to_host(&boxed, admitted);
        }

        let only_on_host = on_host.minus(&in_box);
        let can_rewrite =
            cursors.is_none() && self.syncer.alone && waiting.is_empty() && pass.left_out.is_none();
        if can_rewrite && (is_trimmed || !only_on_host.is_empty()) {
            // Written afresh, the box's log has the host's order, which is the order of recall.
            pass.wrote_box = true;
            let fill = |staged: &Utf8Path| {
                copy_lines(&host, on_host, Appender::new(private_file().open(staged)?), any)
                    .map(drop)
            };
            return self.boxed.replace(pass.stamps[1], fill).map(drop);
        }
        // A harness would glue its next prompt to an unfinished line.
        let is_unfinished = self.syncer.alone && !boxed.ends_at(&box_cursor);
        if !only_on_host.is_empty() || is_unfinished {
            pass.wrote_box = true;
            let mut appender = Appender::new(self.boxed.open_to_append(&mut Unsynced::default())?);
            if only_on_host.is_empty() {
                appender.push(b"")?;
            }
            return copy_lines(&host, only_on_host, appender, any).map(drop);
        }

        pass.unfinished |= is_trimmed;
        pass.cursors = Some([host_cursor, box_cursor]);
        let settled = in_box.minus(&waiting);
        pass.known = match cursors {
            Some(_) => waiting.is_empty().then_some(Known::More(settled)),
            None if known.is_empty() => Some(Known::More(settled)),
            None => (settled.as_slice() != known.as_slice()).then_some(Known::Exactly(settled)),
        };
        Ok(())
    }

    /// Finds the host's lines that are this workspace's, or that the box has too.
    fn read_host(
        &self,
        host: &LogFile<'_>,
        of: (Option<Stamp>, Cursor),
        in_box: &Bag,
    ) -> Result<Reading> {
        let (mut ids, mut wants, mut misshapen) = (Vec::new(), Wants::new(self), None);
        let mut passed_over = Vec::new();
        let cursor = host.for_each(|entry| {
            let before = ids.len();
            match &entry.line {
                LogLine::Record(record) if wants.is_own(&record.names)? => {
                    ids.push(entry.identity())
                }
                LogLine::Record(record)
                    if !in_box.is_empty() && wants.may_be_from_box(&record.names) =>
                {
                    ids.extend(Some(entry.identity()).filter(|id| in_box.contains(*id)));
                }
                LogLine::Misshapen(cause) => misshapen = Some(cause.clone()),
                _ => {}
            }
            if ids.len() > before {
                passed_over.resize(entry.number, true);
                passed_over.push(false);
            }
            Ok(())
        })?;
        if cursor.faults > cursor.records && (misshapen.is_some() || cursor.faults > FEW_TORN_LINES)
        {
            return Err(self.mismatch(
                "host",
                misshapen.as_deref().unwrap_or("most of its lines are not records"),
            ));
        }
        Ok(Reading { of, lines: ids.into(), end: cursor, passed_over })
    }

    /// Sorts the box's new lines into those that cross now and those that wait. Writes nothing, so
    /// that a line of the wrong shape stops the merge before any other has gone.
    fn judge(&self, boxed: &LogFile<'_>, mut new: Bag, pass: &mut Pass) -> Result<(Bag, Bag)> {
        let (mut admitted, mut waiting) = (Vec::new(), Vec::new());
        if !new.is_empty() {
            boxed.for_each(|entry| {
                let id = entry.identity();
                match new.take(id).then(|| self.judge_line(entry, pass)).transpose()? {
                    Some(Crossing::Now) => admitted.push(id),
                    Some(Crossing::Later) => waiting.push(id),
                    Some(Crossing::Never) | None => {}
                }
                Ok(())
            })?;
        }
        Ok((admitted.into(), waiting.into()))
    }

    fn judge_line(&self, entry: &Entry<'_>, pass: &mut Pass) -> Result<Crossing> {
        match &entry.line {
            LogLine::Record(record) if record.is_ambiguous(self.merge) => {
                pass.left_out = Some("it names its workspace or conversation twice".to_owned());
            }
            LogLine::Record(record) => return self.admit(&record.names, pass),
            LogLine::Misshapen(cause) => self.leave_out_or_fail(pass, cause.clone())?,
            LogLine::TooLarge(cause) => pass.left_out = Some(cause.clone()),
            LogLine::Torn => pass.torn = true,
            LogLine::Blank => {}
        }
        Ok(Crossing::Never)
    }

    fn append_to_host(&self, boxed: &LogFile<'_>, admitted: Bag) -> Result<()> {
        let _lock = self.lock_host()?;
        let mut unsynced = Unsynced::default();
        let appender = Appender::new(self.host.open_to_append(&mut unsynced)?);
        // Another box can rewrite its log meanwhile, so an identity alone is not trusted.
        let is_fit =
            |entry: &Entry<'_>| Ok(self.judge_line(entry, &mut Pass::default())? == Crossing::Now);
        unsynced.add(copy_lines(boxed, admitted, appender, is_fit)?)?;
        Ok(unsynced.sync()?)
    }
}

fn box_lines(boxed: &LogFile<'_>) -> Result<(Bag, Cursor)> {
    let mut ids = Vec::new();
    let cursor = boxed.for_each(|entry| {
        ensure!(ids.len() < MAX_BOX_LINES, "the box's file has more than {MAX_BOX_LINES} lines");
        ids.push(entry.identity());
        Ok(())
    })?;
    Ok((ids.into(), cursor))
}

fn any(_: &Entry<'_>) -> Result<bool> {
    Ok(true)
}

fn copy_lines(
    from: &LogFile<'_>,
    mut wanted: Bag,
    mut to: Appender,
    is_fit: impl Fn(&Entry<'_>) -> Result<bool>,
) -> Result<File> {
    from.for_each(|entry| {
        let id = entry.identity();
        if wanted.contains(id) && is_fit(entry)? && wanted.take(id) {
            to.push(entry.text)
        } else {
            Ok(())
        }
    })?;
    to.finish()
}
