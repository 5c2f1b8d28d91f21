//! The rules for conversations, one by one.

use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

/// A world in which conversation `a` is in step and a box is running.
fn running() -> World {
    let world = World::new();
    world.host.start_in("a", &world.shop, "one");
    world.launch();
    world
}

fn held(key: &str, kind: HoldKind) -> Vec<(String, HoldKind)> {
    vec![(key.to_owned(), kind)]
}

#[test]
fn the_owner_falls_back_on_the_parent_and_then_on_the_shared_files() {
    let world = World::new();
    world.host.start_in("own", &format!("{}/src", world.shop), "x");
    world.host.start("child", json!({ "parent": "own" }), "x");
    world.host.start("theirs", json!({ "dir": world.other, "parent": "own" }), "x");
    for id in ["prompted", "latest", "nobodys"] {
        world.host.start(id, json!({}), "x");
    }
    world.host.append(
        "prompts.jsonl",
        &json!({ "text": "x", "dir": world.shop, "chat": "prompted" }).to_string(),
    );
    write(&world.host.at("latest.json"), json!({ &world.shop: "latest" }).to_string());
    world.launch();
    let mut ids = vec!["own", "child", "theirs", "prompted", "latest", "nobodys"];
    ids.retain(|id| !world.boxed.turns(id).is_empty());
    assert_eq!(ids, ["own", "child", "prompted", "latest"]);
}

#[test]
fn rows_that_are_only_in_the_write_ahead_log_arrive_with_their_time() {
    let world = running();
    let killed = world.boxed.database("chats/a.db");
    killed.execute("INSERT INTO turns VALUES ('two')", []).unwrap();
    world.boxed.touch("chats/a.db-wal");
    let written = world.boxed.at("chats/a.db-wal").metadata().unwrap().modified().unwrap();
    world.teardown();
    assert!(!world.host.at("chats/a.db-wal").exists());
    assert_eq!(world.host.at("chats/a.db").metadata().unwrap().modified().unwrap(), written);
    assert_eq!(world.host.turns("a"), ["one", "two"]);

    // Folding the log in later is no change, and so no conflict with the host's next turn.
    drop(killed);
    world.host.say("a", "three");
    world.launch();
    assert_eq!((world.held(), world.boxed.turns("a").len()), (vec![], 3));
}

#[test]
fn a_conflict_overwrites_neither_side_and_either_can_win() {
    for prefer_box in [true, false] {
        let world = running();
        world.host.say("a", "host-turn");
        world.boxed.say("a", "box-turn");
        world.teardown();
        assert_eq!(world.held(), held("a", HoldKind::Conflict));
        assert_eq!(world.host.turns("a"), ["one", "host-turn"]);

        // The harness's own clean-up does not end the matter.
        world.boxed.delete("a");
        world.teardown();
        match prefer_box {
            true => world.prefer_box("a"),
            false => drop(world.with(true, |syncer| syncer.give_up("a"))),
        }
        let (winner, loser) =
            if prefer_box { ("box-turn", "host-turn") } else { ("host-turn", "box-turn") };
        world.launch();
        assert_eq!([world.host.turns("a"), world.boxed.turns("a")], [["one", winner]; 2]);
        assert_eq!(world.held(), []);

        let kept = world.kept().pop().unwrap();
        assert!(kept.about.precious);
        crate::sync::restore(&world.harness, &world.home.state.store_dir(&world.harness), &kept)
            .unwrap();
        assert_eq!(world.host.turns("a"), ["one", loser]);
        assert!(world.is_kept(winner));
    }
}

#[test]
fn a_conversation_that_is_open_on_the_host_waits_until_it_is_closed() {
    let world = running();
    world.boxed.say("a", "two");
    write(&world.host.at("open/a.lock"), "");
    let lock = std::fs::File::open(world.host.at("open/a.lock")).unwrap();
    lock.lock().unwrap();
    world.teardown();
    assert_eq!((world.held(), world.host.turns("a").len()), (held("a", HoldKind::OpenOnHost), 1));

    // An open connection counts too, with or without the lock.
    lock.unlock().unwrap();
    let reader = world.host.database("chats/a.db");
    reader.query_row("SELECT count(*) FROM turns", [], |_| Ok(())).unwrap();
    world.teardown();
    assert_eq!(world.held(), held("a", HoldKind::OpenOnHost));
    drop(reader);
    world.teardown();
    assert_eq!((world.held(), world.host.turns("a").len()), (vec![], 2));
}

