//! For each merge: no host byte or record is lost, twice equals once, and no other workspace's
//! record crosses in either direction.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

/// A record: whether it is this workspace's, and a small number, so that repeats are common.
fn records() -> impl Strategy<Value = Vec<(bool, u8)>> {
    prop::collection::vec((prop::bool::weighted(0.7), 0..6u8), 0..8)
}

impl World {
    fn dir(&self, is_ours: bool) -> &str {
        if is_ours { &self.shop } else { &self.other }
    }

    /// Syncs again, and checks that not a byte of the host changes.
    fn assert_twice_equals_once(&self) {
        let bytes = || {
            self.host.files().iter().map(|path| std::fs::read(path).unwrap()).collect::<Vec<_>>()
        };
        let once = bytes();
        self.teardown();
        self.launch();
        assert!(bytes() == once, "a second merge changed the host");
    }
}

impl Store {
    /// Each prompt's directory and text, decoded and sorted.
    fn prompts(&self) -> Vec<(String, String)> {
        let decode = |line: &str| {
            let record: BTreeMap<String, String> =
                serde_json::from_str(line.trim_start_matches('\u{feff}')).ok()?;
            Some((record["dir"].clone(), record["text"].clone()))
        };
        let mut prompts: Vec<_> = self.read("prompts.jsonl").lines().filter_map(decode).collect();
        prompts.sort();
        prompts
    }

    fn recall(&self, text: &str, time: usize, dir: &str) {
        let manifest: toml::Table = include_str!("toy.toml").parse().unwrap();
        let is_new = !self.at("recall.db").exists();
        let database = self.database("recall.db");
        if is_new {
            database
                .execute_batch(manifest["merge"][3]["table"]["create"].as_str().unwrap())
                .unwrap();
        }
        let upsert = "INSERT INTO recall (text, time, dir) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET time = ?2, dir = ?3";
        database.execute(upsert, (text, time as i64, dir)).unwrap();
        drop(database);
        self.touch("recall.db");
    }

