//! Decodes the records of shared files, and checks them against the manifest's shape.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use serde_json::value::RawValue;

use super::fields::{Object, json_text};
use crate::files::{Digest, Line, MAX_LINE_BYTES, without_bom};
use crate::manifest::{FieldType, Merge};

pub const MAX_MAP_BYTES: u64 = 8 << 20;
const MAX_NESTING: usize = 128;

/// The directory and the conversation that a record names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names<'a> {
    pub workspace: Option<Cow<'a, str>>,
    pub conversation: Option<Cow<'a, str>>,
    pub is_command: bool,
}

impl<'a> Names<'a> {
    pub fn read(merge: &Merge, field: impl Fn(&str) -> Option<Cow<'a, str>>) -> Self {
        let named = |name: &Option<String>| field(name.as_deref()?).filter(|text| !text.is_empty());
        Self {
            workspace: named(&merge.workspace),
            conversation: named(&merge.conversation),
            is_command: named(&merge.text).is_some_and(|text| text.starts_with('/')),
        }
    }

    pub fn into_owned(self) -> Names<'static> {
        let own = |text: Option<Cow<'_, str>>| text.map(|text| Cow::Owned(text.into_owned()));
        Names {
            workspace: own(self.workspace),
            conversation: own(self.conversation),
            is_command: self.is_command,
        }
    }
}

pub enum LogLine<'a> {
    Blank,
    Record(LogRecord<'a>),
    /// The start of a record, as a kill or a full disk leaves it.
    Torn,
    TooLarge(String),
    /// Something that the manifest does not describe, with the reason.
    Misshapen(String),
}

pub struct LogRecord<'a> {
    pub names: Names<'a>,
    object: Object<'a>,
}

impl<'a> LogLine<'a> {
    pub fn decode(merge: &Merge, line: &Line<'a>) -> Self {
        if line.too_long {
            return Self::TooLarge(format!("a line is over {} MiB", MAX_LINE_BYTES >> 20));
        }
        let object = match (Object::parse(line.text), line.text.first()) {
            (Ok(object), _) => object,
            (Err(_), None) => return Self::Blank,
            (Err(_), _) if memchr::memmem::find(line.text, b"}\r{").is_some() => {
                return Self::Misshapen("its lines end in a carriage return alone".to_owned());
            }
            (Err(_), Some(b'{' | 0)) => return Self::Torn,
            (Err(_), _) => return Self::Misshapen("a line is not a JSON object".to_owned()),
        };
        if is_too_deep(line.text) {
            return Self::TooLarge(format!("a line nests more than {MAX_NESTING} deep"));
        }
        if let Some(fault) = shape_fault(merge, |name| object.get(name).map(json_type)) {
            return Self::Misshapen(fault);
        }
        Self::Record(LogRecord { names: Names::read(merge, |name| object.text(name)), object })
    }
}

impl LogRecord<'_> {
    /// The same for a line that a harness wrote again with other escapes or in another order.
    pub fn identity(&self) -> Digest {
        let members = self.object.0.iter().map(|(key, value)| {
            let text = json_text(value);
            let marker = if text.is_some() { "string" } else { "other" };
            Digest::of_all([key.0.as_ref(), marker, text.as_deref().unwrap_or(value.get())])
        });
        Digest(members.fold(0, |sum, member| sum.wrapping_add(member.0)))
    }

    /// Whether a harness could read another owner from it than agbox does: Go's decoder takes the
    /// last of the members whose names match in any case.
    pub fn is_ambiguous(&self, merge: &Merge) -> bool {
        [&merge.workspace, &merge.conversation].into_iter().flatten().any(|field| {
            let folded = |name: &str| name.to_uppercase().to_lowercase();
            let wanted = folded(field);
            let mut alike = self.object.0.iter().filter(|(key, _)| folded(&key.0) == wanted);
            alike.next().is_some_and(|(key, _)| key.0 != **field) || alike.next().is_some()
        })
    }
}

/// Names the first required field that is missing or of another type.
pub fn shape_fault(merge: &Merge, type_of: impl Fn(&str) -> Option<FieldType>) -> Option<String> {
    merge.required.iter().find_map(|(name, wanted)| match (type_of(name), wanted) {
        (None, _) => Some(format!("a record has no field `{name}`")),
        (Some(actual), FieldType::String) if actual != *wanted => {
            Some(format!("a record's `{name}` is not a string"))
        }
        (Some(actual), FieldType::Number) if actual != *wanted => {
            Some(format!("a record's `{name}` is not a number"))
        }
        _ => None,
    })
}

fn json_type(value: &RawValue) -> FieldType {
    match value.get().as_bytes().first() {
        Some(b'"') => FieldType::String,
        Some(b'-' | b'0'..=b'9') => FieldType::Number,
        _ => FieldType::Any,
    }
}

/// For valid JSON. A harness with a recursive parser would crash on what is refused here.
fn is_too_deep(json: &[u8]) -> bool {
    if json.len() < 2 * MAX_NESTING || memchr::memchr2_iter(b'[', b'{', json).count() <= MAX_NESTING
    {
        return false;
    }
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    json.iter().any(|byte| {
        match (in_string, std::mem::take(&mut escaped), byte) {
            (true, false, b'\\') => escaped = true,
            (_, false, b'"') => in_string = !in_string,
            (false, _, b'[' | b'{') => depth += 1,
            (false, _, b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_NESTING
    })
}

pub struct MapEntry<'a> {
    pub key: Cow<'a, str>,
    pub value: &'a RawValue,
    pub names: Names<'a>,
}

impl MapEntry<'_> {
    pub fn identity(&self) -> Digest {
        Digest::of(json_text(self.value).as_deref().unwrap_or(self.value.get()).as_bytes())
    }
}

/// The entries of a JSON map, borrowed from `bytes`. An empty file is an empty map.
pub fn map_entries<'a>(merge: &Merge, bytes: &'a [u8]) -> Result<Vec<MapEntry<'a>>> {
    let json = without_bom(bytes).trim_ascii();
    if json.is_empty() {
        return Ok(Vec::new());
    }
    let object = Object::parse(json).context("it is not a whole JSON object")?;
    if is_too_deep(json) {
        bail!("it nests more than {MAX_NESTING} deep");
    }
    let entries = object.0.into_iter().map(|(key, value)| {
        let type_of = |name: &str| match name {
            "key" => Some(FieldType::String),
            "value" => Some(json_type(value)),
            _ => None,
        };
        if let Some(fault) = shape_fault(merge, type_of) {
            bail!(fault);
        }
        let names = Names::read(merge, |name| match name {
            "key" => Some(key.0.clone()),
            _ => json_text(value),
        });
        Ok(MapEntry { key: key.0, value, names })
    });
    entries.collect()
}
