//! When both sides changed a conversation, neither is overwritten and the user decides.

use crate::support::World;

cases!(everywhere:
    a_conversation_changed_on_both_sides_is_held,
    a_conversation_open_on_the_host_waits,
);
cases!(native:
    preferring_the_box_keeps_the_loser,
    preferring_the_host_keeps_the_loser,
    a_rewind_in_a_box_can_be_undone,
    the_newer_conversation_becomes_the_latest,
    gc_frees_what_is_published_and_keeps_what_is_held,
    gc_keeps_the_users_own_work,
);

/// Continues one conversation in a box and on the host at once, and returns its id.
fn diverge(world: &World) -> String {
    let id = world.converse_on_host(&world.workspace, "start");
    let go = world.workspace.join("go");
    let run = world.run(&["-c", "-p", "BoxTurn"]).pause_until(&go);
    world.agy(&["-c", "-p", "HostTurn"]).succeeds();
    world.write(&go, "");
    run.finish().exits(75).says("agbox recover").omits("verified");
    id
}

fn restore_what_was_replaced(world: &World) {
    let replaced = world.status("replaced");
    assert_eq!(replaced.len(), 1, "{replaced:?}");
    world.agbox(&["recover", "--restore", replaced[0]["id"].as_str().unwrap()]).succeeds();
}

fn a_conversation_changed_on_both_sides_is_held(world: &World) {
    let id = diverge(world);
    assert_eq!(world.conversations(), ["start | HostTurn"]);
    assert!(!world.read(world.store().transcript(&id)).contains("BoxTurn"));
    let held = world.status("held");
    assert_eq!(held.len(), 1, "{held:?}");
    assert_eq!(held[0]["id"], id);
    assert!(held[0]["reason"].as_str().unwrap().contains("both"), "{held:?}");
    world.agbox(&["status"]).finish().prints(&id);

    // What an earlier run left is not this run's failure, and a plain `recover` picks no side.
    world.run(&["-p", "unrelated"]).succeeds();
    world.agbox(&["recover"]).finish();
    assert_eq!(world.conversations(), ["start | HostTurn", "unrelated"]);
    assert_eq!(world.status("held").len(), 1);
}

fn a_conversation_open_on_the_host_waits(world: &World) {
    let id = world.converse_on_host(&world.workspace, "start");
    let (go, close) = (world.workspace.join("go"), world.workspace.join("close"));
    let run = world.run(&["-c", "-p", "BoxTurn"]).pause_until(&go);
    let on_host = world.agy(&["-c"]).pause_until(&close);
    world.write(&go, "");
    run.finish().exits(75).says("open");
    assert_eq!(world.prompts_of(&id), ["start"]);
    world.write(&close, "");
    on_host.finish().exits(0);
    world.agbox(&["recover"]).succeeds();
    assert_eq!(world.prompts_of(&id), ["start", "BoxTurn"]);
}

fn preferring_the_box_keeps_the_loser(world: &World) {
    let id = diverge(world);
    world.agbox(&["recover", &id, "--prefer", "box"]).succeeds();
    assert_eq!(world.conversations(), ["start | BoxTurn"]);
    world.assert_nothing_pending();
    restore_what_was_replaced(world);
    assert_eq!(world.conversations(), ["start | HostTurn"]);
    assert!(world.read(world.store().transcript(&id)).contains("HostTurn"));
}

fn preferring_the_host_keeps_the_loser(world: &World) {
    let id = diverge(world);
    world.agbox(&["recover", &id, "--prefer", "host"]).succeeds();
    assert_eq!(world.conversations(), ["start | HostTurn"]);
    world.assert_nothing_pending();
    world.shell("cat ~/.gemini/*/brain/*/.system_generated/logs/*").succeeds().omits("BoxTurn");
    restore_what_was_replaced(world);
    assert_eq!(world.conversations(), ["start | BoxTurn"]);
}

fn a_rewind_in_a_box_can_be_undone(world: &World) {
    world.agy(&[]).typing("one\ntwo\n").succeeds();
    world.run(&["-c"]).typing("/rewind\n").succeeds();
    assert_eq!(world.conversations(), ["one"]);
    world.agbox(&["gc"]).succeeds();
    restore_what_was_replaced(world);
    assert_eq!(world.conversations(), ["one | two"]);
}

fn the_newer_conversation_becomes_the_latest(world: &World) {
    let go = world.workspace.join("go");
    let run = world.run(&["-p", "older"]).pause_until(&go);
    world.converse_on_host(&world.workspace, "newer");
    world.sh("touch -d '1 minute' ~/.gemini/*/conversations/*.db");
    world.write(&go, "");
    run.finish().exits(0);
    assert_eq!(world.conversations(), ["newer", "older"]);
    assert_eq!(world.prompts_of(&world.latest(&world.workspace)), ["newer"]);
}

fn gc_frees_what_is_published_and_keeps_what_is_held(world: &World) {
    world.run(&["-p", "Published"]).at(&world.mkdir("blog")).succeeds();
    let id = diverge(world);
    world.agbox(&["gc"]).succeeds();
    assert_eq!(world.files_with("Published", &world.state()), "");
    world.agbox(&["recover", &id, "--prefer", "box"]).succeeds();
    assert_eq!(world.conversations(), ["Published", "start | BoxTurn"]);
}

fn gc_keeps_the_users_own_work(world: &World) {
    let work = "cd ~/.gemini/antigravity-cli; mkdir -p scratch; echo MyDraft >scratch/notes";
    world.shell(work).succeeds();
    world.agbox(&["gc"]).succeeds();
    world.shell("cat ~/.gemini/antigravity-cli/scratch/notes").succeeds().prints("MyDraft");

    let blog = world.mkdir("blog");
    let stray = "cd ~/.gemini/antigravity-cli; mkdir -p annotations; echo MyList >annotations/list";
    world.shell(stray).at(&blog).succeeds();
    for gc in [&["gc", "--dry-run"][..], &["gc"]] {
        world.agbox(gc).succeeds().prints("annotations/list");
    }

    let latin_1 = r#"cd ~/.gemini/antigravity-cli; mkdir -p brain/a; echo Mine >"$(printf 'brain/a/caf\351')""#;
    world.shell(latin_1).at(&world.mkdir("wiki")).succeeds();
    world.agbox(&["gc"]).succeeds().prints("brain/a/caf");
}