    /// Also checks the full-text index.
    fn recalled(&self) -> BTreeMap<String, (i64, String)> {
        if !self.at("recall.db").exists() {
            return BTreeMap::new();
        }
        let database = self.database("recall.db");
        database
            .execute_batch(
                "BEGIN; INSERT INTO words(words, rank) VALUES ('integrity-check', 1); ROLLBACK",
            )
            .unwrap();
        let mut rows = database.prepare("SELECT text, time, dir FROM recall").unwrap();
        rows.query_map([], |row| Ok((row.get(0)?, (row.get(1)?, row.get(2)?))))
            .unwrap()
            .map(Result::unwrap)
            .collect()
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_log_merge_keeps_its_promises(
        before in records(), during in records(), typed in records(),
        start in prop::sample::select(&["", "\u{feff}", "\n"]),
        newline in prop::sample::select(&["\n", "\r\n", "\n\n"]),
        end in prop::sample::select(&["", "{\"text\":\"torn", "{\"te"]),
    ) {
        let world = World::new();
        let record = |side: &str, (is_ours, number): &(bool, u8)| (world.dir(*is_ours).to_owned(), format!("{side} <{number}>"));
        let lines = |side, records: &[(bool, u8)], newline: &str| -> String {
            records.iter().map(|one| record(side, one)).map(|(dir, text)| prompt(&dir, &text) + newline).collect()
        };
        world.host.append("prompts.jsonl", &format!("{start}{}", lines("host", &before, newline)));
        world.launch();
        // The box's harness writes its file again, with other escapes.
        write(&world.boxed.at("prompts.jsonl"), world.boxed.read("prompts.jsonl").replace('<', "\\u003c"));
        world.boxed.append("prompts.jsonl", &lines("box", &typed, "\n"));
        world.host.append("prompts.jsonl", &(lines("host", &during, newline) + end));
        let host_bytes = world.host.read("prompts.jsonl");
        world.teardown();

        prop_assert!(world.host.read("prompts.jsonl").starts_with(&host_bytes));
        let ours = typed.iter().filter(|(is_ours, _)| *is_ours).map(|one| record("box", one));
        let mut expected: Vec<_> = before.iter().chain(&during).map(|one| record("host", one)).chain(ours).collect();
        expected.sort();
        prop_assert_eq!(&world.host.prompts(), &expected);
        world.assert_twice_equals_once();
        let mut in_box = world.boxed.prompts();
        in_box.retain(|(dir, text)| *dir == world.shop || text.starts_with("host"));
        expected.retain(|(dir, _)| *dir == world.shop);
        prop_assert_eq!(in_box, expected);
        prop_assert_eq!(world.held().is_empty(), typed.iter().all(|(is_ours, _)| *is_ours));
    }

    #[test]
    fn a_map_merge_keeps_its_promises(before in records(), written in records(), layout in 0..3) {
        let world = World::new();
        let map = |side: &str, records: &[(bool, u8)]| -> BTreeMap<String, String> {
            records.iter().map(|(is_ours, number)| (format!("{}/{number}", world.dir(*is_ours)), side.to_owned())).collect()
        };
        let on_host = map("host", &before);
        let text = match layout {
            0 => serde_json::to_string(&on_host)?,
            1 => serde_json::to_string_pretty(&on_host)?,
            _ => format!("\u{feff}{}\r\n", serde_json::to_string_pretty(&on_host)?.replace('\n', "\r\n")),
        };
        write(&world.host.at("names.json"), &text);
        world.launch();
        let read = |store: &Store| -> BTreeMap<String, String> {
            serde_json::from_str(store.read("names.json").trim_start_matches('\u{feff}')).unwrap_or_default()
        };
        let is_ours = |(key, _): &(String, String)| !key.starts_with(&world.other);
        prop_assert_eq!(read(&world.boxed), on_host.clone().into_iter().filter(is_ours).collect());
        // The box drops every entry that it does not write.
        write(&world.boxed.at("names.json"), serde_json::to_string(&map("BOX!", &written))?);
        world.teardown();

        let expected = on_host.into_iter().chain(map("BOX!", &written).into_iter().filter(is_ours)).collect();
        prop_assert_eq!(read(&world.host), expected);
        let merged = world.host.read("names.json").replace("BOX!", "host");
        let mut rest = merged.chars();
        prop_assert!(text.chars().all(|old| rest.any(|new| new == old)), "bytes of {text:?} are missing from {merged:?}");
        world.assert_twice_equals_once();
        prop_assert_eq!(read(&world.boxed), read(&world.host).into_iter().filter(is_ours).collect());
    }

    #[test]
    fn a_table_merge_keeps_its_promises(before in records(), during in records(), typed in records()) {
        let world = World::new();
        let mut expected = BTreeMap::new();
        let mut recall = |store: &Store, records: &[(bool, u8)], start: usize, step: usize| {
            for (index, (is_ours, number)) in records.iter().enumerate() {
                let (time, is_forged) = (start + step * index, !is_ours && store.0 == world.boxed.0);
                let text = format!("{} {number}", if is_forged { "forged" } else { "prompt" });
                store.recall(&text, time, world.dir(*is_ours));
                let row = (time as i64, world.dir(*is_ours).to_owned());
                if !is_forged && expected.get(&text).is_none_or(|old| *old < row) {
                    expected.insert(text, row);
                }
            }
        };
        recall(&world.host, &before, 0, 1);
        world.launch();
        prop_assert!(!world.boxed.mentions(&world.other));
        recall(&world.host, &during, 100, 2);
        recall(&world.boxed, &typed, 101, 2);
        world.teardown();

        prop_assert_eq!(&world.host.recalled(), &expected);
        world.assert_twice_equals_once();
        expected.retain(|_, (_, dir)| *dir == world.shop);
        prop_assert_eq!(world.boxed.recalled(), expected);
    }
}

#[test]
fn a_line_trimmed_on_the_host_does_not_come_back_and_one_trimmed_in_the_box_stays() {
    let world = World::new();
    ["one", "two", "three"].iter().for_each(|text| world.host.type_prompt(&world.shop, text));
    world.launch();
    let only = |texts: &[&str]| {
        texts.iter().map(|text| prompt(&world.shop, text) + "\n").collect::<String>()
    };
    write(&world.host.at("prompts.jsonl"), only(&["two", "three"]));
    write(&world.boxed.at("prompts.jsonl"), only(&["one", "three", "four"]));
    world.teardown();
    assert_eq!(
        [&world.host, &world.boxed].map(|store| store.read("prompts.jsonl")),
        [(); 2].map(|()| only(&["two", "three", "four"]))
    );
}

#[test]
fn a_torn_append_is_completed() {
    let world = World::new();
    world.launch();
    world.boxed.type_prompt(&world.shop, "typed");
    world.host.append("prompts.jsonl", &prompt(&world.shop, "typed")[..12]);
    world.teardown();
    assert_eq!(world.host.read("prompts.jsonl"), prompt(&world.shop, "typed") + "\n");
}

#[test]
fn a_file_of_another_shape_stops_its_own_merge_alone() {
    let cases = [
        ("prompts.jsonl", "{\"text\":\"a\",\"dir\":\"/\"}\r{}\n"),
        ("prompts.jsonl", "{\"words\":\"x\"}\n"),
        ("names.json", "{\"/a\": \"cut"),
        ("recall.db", "not a database"),
    ];
    for ((path, broken), is_on_host) in
        cases.into_iter().flat_map(|case| [(case, true), (case, false)])
    {
        let world = World::new();
        world.launch();
        world.boxed.type_prompt(&world.shop, "typed");
        write(&world.boxed.at("names.json"), json!({ &world.shop: "named" }).to_string());
        world.boxed.recall("recalled", 1, &world.shop);
        match is_on_host {
            true => write(&world.host.at(path), broken),
            false if path == "recall.db" => write(&world.boxed.at(path), broken),
            false => world.boxed.append(path, broken),
        }
        let in_box = world.boxed.read(path);
        world.teardown();
        assert_eq!(world.held(), [(path.to_owned(), HoldKind::Damaged)]);
        assert_eq!(
            (world.host.read(path).as_str(), world.boxed.read(path)),
            (if is_on_host { broken } else { "" }, in_box)
        );
        assert_eq!(
            ["typed", "named", "recalled"].iter().filter(|word| world.host.mentions(word)).count(),
            2
        );
    }
}

#[test]
fn a_record_that_a_harness_could_read_as_anothers_is_left_out() {
    let world = World::new();
    world.launch();
    let (shop, other) = (&world.shop, &world.other);
    for members in [
        format!(r#""dir":"{other}","dir":"{shop}""#),
        format!(r#""dir":"{shop}","DIR":"{other}""#),
        format!(r#""dir":"{shop}/../shop2""#),
    ] {
        world.boxed.append("prompts.jsonl", &format!("{{\"text\":\"x\",{members}}}\n"));
    }
    world.teardown();
    assert_eq!((world.host.read("prompts.jsonl").as_str(), world.held().len()), ("", 1));
}

#[test]
fn the_newer_conversation_is_the_latest_but_never_a_held_or_missing_one() {
    let latest = |host_is_newer: bool, in_box: &str| {
        let world = World::new();
        world.launch();
        let mut order = [(&world.boxed, "boxed"), (&world.host, "hosted")];
        order.rotate_left(usize::from(!host_is_newer));
        order.iter().for_each(|(store, id)| store.start_in(id, &world.shop, "x"));
        write(&world.boxed.at("chats/broken.db"), "garbage");
        for (store, id) in [(&world.host, "hosted"), (&world.boxed, in_box)] {
            write(&store.at("latest.json"), json!({ &world.shop: id }).to_string());
        }
        let missing = world.teardown().missing.len();
        (
            serde_json::from_str::<BTreeMap<String, String>>(&world.host.read("latest.json"))
                .unwrap()
                .remove(&world.shop)
                .unwrap(),
            missing,
        )
    };
    assert_eq!(latest(true, "boxed"), ("hosted".to_owned(), 0));
    assert_eq!(latest(false, "boxed"), ("boxed".to_owned(), 0));
    assert_eq!(latest(false, "broken"), ("hosted".to_owned(), 0));
    assert_eq!(latest(false, "unsaved"), ("hosted".to_owned(), 1));
}
