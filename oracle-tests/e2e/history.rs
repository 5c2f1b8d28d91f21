//! History arrives: conversations, prompt lines and indexes, and a receipt that tells the truth.

use std::fs;
use std::os::unix::fs::MetadataExt;

use agbox::oracle::mock::{Mock, REPLY};

use crate::support::{History, World};

cases!(everywhere_and_shared:
    a_conversation_arrives_with_its_companions,
    host_and_box_continue_each_other,
    a_headless_run_and_an_empty_run_are_no_false_alarm,
    a_harness_that_saved_nothing_is_not_called_a_success,
    an_unknown_directory_is_named_and_kept,
    a_broken_host_map_is_left_alone_and_a_torn_log_gets_whole_lines,
    rows_left_in_the_write_ahead_log_arrive,
);
cases!(everywhere:
    history_outlives_the_state_of_agbox,
    the_host_keeps_what_the_harness_prunes,
    what_the_host_deleted_leaves_the_box_for_good,
    a_subagent_goes_with_its_parent,
    a_conversation_asked_for_by_id_is_lent_and_taken_back,
    an_unknown_conversation_id_is_an_error,
    the_model_gets_the_turns_of_both_sides,
);
cases!(native:
    a_run_that_changes_nothing_leaves_the_store_as_it_was,
    file_times_travel_in_both_directions,
    a_missing_store_deletes_nothing,
    a_conversation_belongs_to_its_first_workspace,
    a_read_only_store_loses_nothing,
    a_full_disk_loses_nothing,
    what_is_past_a_limit_is_refused_within_a_memory_cap,
);

fn a_conversation_arrives_with_its_companions(world: &World) {
    let run = world.run(&[]).typing("Rename <Cart> & co\nsecond\n").succeeds();
    run.says("1 conversation and 2 prompts saved to ~/.gemini/antigravity-cli (verified)")
        .says("Continue: agy -c");
    let (store, id) = (world.store(), world.latest(&world.workspace));
    assert_eq!(world.conversations(), ["Rename <Cart> & co | second"]);
    assert_eq!(world.logged(), ["Rename <Cart> & co", "second"]);
    assert!(world.read(store.prompt_log()).contains(r"Rename \u003cCart\u003e \u0026 co"));
    assert_eq!(world.read(store.transcript(&id)).lines().count(), 4);
    assert!(world.read(store.annotation(&id)).starts_with("title:"));
    assert_eq!(world.in_store("implicit").read_dir().unwrap().count(), 1);
    assert!(world.read(world.in_store("cache/projects.json")).contains(world.workspace.as_str()));
    world.assert_nothing_pending();
}

fn host_and_box_continue_each_other(world: &World) {
    world.converse_on_host(&world.workspace, "host one");
    world.run(&["-c"]).typing("box two\n").succeeds().prints("said: host one");
    world.run(&[]).typing("box three\n").succeeds();
    world.agy(&["-c"]).typing("host four\n").succeeds().prints("said: box three");
    world.converse_on_host(&world.workspace, "host five");
    world.run(&["-c", "-p", "box six"]).succeeds().prints("said: host five");
    let expected = ["box three | host four", "host five | box six", "host one | box two"];
    assert_eq!(world.conversations(), expected);
    assert_eq!(world.logged(), ["host one", "box two", "box three", "host four", "host five"]);
    assert!(world.log_lines().iter().all(|line| line["workspace"] == world.workspace.as_str()));
}

fn a_headless_run_and_an_empty_run_are_no_false_alarm(world: &World) {
    world.run(&["-p", "headless"]).succeeds().says("1 conversation").omits("warning");
    world.run(&[]).succeeds().says("no history was saved").omits("warning");
    assert_eq!(world.conversations(), ["headless"]);
    assert!(world.logged().is_empty());
}

fn a_harness_that_saved_nothing_is_not_called_a_success(world: &World) {
    let silent = world.run(&["-p", "lost"]).acting("save-nothing").succeeds();
    silent.says("no history was saved").omits("verified");
    // The second prompt's line names a conversation.
    world.run(&[]).acting("save-nothing").typing("one\ntwo\n").exits(75).omits("verified");
    assert!(world.conversations().is_empty());
}

fn an_unknown_directory_is_named_and_kept(world: &World) {
    let run = world.run(&["-p", "misplaced"]).acting("conversations-dir=chats").exits(75);
    run.says("chats").omits("verified");
    assert!(world.conversations().is_empty());
    world.agbox(&["gc"]).finish();
    assert!(world.files_with("misplaced", &world.state()).contains("/chats/"));
}

