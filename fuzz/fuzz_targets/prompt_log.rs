//! A merge only appends to the host's log.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (before, after) = agbox_fuzz::merge("history.jsonl", data);
    assert!(after.starts_with(&before));
    assert!(after == before || after.ends_with(b"\n"));
});
