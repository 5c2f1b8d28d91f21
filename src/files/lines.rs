//! Reads a log line by line in bounded memory. Lines are bytes.

use std::io::{self, BufRead, BufReader, Read};

use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::without_bom;

pub const MAX_LINE_BYTES: usize = 8 << 20;

pub struct Lines<R> {
    reader: BufReader<R>,
    line: Vec<u8>,
    offset: u64,
}

pub struct Line<'a> {
    /// Without line ending, byte-order mark or surrounding space. Empty when `too_long`.
    pub text: &'a [u8],
    pub too_long: bool,
    /// False for a last line that has no newline.
    pub terminated: bool,
    /// The offset after this line, from where reading began.
    pub end: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader: BufReader::with_capacity(32 << 10, reader), line: Vec::new(), offset: 0 }
    }

    pub fn next_line(&mut self) -> io::Result<Option<Line<'_>>> {
        self.line.clear();
        let mut bounded = (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1);
        let mut length = bounded.read_until(b'\n', &mut self.line)?;
        if length == 0 {
            return Ok(None);
        }
        let terminated = self.line.ends_with(b"\n");
        let too_long = !terminated && length > MAX_LINE_BYTES;
        if too_long {
            length += self.reader.skip_until(b'\n')?;
            self.line.clear();
        }
        self.offset += length as u64;
        let text = without_bom(&self.line).trim_ascii();
        Ok(Some(Line { text, too_long, terminated: terminated || too_long, end: self.offset }))
    }
}

/// Adds to one of agbox's own logs. Each line starts with its newline, so a torn one never spoils
/// the next.
pub fn push_json_line(bytes: &mut Vec<u8>, value: &impl Serialize) {
    bytes.push(b'\n');
    serde_json::to_writer(bytes, value).expect("strings and numbers are valid JSON");
}

/// The values in one of agbox's own logs, in order. A line that a crash cut short gives `None`.
pub fn json_lines<T: DeserializeOwned + Send>(bytes: &[u8]) -> Vec<Option<T>> {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', bytes).chain([bytes.len()]);
    let lines: Vec<_> =
        ends.map(|end| &bytes[std::mem::replace(&mut start, end + 1)..end]).collect();
    let parse = |line| serde_json::from_str(std::str::from_utf8(line).ok()?).ok();
    lines.into_par_iter().with_min_len(64).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_past_the_limit_is_skipped_and_the_next_is_read() {
        let mut log = b"\xef\xbb\xbfone\r\n".to_vec();
        log.extend(vec![b'x'; MAX_LINE_BYTES + 9]);
        log.extend(b"\ntwo");
        let mut lines = Lines::new(log.as_slice());
        assert_eq!(lines.next_line().unwrap().unwrap().text, b"one");
        assert!(lines.next_line().unwrap().unwrap().too_long);
        let last = lines.next_line().unwrap().unwrap();
        assert_eq!((last.text, last.terminated, last.end), (&b"two"[..], false, log.len() as u64));
    }
}
