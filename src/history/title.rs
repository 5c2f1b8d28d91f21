//! Reads the titles that harnesses keep outside a transcript.

use std::collections::HashMap;

use crate::files::{Lines, Tree, without_bom};
use crate::manifest::transcript::{TitleFile, TitleLog};
use crate::store::fields::Object;

const MAX_TITLE_CHARS: usize = 120;
const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn tidy(title: &str) -> String {
    super::one_line(title, MAX_TITLE_CHARS)
}

pub fn from_file(tree: &Tree, file: &TitleFile, id: &str) -> Option<String> {
    let text = tree.read(&file.path.of(id), MAX_FILE_BYTES).ok()??;
    string_field(without_bom(&text), &file.field).filter(|title| !title.trim().is_empty())
}

/// Titles by conversation id.
pub fn from_log(tree: &Tree, log: &TitleLog) -> HashMap<String, String> {
    let mut titles = HashMap::new();
    // A shared file may be the user's own link.
    let Ok(file) = std::fs::File::open(tree.path(log.path.as_str())) else { return titles };
    let mut lines = Lines::new(file);
    while let Ok(Some(line)) = lines.next_line() {
        if let Ok(object) = Object::parse(line.text)
            && let (Some(id), Some(title)) = (object.text(&log.id), object.text(&log.field))
            && !title.trim().is_empty()
        {
            titles.insert(id.into_owned(), tidy(&title));
        }
    }
    titles
}

/// The first string with this name in a text protobuf.
fn string_field(mut text: &[u8], name: &str) -> Option<String> {
    loop {
        let start = text.iter().position(|byte| matches!(byte, b'"' | b'\''))?;
        let label = text[..start].trim_ascii_end().strip_suffix(b":").unwrap_or_default();
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let label = label.trim_ascii_end().rsplit(|byte| !is_in_name(byte)).next()?;
        let (value, rest) = unquote(text[start], &text[start + 1..])?;
        if label == name.as_bytes() {
            return Some(String::from_utf8_lossy(&value).into_owned());
        }
        text = rest;
    }
}

/// The bytes up to the closing `quote`, and what follows it.
fn unquote(quote: u8, mut text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let mut value = Vec::new();
    loop {
        match *text.split_off_first()? {
            byte if byte == quote => return Some((value, text)),
            b'\\' if text.first()?.is_ascii_digit() => value.push(number(&mut text, 8, 3)? as u8),
            b'\\' => match *text.split_off_first()? {
                b'x' => value.push(number(&mut text, 16, 2)? as u8),
                width @ (b'u' | b'U') => {
                    let code = number(&mut text, 16, if width == b'u' { 4 } else { 8 })?;
                    let character = char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
                    value.extend(character.to_string().bytes());
                }
                b'a' | b'b' | b'f' | b'n' | b'r' | b't' | b'v' => value.push(b' '),
                itself => value.push(itself),
            },
            byte => value.push(byte),
        }
    }
}

fn number(text: &mut &[u8], radix: u32, most: usize) -> Option<u32> {
    let digits = text.iter().take(most).take_while(|byte| char::from(**byte).is_digit(radix));
    let digits = text.split_off(..digits.count())?;
    u32::from_str_radix(std::str::from_utf8(digits).ok()?, radix).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_field_is_not_mistaken_for_a_longer_name_or_a_value() {
        let text = br#"subtitle:"title:\"no\"" seen:{at:1} title : 'caf\xc3\251 \u4e2d\n\'x\''"#;
        assert_eq!(string_field(text, "title").unwrap(), "café 中 'x'");
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_title_in_octal_comes_back(title: String, other in "[a-z:' ]*") {
            let octal: String = title.bytes().map(|byte| format!("\\{byte:03o}")).collect();
            let text = format!("tag:\"{other}\"  title:\"{octal}\"");
            prop_assert_eq!(string_field(text.as_bytes(), "title"), Some(title));
        }

        #[test]
        fn a_value_is_never_longer_than_its_file(text in r#"t:["'\\xuU0-9a-ft:]{0,24}"#) {
            let value = string_field(text.as_bytes(), "t").unwrap_or_default();
            prop_assert!(value.chars().count() < text.len());
        }
    }
}
