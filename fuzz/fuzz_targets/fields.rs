//! The decoders alone, which is far quicker than through files: protobuf and JSON paths, records,
//! and the patterns that match a box's file names.
#![no_main]

use std::sync::LazyLock;

use agbox::files::Lines;
use agbox::manifest::{Library, Manifest, Pattern};
use agbox::store::fields::{Object, Protobuf, protobuf};
use agbox::store::records::{LogLine, map_entries};

static MANIFEST: LazyLock<Manifest> =
    LazyLock::new(|| Library::open(&agbox_fuzz::Home::default().env).unwrap().find(None).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (log, map) = (&MANIFEST.merges[0], &MANIFEST.merges[1]);
    let (mut lines, mut end) = (Lines::new(data), 0);
    while let Some(line) = lines.next_line().unwrap() {
        end = line.end;
        if let LogLine::Record(record) = LogLine::decode(log, &line) {
            let _ = (record.identity(), record.is_ambiguous(log));
        }
    }
    assert_eq!(end, data.len() as u64);
    for entry in map_entries(map, data).unwrap_or_default() {
        assert!(entry.value.get().starts_with('"'));
    }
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