#[test]
fn a_version_with_more_rows_is_kept_for_good_and_one_that_grew_is_not() {
    let world = running();
    world.boxed.say("a", "two");
    world.teardown();
    world.boxed.database("chats/a.db").execute("DELETE FROM turns WHERE text = 'two'", []).unwrap();
    world.teardown();
    let kept = world.kept();
    assert_eq!(
        kept.iter().map(|version| version.about.precious).collect::<Vec<_>>(),
        [false, true]
    );
    assert_eq!(kept[0].about.files, ["chats/a.db"], "a log that grew needs no copy");
}

#[test]
fn a_grant_made_in_the_box_arrives_disarmed_and_the_hosts_own_stays() {
    let world = World::new();
    let slug = world.shop.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let path = format!("logs/{slug}/t.jsonl");
    let grant =
        |name: &str| format!(" {{\"text\":\"allow\",\"about\":{{\"type\":\"{name}\"}}}}\r\n");
    let mut expected = format!("{}\n{}", json!({ "dir": world.shop }), grant("allow"));
    world.host.append(&path, &expected);
    for (written, arrives) in [("allow", "ALLOW"), (r"\u0061llow", r"\U0061LLOW"), ("say", "say")] {
        world.launch();
        world.boxed.append(&path, &grant(written));
        let time = |store: &Store| store.at(&path).metadata().unwrap().modified().unwrap();
        let written_at = time(&world.boxed);
        world.teardown();
        expected.push_str(&grant(arrives));
        assert_eq!([world.host.read(&path), world.boxed.read(&path)], [expected.as_str(); 2]);
        assert_eq!((world.held(), time(&world.host)), (vec![], written_at));
    }
}

#[test]
fn an_append_only_transcript_grows_in_place_and_is_held_when_rewritten() {
    let world = World::new();
    let slug = |dir: &str| dir.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let path = format!("logs/{}/t.jsonl", slug(&world.shop));
    let first = format!("{}\n", json!({ "dir": world.shop }));
    world.host.append(&path, &first);
    let inode = || std::os::unix::fs::MetadataExt::ino(&world.host.at(&path).metadata().unwrap());
    let before = inode();
    world.launch();
    world.boxed.append(&path, "{}\n");
    let _reader = std::fs::File::open(world.host.at(&path)).unwrap();
    if cfg!(target_os = "linux") {
        let _writer = std::fs::File::options().append(true).open(world.host.at(&path)).unwrap();
        world.teardown();
        assert_eq!(world.held(), held("t", HoldKind::OpenOnHost));
    }
    world.teardown();
    assert_eq!((world.host.read(&path), inode()), (format!("{first}{{}}\n"), before));

    write(&world.boxed.at(&path), &first);
    write(&world.boxed.at(&format!("logs/{}/u.jsonl", slug("/elsewhere"))), &first);
    world.teardown();
    assert_eq!(
        world.held(),
        [("t".to_owned(), HoldKind::Damaged), ("u".to_owned(), HoldKind::Refused)]
    );
    assert_eq!(world.host.files().len(), 1);
}

#[test]
fn a_missing_store_deletes_nothing_and_neither_does_its_successor() {
    for is_made_again in [false, true] {
        let world = World::new();
        world.host.start_in("a", &world.shop, "one");
        world.host.type_prompt(&world.shop, "typed");
        world.launch();
        std::fs::rename(&world.host.0, world.root.path.join("gone")).unwrap();
        if is_made_again {
            world.host.start_in("b", &world.other, "other");
        }
        world.launch();
        assert_eq!([world.boxed.turns("a"), world.host.turns("a")], [["one"]; 2]);
        assert!(world.boxed.mentions("typed") && world.host.mentions("typed"));
    }
}

#[test]
fn a_lent_conversation_is_published_and_leaves_with_its_indexes() {
    let world = World::new();
    world.host.start_in("b", &world.other, "lent-words");
    world.host.start("sub", json!({ "parent": "b" }), "lent-words");
    world.launch_asking(&["b".to_owned()]);
    assert_eq!(world.boxed.turns("sub"), ["lent-words"]);
    world.boxed.say("b", "more");
    write(&world.boxed.at("summaries.db"), "lent-words");
    write(&world.boxed.at("latest.json"), json!({ &world.shop: "b" }).to_string());
    world.teardown();
    assert_eq!((world.held(), world.host.turns("b").len()), (vec![], 2));
    assert!(world.host.read("latest.json").contains("\"b\""));
    world.launch();
    assert!(
        !world.boxed.mentions("lent-words") && !world.boxed.read("latest.json").contains("\"b\"")
    );
}