fn a_broken_host_map_is_left_alone_and_a_torn_log_gets_whole_lines(world: &World) {
    let (map, truncated) = (world.in_store("cache/last_conversations.json"), r#"{"/a": "12"#);
    let (log, torn) = (world.store().prompt_log(), r#"{"display":"cut sh"#);
    world.write(&map, truncated);
    world.write(&log, torn);
    world.run(&[]).typing("whole\n").exits(75).says("last_conversations.json");
    assert_eq!(world.read(&map), truncated);
    assert_eq!(world.conversations(), ["whole"]);
    let text = world.read(&log);
    let added = text.strip_prefix(&format!("{torn}\n")).expect("the torn line is kept and ended");
    assert_eq!(serde_json::from_str::<serde_json::Value>(added).unwrap()["display"], "whole");

    world.write(&map, "{}");
    world.agbox(&["recover"]).succeeds();
    assert_eq!(world.prompts_of(&world.latest(&world.workspace)), ["whole"]);
    assert_eq!(world.read(&log), text);
}

fn rows_left_in_the_write_ahead_log_arrive(world: &World) {
    world.run(&["-p", "first"]).acting("kill").exits(137);
    world.run(&["-c", "-p", "second"]).acting("kill").exits(137);
    if world.setup.history == History::Default {
        let database = world.store().database(&world.latest(&world.workspace));
        assert!(!database.with_extension("db-wal").exists(), "the database is not complete alone");
    }
    assert_eq!(world.conversations(), ["first | second"]);
}

fn history_outlives_the_state_of_agbox(world: &World) {
    world.run(&[]).typing("before\n").succeeds();
    fs::remove_dir_all(world.state()).unwrap();
    assert_eq!(world.conversations(), ["before"]);
    world.run(&["-c"]).typing("after\n").succeeds().prints("said: before");
    assert_eq!(world.conversations(), ["before | after"]);
    assert_eq!(world.logged(), ["before", "after"]);
}

fn the_host_keeps_what_the_harness_prunes(world: &World) {
    let ids = ["a", "b"].map(|prompt| world.converse_on_host(&world.workspace, prompt));
    world.converse_on_host(&world.mkdir("blog"), "c");
    world.run(&["-p", "d"]).acting("limit=0").succeeds();
    assert_eq!(world.conversations(), ["a", "b", "c", "d"]);
    let store = world.store();
    assert!(ids.iter().all(|id| store.transcript(id).exists() && store.annotation(id).exists()));
    world.run(&["--conversation", &ids[0], "-p", "e"]).succeeds().prints("said: a");
}

fn what_the_host_deleted_leaves_the_box_for_good(world: &World) {
    world.run(&[]).typing("regretted\n").succeeds();
    let regretted = world.latest(&world.workspace);
    world.store().delete(&regretted).unwrap();
    world.write(world.store().prompt_log(), "");
    world.converse_on_host(&world.workspace, "kept");
    let list = "cd ~/.gemini/antigravity-cli; ls conversations brain; cat history.jsonl";
    world.shell(list).succeeds().prints("kept").omits(&regretted).omits("regretted");
    assert_eq!(world.conversations(), ["kept"]);
    assert_eq!(world.logged(), ["kept"]);
}

fn a_subagent_goes_with_its_parent(world: &World) {
    world.agy(&["-p", "ours"]).acting("subagent=our helper").succeeds();
    world
        .agy(&["-p", "theirs"])
        .acting("subagent=their helper")
        .at(&world.mkdir("blog"))
        .succeeds();
    let read = "run=cat ~/.gemini/antigravity-cli/annotations/*";
    let run = world.run(&["-p", "new"]).acting("subagent=new helper").acting(read).succeeds();
    run.prints("our helper").omits("their helper");
    let expected = ["new", "new helper", "our helper", "ours", "their helper", "theirs"];
    assert_eq!(world.conversations(), expected);
}

fn a_conversation_asked_for_by_id_is_lent_and_taken_back(world: &World) {
    let id = world.converse_on_host(&world.mkdir("blog"), "borrowed");
    world.run(&["--conversation", &id, "-p", "more"]).succeeds().prints("said: borrowed");
    assert_eq!(world.conversations(), ["borrowed | more"]);
    world.shell("grep -rla borrowed ~ || true").succeeds().omits(".gemini");
}

fn an_unknown_conversation_id_is_an_error(world: &World) {
    let id = "0f0f0f0f-0f0f-4f0f-af0f-0f0f0f0f0f0f";
    world.run(&["--conversation", id, "-p", "x"]).exits(125).says(id);
    world.run(&[&format!("--conversation={id}"), "-p", "x"]).exits(125).says(id);
    assert!(world.conversations().is_empty());
}

fn the_model_gets_the_turns_of_both_sides(world: &World) {
    let mock = Mock::start().unwrap();
    world.write(world.in_store("settings.json"), r#"{"modelProvider":"gemini"}"#);
    let base_url = format!("GOOGLE_GEMINI_BASE_URL={}", mock.url());
    let host = world.agy(&["-p", "OnHost"]).env("GOOGLE_GEMINI_BASE_URL", mock.url());
    host.env("GEMINI_API_KEY", "dummy").succeeds().prints(REPLY);
    let run = world.run(&["-c", "-p", "InBox"]).env("GEMINI_API_KEY", "dummy");
    let allow = format!("localhost:{}", mock.port());
    run.with(&["--allow", &allow, "--env", &base_url]).succeeds().prints(REPLY);
    assert!(mock.saw_together(&["OnHost", "InBox"]));
}

fn a_run_that_changes_nothing_leaves_the_store_as_it_was(world: &World) {
    world.converse_on_host(&world.workspace, "host");
    world.run(&[]).typing("box\n").succeeds();
    let before = world.fingerprint(&world.store().root);
    world.run(&["-c"]).succeeds().says("no history was saved");
    world.agbox(&["recover"]).succeeds();
    assert_eq!(world.fingerprint(&world.store().root), before);
}

/// The harness prunes by file time, so a copy must not make a conversation look new or old.
fn file_times_travel_in_both_directions(world: &World) {
    let database = world.store().database(&world.converse_on_host(&world.workspace, "old"));
    world.sh(&format!("touch -d @1700000000 {database}"));
    world.shell(&format!("stat -c %Y {database}")).succeeds().prints("1700000000");
    let age = "agy -p new; cd ~/.gemini/*/conversations; touch -d @1750000000 $(ls -t | head -n 1)";
    world.shell(age).succeeds();
    let new = world.store().database(&world.latest(&world.workspace));
    let times = [database, new].map(|database| database.metadata().unwrap().mtime());
    assert_eq!(times, [1_700_000_000, 1_750_000_000]);
}

fn a_missing_store_deletes_nothing(world: &World) {
    world.run(&["-p", "precious"]).succeeds();
    fs::remove_dir_all(world.home.join(".gemini")).unwrap();
    world.run(&["-c", "-p", "again"]).succeeds().prints("said: precious");
    assert_eq!(world.conversations(), ["precious | again"]);
}

fn a_conversation_belongs_to_its_first_workspace(world: &World) {
    let blog = world.mkdir("blog");
    world.agy(&["-p", "ours", "--add-dir", blog.as_str()]).succeeds();
    world.agy(&["-p", "theirs", "--add-dir", world.workspace.as_str()]).at(&blog).succeeds();
    let titles = world.shell("cat ~/.gemini/antigravity-cli/annotations/*");
    titles.succeeds().prints("ours").omits("theirs");
}

fn a_read_only_store_loses_nothing(world: &World) {
    let set = |mode: &str| drop(world.sh(&format!("chmod -R {mode} ~/.gemini")));
    assert_nothing_is_lost_while(world, || set("a-w"), || set("u+w"));
}

fn a_full_disk_loses_nothing(world: &World) {
    crate::support::in_private_namespaces(|| {
        let (disk, uid) = (world.mkdir(".gemini"), world.uid);
        crate::support::as_root(&format!("mount -t tmpfs -o size=4m,uid={uid} small {disk}"));
        let fill = || drop(world.sh("cat /dev/zero >~/.gemini/filler || true"));
        assert_nothing_is_lost_while(world, fill, || drop(world.sh("rm ~/.gemini/filler")));
    });
}

fn what_is_past_a_limit_is_refused_within_a_memory_cap(world: &World) {
    let abuse = "run=cd ~/.gemini/antigravity-cli; truncate -s 1T conversations/huge.db; \
                 truncate -s 1T cache/projects.json; truncate -s +300M history.jsonl; echo >>history.jsonl";
    let run = world
        .run(&[])
        .acting("type=sound")
        .acting(abuse)
        .prefixed(&["prlimit", "--data=200000000"]);
    run.exits(75).says("over 8 GiB").says("projects.json is held").says("a record was left out");
    assert_eq!(world.conversations(), ["sound"]);
    assert_eq!(world.logged(), ["sound"]);
}

fn assert_nothing_is_lost_while(world: &World, begin: impl Fn(), end: impl Fn()) {
    world.converse_on_host(&world.workspace, "before");
    let go = world.workspace.join("go");
    let run = world.run(&["-c"]).typing("during\n").pause_until(&go);
    begin();
    world.write(&go, "");
    run.finish().exits(75).says("agbox recover").omits("verified");
    world.assert_store_parses();
    end();
    world.agbox(&["recover"]).succeeds();
    assert_eq!(world.conversations(), ["before | during"]);
    assert_eq!(world.logged(), ["before", "during"]);
    world.assert_nothing_pending();
}
