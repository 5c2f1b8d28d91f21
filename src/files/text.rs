//! Reads the files that people write by hand: config and manifests.

use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use camino::Utf8Path;
use serde::de::DeserializeOwned;

const MAX_TEXT_BYTES: u64 = 4 << 20;

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub fn read_text(path: &Utf8Path) -> Result<String> {
    let read = || -> Result<String> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is over {} MiB", MAX_TEXT_BYTES >> 20);
        let text = std::str::from_utf8(without_bom(&bytes)).context("it is not saved as UTF-8")?;
        Ok(text.to_owned())
    };
    read().with_context(|| format!("cannot read {path}"))
}

/// Fails with `file:line: cause`. The line itself is not quoted, as it may hold a secret.
pub fn parse_toml<T: DeserializeOwned>(file: &str, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        let line = memchr::memchr_iter(b'\n', before).count() + 1;
        anyhow!("{file}:{line}: {}", without_value(error.message()))
    })
}

/// serde quotes a string that is of the wrong type.
fn without_value(message: &str) -> String {
    let expected = message
        .strip_prefix("invalid type: string ")
        .and_then(|rest| rest.rsplit_once(", expected "));
    expected.map_or(message.to_owned(), |(_, expected)| {
        format!("invalid type: a string, expected {expected}")
    })
}
