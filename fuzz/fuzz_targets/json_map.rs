//! A map that a merge has changed is still JSON, and has every key that it had.
#![no_main]

use agbox::files::without_bom;
use agbox::store::fields::Object;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (before, after) = agbox_fuzz::merge("cache/projects.json", data);
    if after != before {
        let after = Object::parse(without_bom(&after).trim_ascii()).unwrap();
        let before =
            Object::parse(without_bom(&before).trim_ascii()).map_or(Vec::new(), |object| object.0);
        assert!(before.iter().all(|(key, _)| after.0.iter().any(|(other, _)| other == key)));
    }
});