#[test]
fn nothing_that_a_box_writes_makes_it_an_owner() {
    let world = World::new();
    world.host.start("nobodys", json!({}), "private-words");
    world.host.start_in("nested", &format!("{}/vendor", world.shop), "private-words");
    world.host.start_in("theirs", &world.other, "private-words");
    let nested = Utf8Path::new(&world.shop).join("vendor/.git");
    write(&nested, "");
    world.launch();

    std::fs::remove_file(nested).unwrap();
    world.boxed.append(
        "prompts.jsonl",
        &format!("{}\n", json!({ "text": "x", "dir": world.shop, "chat": "nobodys" })),
    );
    write(&world.boxed.at("latest.json"), json!({ &world.shop: "nobodys" }).to_string());
    world.boxed.start_in("theirs", &world.shop, "forged");
    world.boxed.start("child", json!({ "parent": "theirs" }), "forged");
    world.teardown();
    std::fs::remove_file(world.home.state.store_dir(&world.harness).join("owners.v1.jsonl"))
        .unwrap();
    world.launch();
    assert!(!world.boxed.mentions("private-words") && !world.host.mentions("forged"));
    assert!(world.held().iter().all(|(_, kind)| *kind == HoldKind::Refused));
    assert_eq!(world.held().len(), 4);
}

