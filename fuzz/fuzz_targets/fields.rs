//! Protobuf and JSON paths, and the patterns that match a box's file names.
#![no_main]

use agbox::manifest::Pattern;
use agbox::store::fields::{Object, Protobuf, protobuf};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for path in ["7", "1.1", "19.2", "20.1.3"] {
        if let Some(Protobuf::Bytes(value)) = protobuf(data, path) {
            assert!(value.len() < data.len());
        }
    }
    if let Ok(object) = Object::parse(data) {
        let _ = (object.text("type"), object.text("message.content"));
    }
    let text = String::from_utf8_lossy(data);
    let (pattern, path) = text.split_once("@@").unwrap_or(("a/{slug}/*_{id}.jsonl", &text));
    if let Ok(pattern) = Pattern::try_from(pattern.to_owned()) {
        // No file name is longer.
        let path: String = path.chars().take(255).collect();
        let id = pattern.match_start(&path).and_then(|found| found.id);
        assert!(id.is_none_or(|id| !id.contains(['/', '.'])));
    }
});
