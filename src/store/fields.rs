//! Picks single fields out of JSON and protobuf by the dotted paths that a manifest gives.
//!
//! Nothing else of a value is decoded, so unknown fields, odd numbers and the lone surrogates that
//! JavaScript harnesses write do no harm.

use std::borrow::Cow;
use std::fmt;

use prost::encoding::{WireType, decode_key, decode_varint};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// A JSON string, decoded. A lone surrogate becomes replacement characters.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Text<'a>(pub Cow<'a, str>);

impl<'de> Deserialize<'de> for Text<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextVisitor;
        impl<'de> Visitor<'de> for TextVisitor {
            type Value = Text<'de>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }
            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Text<'de>, E> {
                Ok(Text(lossy(bytes)))
            }
            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text<'de>, E> {
                Ok(Text(lossy(bytes).into_owned().into()))
            }
        }
        deserializer.deserialize_bytes(TextVisitor)
    }
}

/// Checking alone is several times quicker than mending, and nearly all text passes.
fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    std::str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

/// The members of a JSON object in their order, repeats included, with their values as written.
#[derive(Debug)]
pub struct Object<'a>(pub Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ObjectVisitor;
        impl<'de> Visitor<'de> for ObjectVisitor {
            type Value = Object<'de>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a JSON object")
            }
            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
                let mut members = Vec::with_capacity(8);
                while let Some(member) = map.next_entry()? {
                    members.push(member);
                }
                Ok(Object(members))
            }
        }
        deserializer.deserialize_map(ObjectVisitor)
    }
}

impl<'a> Object<'a> {
    pub fn parse(json: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json)
    }

    /// The value at a dotted path. Of repeated members the last counts, as it does for harnesses.
    pub fn get(&self, path: &str) -> Option<&'a RawValue> {
        let (name, rest) =
            path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
        let (_, value) = self.0.iter().rev().find(|(key, _)| key.0 == name)?;
        match rest {
            Some(rest) => Object::parse(value.get().as_bytes()).ok()?.get(rest),
            None => Some(*value),
        }
    }

    pub fn text(&self, path: &str) -> Option<Cow<'a, str>> {
        json_text(self.get(path)?)
    }
}

/// The content of a JSON string; `None` for any other value.
pub fn json_text(value: &RawValue) -> Option<Cow<'_, str>> {
    let written = value.get().strip_prefix('"')?.strip_suffix('"')?;
    match memchr::memchr(b'\\', written.as_bytes()) {
        None => Some(Cow::Borrowed(written)),
        Some(_) => serde_json::from_str::<Text<'_>>(value.get()).ok().map(|text| text.0),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protobuf<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The first value at a path of field numbers, such as `1.2`.
pub fn protobuf<'a>(message: &'a [u8], path: &str) -> Option<Protobuf<'a>> {
    path.split('.').try_fold(Protobuf::Bytes(message), |value, number| match value {
        Protobuf::Bytes(message) => protobuf_field(message, number.parse().ok()?),
        Protobuf::Number(_) => None,
    })
}

pub fn protobuf_text<'a>(message: &'a [u8], path: &str) -> Option<Cow<'a, str>> {
    match protobuf(message, path)? {
        Protobuf::Bytes(bytes) => Some(String::from_utf8_lossy(bytes)),
        Protobuf::Number(_) => None,
    }
}

fn protobuf_field(mut message: &[u8], wanted: u32) -> Option<Protobuf<'_>> {
    loop {
        let (number, wire_type) = decode_key(&mut message).ok()?;
        let value = match wire_type {
            WireType::Varint => Protobuf::Number(decode_varint(&mut message).ok()?),
            WireType::SixtyFourBit => Protobuf::Bytes(message.split_off(..8)?),
            WireType::ThirtyTwoBit => Protobuf::Bytes(message.split_off(..4)?),
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
                Protobuf::Bytes(message.split_off(..length)?)
            }
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        if number == wanted {
            return Some(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use prost::encoding::{bytes, string, uint64};

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_lone_surrogate_does_not_hide_the_other_fields() {
        let object = Object::parse(br#"{"a":"\ud83d","p":{"cwd":"/R\u0026D"},"n":[1]}"#).unwrap();
        assert_eq!(object.text("p.cwd").unwrap(), "/R&D");
        assert!(object.text("a").is_some());
        assert_eq!(object.text("n"), None);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_nested_protobuf_field_is_found_among_others(text: String, noise: u64, field in 1..500u32) {
            let mut inner = Vec::new();
            uint64::encode(field + 1, &noise, &mut inner);
            string::encode(field, &text, &mut inner);
            let mut outer = Vec::new();
            bytes::encode(3, &inner, &mut outer);
            prop_assert_eq!(protobuf_text(&outer, &format!("3.{field}")).unwrap(), text);
            prop_assert_eq!(protobuf(&outer, &format!("3.{}", field + 1)), Some(Protobuf::Number(noise)));
        }

        #[test]
        fn a_protobuf_value_never_exceeds_its_message(message: Vec<u8>) {
            if let Some(Protobuf::Bytes(value)) = protobuf(&message, "1.1") {
                prop_assert!(value.len() < message.len());
            }
        }

        #[test]
        fn json_text_is_what_was_encoded(text: String) {
            let json = serde_json::json!({ "a": { "b": text } }).to_string();
            prop_assert_eq!(Object::parse(json.as_bytes()).unwrap().text("a.b").unwrap(), text);
        }
    }
}
