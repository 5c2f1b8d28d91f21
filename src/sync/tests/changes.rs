//! Every change is noticed, also once the ledger knows a unit's directories and none is listed.

use super::*;

fn with_shapes() -> World {
    let world = World::new();
    world.host.start_in("a", &world.shop, "one");
    write(&world.host.at("notes/a/deep/er/file"), "first");
    std::fs::create_dir(world.host.at("notes/a/empty")).unwrap();
    world.launch();
    std::fs::create_dir(world.boxed.at("notes/a/empty")).unwrap();
    let shapes = || Ledger::load(&world.home.dir).unwrap().shapes;
    while shapes().iter().any(|side| !side.contains_key("a")) {
        std::thread::sleep(std::time::Duration::from_millis(20));
        world.teardown();
        world.launch();
    }
    world
}

#[test]
fn a_new_or_edited_file_crosses_from_any_depth() {
    for path in ["notes/a/new", "notes/a/empty/new", "notes/a/deep/er/new", "notes/a/deep/er/file"]
    {
        let world = with_shapes();
        write(&world.boxed.at(path), "from the box");
        world.teardown();
        assert_eq!(world.host.read(path), "from the box");

        let world = with_shapes();
        write(&world.host.at(path), "from the host");
        world.launch();
        assert_eq!(world.boxed.read(path), "from the host");
    }
}

#[test]
fn a_turn_or_a_part_that_was_not_there_crosses() {
    let world = with_shapes();
    world.host.say("a", "two");
    world.launch();
    assert_eq!(world.boxed.turns("a"), ["one", "two"]);

    let world = World::new();
    world.host.start_in("b", &world.shop, "one");
    world.launch();
    write(&world.host.at("notes/b/late"), "late");
    world.launch();
    assert_eq!(world.boxed.read("notes/b/late"), "late");
}

#[test]
fn a_directory_swapped_for_a_link_is_not_followed() {
    let world = with_shapes();
    std::fs::rename(world.boxed.at("notes/a/deep"), world.boxed.at("elsewhere")).unwrap();
    std::os::unix::fs::symlink(world.boxed.at("elsewhere"), world.boxed.at("notes/a/deep"))
        .unwrap();
    write(&world.boxed.at("elsewhere/er/file"), "through the link");
    assert!(world.teardown().warnings.concat().contains("notes/a/deep is a link"));
    assert_eq!(world.host.read("notes/a/deep/er/file"), "first");
}
