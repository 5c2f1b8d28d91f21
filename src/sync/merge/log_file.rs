//! Reads a log from a cursor, and appends whole lines to one that others may be appending to.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::files::{Digest, Lines, write_step};
use crate::manifest::Merge;
use crate::store::records::LogLine;
use crate::sync::ledger::Cursor;
use crate::sync::side::SharedFile;

const MAX_LOG_BYTES: u64 = 4 << 30;
/// Trimming a log shifts all of it, so this much before a cursor shows whether it still holds.
const TAIL_BYTES: u64 = 16 << 10;
const WRITE_BYTES: usize = 64 << 10;
const SETTLING_PAUSE: Duration = Duration::from_millis(100);
const MAX_SETTLING_PAUSES: usize = 20;

/// A log as it was when it was opened; a missing one is empty.
pub struct LogFile<'a> {
    merge: &'a Merge,
    file: Option<File>,
    size: u64,
    inode: u64,
    pub start: Cursor,
    /// By their number from `start`, the lines that an earlier reading found to be of no interest.
    pub passed_over: Vec<bool>,
}

impl<'a> LogFile<'a> {
    pub fn open(shared: &SharedFile<'_>, merge: &'a Merge) -> Result<Self> {
        let file = shared.open()?;
        let metadata = file.as_ref().map(File::metadata).transpose()?;
        let (size, inode) = metadata.map_or((0, 0), |metadata| (metadata.len(), metadata.ino()));
        ensure!(size <= MAX_LOG_BYTES, "{} is over {} GiB", shared.path(), MAX_LOG_BYTES >> 30);
        Ok(Self { merge, file, size, inode, start: Cursor::default(), passed_over: Vec::new() })
    }

    /// Whether the file has only grown since `cursor` was taken.
    pub fn continues(&self, cursor: &Cursor) -> bool {
        let is_same_file = cursor.inode == self.inode && cursor.offset <= self.size;
        cursor.offset == 0
            || (is_same_file && self.tail(cursor.offset).is_ok_and(|tail| tail == cursor.tail))
    }

    pub fn ends_at(&self, cursor: &Cursor) -> bool {
        cursor.offset == self.size
    }

    fn tail(&self, end: u64) -> Result<Digest> {
        let mut tail = vec![0; end.min(TAIL_BYTES) as usize];
        if let Some(file) = &self.file {
            file.read_exact_at(&mut tail, end.saturating_sub(TAIL_BYTES))?;
        }
        Ok(Digest::of(&tail))
    }

    /// Visits each line from the start, but for an unfinished last one, and returns where it got to.
    pub fn for_each(&self, mut visit: impl FnMut(&Entry<'_>) -> Result<()>) -> Result<Cursor> {
        let Some(mut file) = self.file.as_ref() else { return Ok(Cursor::default()) };
        let mut cursor = self.start;
        file.seek(SeekFrom::Start(cursor.offset))?;
        let mut lines = Lines::new(file.take(self.size - cursor.offset));
        for number in 0.. {
            let Some(line) = lines.next_line()? else { break };
            let length = self.start.offset + line.end - cursor.offset;
            if self.passed_over.get(number) == Some(&true) {
                cursor.offset += length;
                continue;
            }
            let entry =
                Entry { line: LogLine::decode(self.merge, &line), text: line.text, number, length };
            match entry.line {
                LogLine::Torn if !line.terminated => break,
                LogLine::Blank => {}
                LogLine::Record(_) => cursor.records += 1,
                _ => cursor.faults += 1,
            }
            cursor.offset += length;
            if !matches!(entry.line, LogLine::Blank) {
                visit(&entry)?;
            }
        }
        Ok(Cursor { inode: self.inode, tail: self.tail(cursor.offset)?, ..cursor })
    }
}

pub struct Entry<'a> {
    pub line: LogLine<'a>,
    pub text: &'a [u8],
    pub number: usize,
    length: u64,
}

impl Entry<'_> {
    pub fn identity(&self) -> Digest {
        match &self.line {
            LogLine::Record(record) => record.identity(),
            _ => Digest::of_all([self.text, &self.length.to_le_bytes()]),
        }
    }
}

/// Every write ends at the end of a line, so other appenders' lines fall between them.
pub struct Appender {
    file: File,
    buffer: Vec<u8>,
    has_begun: bool,
}

impl Appender {
    pub fn new(file: File) -> Self {
        Self { file, buffer: Vec::new(), has_begun: false }
    }

    pub fn push(&mut self, line: &[u8]) -> Result<()> {
        let rest = if self.has_begun { line } else { self.join_to_end(line)? };
        self.buffer.extend_from_slice(rest);
        self.buffer.push(b'\n');
        self.has_begun = true;
        if self.buffer.len() >= WRITE_BYTES { self.flush() } else { Ok(()) }
    }

    /// Deals with a file that does not end in a newline. If it ends in the start of this very line,
    /// as a crash of agbox's leaves it, only the rest is needed.
    fn join_to_end<'l>(&mut self, line: &'l [u8]) -> Result<&'l [u8]> {
        let size = settled_size(&self.file, || std::thread::sleep(SETTLING_PAUSE))?;
        let length = size.min(line.len() as u64 + 1);
        let mut end = vec![0; length as usize];
        self.file.read_exact_at(&mut end, size - length)?;
        let unfinished =
            memchr::memrchr(b'\n', &end).map_or(&end[..], |newline| &end[newline + 1..]);
        Ok(line.strip_prefix(unfinished).filter(|rest| !rest.is_empty()).unwrap_or_else(|| {
            self.buffer.extend((!unfinished.is_empty()).then_some(b'\n'));
            line
        }))
    }

    fn flush(&mut self) -> Result<()> {
        write_step();
        self.file.write_all(&self.buffer)?;
        self.buffer.clear();
        write_step();
        Ok(())
    }

    pub fn finish(mut self) -> Result<File> {
        self.flush().map(|()| self.file)
    }
}

/// The size at which the file ends in a newline, or stays. Another program's append can be seen
/// half done, and must not be taken for a torn line and mended.
fn settled_size(file: &File, mut pause: impl FnMut()) -> Result<u64> {
    let mut earlier = None;
    for _ in 0..MAX_SETTLING_PAUSES {
        let (size, mut last) = (file.metadata()?.len(), [b'\n']);
        file.read_at(&mut last, size.saturating_sub(1))?;
        if last == [b'\n'] || earlier.replace(size) == Some(size) {
            return Ok(size);
        }
        pause();
    }
    bail!("another program is in the middle of writing a line to it")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size, and the number of pauses, when each pause brings the next piece.
    fn settle(start: &str, mut pieces: impl Iterator<Item = &'static str>) -> Result<(u64, usize)> {
        let (mut file, mut pauses) = (&tempfile::tempfile()?, 0);
        file.write_all(start.as_bytes())?;
        let size = settled_size(file, || {
            pauses += 1;
            file.write_all(pieces.next().unwrap_or_default().as_bytes()).unwrap();
        })?;
        Ok((size, pauses))
    }

    #[test]
    fn a_line_is_torn_only_once_it_has_stopped_growing() {
        assert_eq!(settle("", [].into_iter()).unwrap(), (0, 0));
        assert_eq!(settle("{}\n", ["{"].into_iter()).unwrap(), (3, 0));
        assert_eq!(settle("{}\n{", [].into_iter()).unwrap(), (4, 1));
        assert_eq!(settle("{}\n{", ["}", "\n"].into_iter()).unwrap(), (6, 2));
        assert!(settle("{", std::iter::repeat(" ")).is_err());
    }
}
