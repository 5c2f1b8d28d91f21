//! What is past a limit is refused, and the rest of the history still arrives.

use super::*;
use crate::files::MAX_LINE_BYTES;

/// Lets `abuse` loose in a box that also holds a sound conversation and prompt; returns the holds.
fn holds_after(abuse: impl FnOnce(&World)) -> Vec<String> {
    let world = World::new();
    world.launch();
    world.boxed.start_in("a", &world.shop, "one");
    abuse(&world);
    world.boxed.type_prompt(&world.shop, "typed");
    world.teardown();
    assert_eq!(world.host.turns("a"), ["one"]);
    let held: Vec<_> = world.held().into_iter().map(|(key, _)| key).collect();
    assert!(world.host.mentions("typed") || held == ["prompts.jsonl"]);
    assert!(world.host.files().len() <= 3, "{:?}", world.host.files());

    // Settling for the host clears it away.
    held.iter().for_each(|key| drop(world.with(true, |syncer| syncer.give_up(key))));
    world.launch();
    assert_eq!((world.held(), world.boxed.turns("a").len()), (vec![], 1));
    held
}

fn sparse_terabyte(path: &Utf8Path) {
    write(path, "");
    std::fs::File::options().write(true).open(path).unwrap().set_len(1 << 40).unwrap();
}

#[test]
fn a_sparse_terabyte_is_refused_wherever_it_is() {
    let cases = [
        ("notes/a/big", "a"),
        ("chats/b.db", "b"),
        ("plans/big", "plans/big"),
        ("prompts.jsonl", "prompts.jsonl"),
        ("latest.json", "latest.json"),
        ("recall.db", "recall.db"),
    ];
    for (path, key) in cases {
        assert_eq!(holds_after(|world| sparse_terabyte(&world.boxed.at(path))), [key]);
    }
}

#[test]
fn a_huge_line_and_a_deep_one_are_left_out() {
    let deep = format!(r#","more":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let huge = format!(r#","more":"{}"}}"#, "x".repeat(MAX_LINE_BYTES));
    for ending in [deep, huge] {
        let add = |world: &World| {
            world
                .boxed
                .append("prompts.jsonl", &(prompt(&world.shop, "x").replace('}', &ending) + "\n"))
        };
        assert_eq!(holds_after(add), ["prompts.jsonl#left-out"]);
    }
}

#[test]
fn a_deep_directory_is_left_out() {
    let dig =
        |world: &World| write(&world.boxed.at(&format!("notes/a/{}file", "d/".repeat(60))), "x");
    assert_eq!(holds_after(dig), ["a"]);
}

#[test]
fn a_directory_with_too_many_files_is_left_out() {
    for (dir, count, key) in [("notes/b", 50_001, "b"), ("plans", 100_002, "plans/")] {
        let fill = |world: &World| {
            std::fs::create_dir_all(world.boxed.at(dir)).unwrap();
            (0..count).for_each(|number| {
                drop(std::fs::File::create(world.boxed.at(&format!("{dir}/{number}"))).unwrap())
            });
        };
        assert_eq!(holds_after(fill), [key]);
    }
}