#[test]
fn links_and_code_stay_in_the_box_and_the_rest_arrives() {
    let world = running();
    world.boxed.say("a", "two");
    write(&world.boxed.at("token"), "secret-words");
    symlink(world.boxed.at("token"), world.boxed.at("notes/a/link")).unwrap();
    nix::unistd::mkfifo(
        world.boxed.at("notes/a/fifo").as_std_path(),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    for path in ["notes/a/.git/config", "notes/a/x/.GIT/modules/m/hooks/pre-commit"] {
        write(&world.boxed.at(path), "secret-words");
    }
    write(&world.boxed.at("notes/a/run.sh"), "true");
    std::fs::set_permissions(world.boxed.at("notes/a/run.sh"), PermissionsExt::from_mode(0o4755))
        .unwrap();
    assert_eq!(world.teardown().warnings.len(), 2);
    assert_eq!(
        (world.held(), world.host.turns("a").len(), world.host.files().len()),
        (vec![], 2, 3)
    );
    assert_eq!(
        world.host.at("notes/a/run.sh").metadata().unwrap().permissions().mode() & 0o7777,
        0o600
    );
}

#[test]
fn a_link_in_the_way_of_a_copy_is_not_written_through() {
    let world = running();
    let outside = world.root.path.join("outside");
    std::fs::create_dir(&outside).unwrap();
    for dir in ["notes", "chats"] {
        std::fs::remove_dir_all(world.boxed.at(dir)).unwrap();
        symlink(&outside, world.boxed.at(dir)).unwrap();
    }
    world.teardown();
    world.host.say("a", "two");
    world.launch();
    assert_eq!(outside.read_dir().unwrap().count(), 0);
    world.teardown();
    assert_eq!((world.held(), world.boxed.turns("a").len()), (vec![], 2));
}

#[test]
fn side_files_travel_only_with_a_reference_and_plans_only_with_their_box() {
    let world = World::new();
    for (dir, key) in [(&world.shop, "ours"), (&world.other, "theirs")] {
        world.host.type_prompt(dir, &format!("see paste:{key}"));
        write(&world.host.at(&format!("pastes/{key}.txt")), key);
    }
    write(&world.host.at("plans/theirs.md"), "theirs");
    world.launch();
    assert_eq!(world.boxed.read("pastes/ours.txt"), "ours");
    assert!(!world.boxed.mentions("theirs"));

    for path in ["pastes/new.txt", "plans/new.md", "plans/theirs.md"] {
        write(&world.boxed.at(path), "new");
    }
    world.teardown();
    assert_eq!(
        ["pastes/new.txt", "plans/new.md", "plans/theirs.md"].map(|path| world.host.read(path)),
        ["new", "new", "theirs"]
    );
    assert_eq!(world.held(), held("plans/theirs.md", HoldKind::Refused));
}

#[test]
fn beside_another_run_only_closed_conversations_are_published_and_nothing_leaves() {
    let world = running();
    world.boxed.start_in("closed", &world.shop, "one");
    world.boxed.start_in("open", &world.shop, "one");
    write(&world.boxed.at("open/open.lock"), "");
    let lock = std::fs::File::open(world.boxed.at("open/open.lock")).unwrap();
    lock.lock().unwrap();
    world.host.delete("a");
    let report = world
        .with(false, |syncer| syncer.publish(&BTreeSet::new()).and_then(|()| syncer.bring_in(&[])));
    assert!(report.deferred);
    let counts = |store: &Store| ["a", "closed", "open"].map(|id| store.turns(id).len());
    assert_eq!((counts(&world.host), counts(&world.boxed)), ([0, 1, 0], [1, 1, 1]));
    world.launch();
    assert_eq!((counts(&world.host), counts(&world.boxed)), ([0, 1, 1], [0, 1, 1]));
}

#[test]
fn a_harness_that_was_killed_at_birth_leaves_nothing_to_publish() {
    let world = running();
    write(&world.boxed.at("chats/empty.db"), "");
    world.boxed.database("chats/blank.db").execute_batch("PRAGMA journal_mode = WAL").unwrap();
    // This one has pages, which its journal takes back.
    let unfinished = world.boxed.database("chats/undone.db");
    unfinished.execute_batch("BEGIN; CREATE TABLE turns (text)").unwrap();
    unfinished
        .execute_batch("PRAGMA cache_size = 1; INSERT INTO turns VALUES (zeroblob(999999))")
        .unwrap();
    assert!(world.boxed.at("chats/undone.db").metadata().unwrap().len() > 0);
    world.teardown();
    assert_eq!((world.held(), world.host.files().len()), (vec![], 2));
}

#[test]
fn beside_another_run_a_conversation_that_is_closed_catches_up() {
    let world = running();
    let launch_beside = || world.with(false, |syncer| syncer.bring_in(&[])).warnings.len();
    world.host.say("a", "two");
    write(&world.host.at("latest.json"), json!({ &world.shop: "a" }).to_string());
    assert_eq!((launch_beside(), world.boxed.turns("a").len()), (0, 2));

    world.host.say("a", "three");
    world.host.start_in("b", &world.shop, "one");
    write(&world.host.at("latest.json"), json!({ &world.shop: "b" }).to_string() + "\n");
    let lock = std::fs::File::open(world.boxed.at("open/a.lock")).unwrap();
    lock.lock().unwrap();
    assert_eq!((launch_beside(), world.boxed.turns("a").len()), (1, 2));
    assert!(world.boxed.read("latest.json").contains("\"b\""));
}

#[test]
fn a_corrupt_database_is_not_published_even_on_request() {
    let world = running();
    write(&world.boxed.at("chats/a.db"), "garbage");
    world.teardown();
    world.prefer_box("a");
    assert_eq!((world.held(), world.host.turns("a").len()), (held("a", HoldKind::Refused), 1));
}

#[test]
fn permissions_that_a_box_took_from_itself_are_given_back() {
    for path in ["", "notes", "notes/a", "chats/a.db", "prompts.jsonl"] {
        let world = running();
        world.boxed.say("a", "two");
        world.boxed.type_prompt(&world.shop, "typed");
        std::fs::set_permissions(world.boxed.at(path), PermissionsExt::from_mode(0o000)).unwrap();
        world.teardown();
        assert_eq!(
            world.boxed.at(path).metadata().unwrap().permissions().mode() & 0o600,
            0o600,
            "{path}"
        );
        assert!(
            world.held().is_empty()
                && world.host.read("notes/a/log.jsonl").contains("two")
                && world.host.mentions("typed")
        );
    }
}

#[test]
fn a_copy_that_a_power_cut_emptied_is_made_again() {
    let world = running();
    for path in ["chats/a.db", "notes/a/log.jsonl"] {
        let file = std::fs::File::options().write(true).open(world.boxed.at(path)).unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        file.set_len(0).and_then(|()| file.set_modified(time)).unwrap();
    }
    world.launch();
    assert_eq!((world.held(), world.boxed.turns("a").len(), world.kept().len()), (vec![], 1, 0));
}

#[test]
fn a_link_where_a_file_is_staged_is_not_followed() {
    let world = World::new();
    let victim = world.root.path.join("victim");
    write(&victim, "untouched");
    for top in ["chats", "notes"] {
        std::fs::create_dir_all(world.host.at(top)).unwrap();
        for number in 0..2 {
            let staged =
                format!("{top}/{}{}.{number}", crate::store::STAGING_PREFIX, world.home.name());
            std::os::unix::fs::symlink(&victim, world.host.at(&staged)).unwrap();
        }
    }
    world.boxed.start_in("a", &world.shop, "one");
    write(&world.boxed.at("notes/a/file"), "note");
    world.teardown();
    assert_eq!(std::fs::read_to_string(victim).unwrap(), "untouched");
    assert_eq!(
        (world.host.turns("a"), world.host.read("notes/a/file")),
        (vec!["one".into()], "note".into())
    );
}

#[test]
fn a_conversation_asked_for_is_not_continued_from_an_old_state() {
    let world = World::new();
    world.host.start_in("a", &world.shop, "one");
    world.launch();
    world.host.say("a", "two");
    write(&world.boxed.at("chats/a.db-wal"), "");
    let mut syncer = Syncer::open(&world.home, &world.harness, false, Ui::default()).unwrap();
    let refusal = syncer.bring_in(&["a".to_owned()]).unwrap_err();
    assert!(crate::error::one_line(&refusal).contains("does not have the host's latest a"));
}
