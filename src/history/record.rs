//! Applies a manifest's rules to one record of a transcript.

use std::borrow::Cow;

use jiff::Timestamp;
use serde_json::value::RawValue;

use crate::manifest::transcript::{Conditions, Rule, TextKind};
use crate::store::fields::{Object, Protobuf, json_text, protobuf, protobuf_text};

/// Seconds since 1970 stay below this, and milliseconds have been above it since 1973.
const FIRST_MILLISECOND: i64 = 100_000_000_000;

pub enum Record<'a> {
    Json(Object<'a>),
    Protobuf(&'a [u8]),
}

/// What a rule took from a record.
#[derive(Debug, PartialEq, Eq)]
pub struct Taken {
    pub tool: Option<String>,
    pub text: String,
}

impl<'a> Record<'a> {
    fn text(&self, path: &str) -> Option<Cow<'a, str>> {
        match self {
            Self::Json(object) => object.text(path),
            Self::Protobuf(message) => protobuf_text(message, path),
        }
    }

    /// A string's content, or any other value as it is spelt.
    pub fn scalar(&self, path: &str) -> Option<Cow<'a, str>> {
        match self {
            Self::Json(object) => {
                let value = object.get(path)?;
                Some(json_text(value).unwrap_or(value.get().into()))
            }
            Self::Protobuf(message) => Some(match protobuf(message, path)? {
                Protobuf::Number(number) => number.to_string().into(),
                Protobuf::Bytes(bytes) => String::from_utf8_lossy(bytes),
            }),
        }
    }

    pub fn time(&self, path: &str) -> Option<Timestamp> {
        let text = self.scalar(path)?;
        match text.parse::<i64>() {
            Ok(number) if number < FIRST_MILLISECOND => Timestamp::from_second(number).ok(),
            Ok(number) => Timestamp::from_millisecond(number).ok(),
            Err(_) => text.parse().ok(),
        }
    }

    /// For each condition, whether it holds. Nested fields come last, as they cost another parse.
    fn tests(&self, conditions: &Conditions) -> impl Iterator<Item = bool> {
        let at = |nested| conditions.iter().filter(move |(path, _)| path.contains('.') == nested);
        at(false).chain(at(true)).map(|(path, wanted)| {
            self.scalar(path).is_some_and(|value| wanted.as_slice().iter().any(|one| *one == value))
        })
    }

    pub fn take(&self, rule: &Rule) -> Vec<Taken> {
        if !self.tests(&rule.when).all(|holds| holds) || self.tests(&rule.unless).any(|holds| holds)
        {
            return Vec::new();
        }
        let taken = match &rule.blocks {
            Some(path) => self.take_blocks(rule, path).unwrap_or_default(),
            None => self.take_own(rule),
        };
        match rule.is {
            TextKind::Prompt | TextKind::Reply if taken.len() > 1 => {
                let texts: Vec<String> = taken.into_iter().map(|block| block.text).collect();
                vec![Taken { tool: None, text: texts.join("\n\n") }]
            }
            _ => taken,
        }
    }

    fn take_blocks(&self, rule: &Rule, path: &str) -> Option<Vec<Taken>> {
        let Self::Json(object) = self else { return None };
        let value = object.get(path)?;
        // Model APIs allow a plain string in place of a list with one block of text.
        if let (TextKind::Prompt | TextKind::Reply, Some(text)) = (rule.is, json_text(value)) {
            return Some(trimmed(rule, &text));
        }
        let members: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
        let blocks = members.iter().filter_map(|raw| Object::parse(raw.get().as_bytes()).ok());
        let fits = |block: &Record<'_>| block.tests(&rule.block).all(|holds| holds);
        Some(blocks.map(Record::Json).filter(fits).flat_map(|block| block.take_own(rule)).collect())
    }

    fn take_own(&self, rule: &Rule) -> Vec<Taken> {
        let mut texts = rule.text.as_slice().iter().filter_map(|path| self.text(path));
        let text = texts.find(|text| !text.is_empty()).unwrap_or_default();
        match rule.name.as_ref().and_then(|path| self.text(path)) {
            Some(tool) => vec![Taken { tool: Some(tool.into_owned()), text: text.into_owned() }],
            None => trimmed(rule, &text),
        }
    }
}

fn trimmed(rule: &Rule, text: &str) -> Vec<Taken> {
    // From the first mark to the last, as the user may have typed one too.
    let inner = rule.between.as_ref().and_then(|[open, close]| {
        Some(text.split_once(open.as_str())?.1.rsplit_once(close.as_str())?.0)
    });
    let text = inner.unwrap_or(text).trim_start_matches(['\r', '\n']).trim_end();
    let taken = |text: &str| Taken { tool: None, text: text.to_owned() };
    if text.is_empty() || rule.skip.iter().any(|start| text.starts_with(start)) {
        Vec::new()
    } else if rule.lines.is_empty() {
        vec![taken(text)]
    } else {
        let rest = |line| rule.lines.iter().find_map(|start| str::strip_prefix(line, start));
        text.lines().filter_map(rest).map(taken).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::seeded;

    fn texts(rule: &str, record: Value) -> Vec<String> {
        let json = record.to_string();
        let record = Record::Json(Object::parse(json.as_bytes()).unwrap());
        record.take(&toml::from_str(rule).unwrap()).into_iter().map(|taken| taken.text).collect()
    }

    #[test]
    fn blocks_of_text_are_one_message_without_the_harnesses_own() {
        let rule = "is = 'prompt'\nunless = { meta = 'true' }\nblocks = 'm.c'\n\
                    block = { t = 'text' }\ntext = 'x'\nskip = ['<note>']";
        let block = |kind, text| json!({"t": kind, "x": text});
        let blocks =
            [block("text", "a"), block("image", "b"), block("text", "<note>"), block("text", "c")];
        assert_eq!(texts(rule, json!({"m": {"c": blocks}})), ["a\n\nc"]);
        assert_eq!(texts(rule, json!({"m": {"c": "plain"}, "meta": false})), ["plain"]);
        assert!(texts(rule, json!({"m": {"c": "plain"}, "meta": true})).is_empty());
    }

    #[test]
    fn a_patch_names_each_of_its_files() {
        let rule = "is = 'file'\ntext = 'patch'\nlines = ['add ', 'drop ']";
        assert_eq!(texts(rule, json!({"patch": "add a\r\n+add b\ndrop c"})), ["a", "c"]);
    }

    #[test]
    fn a_time_is_a_date_or_seconds_or_milliseconds() {
        let json = br#"{"d":"2027-01-15T08:00:00Z","s":1800000000,"m":1800000000000}"#;
        let record = Record::Json(Object::parse(json).unwrap());
        for field in ["d", "s", "m"] {
            assert_eq!(record.time(field).unwrap().as_second(), 1_800_000_000);
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_prompt_survives_whatever_marks_it_holds(prompt in "x(<r>|</r>|\n|\\PC){0,12}x") {
            let rule = "is = 'prompt'\ntext = 'c'\nbetween = ['<r>', '</r>']";
            let record = json!({"c": format!("<r>\n{prompt}\n</r>\n<more>")});
            prop_assert_eq!(texts(rule, record), [prompt]);
        }
    }
}
