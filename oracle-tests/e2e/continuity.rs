//! Hand-offs.

use agbox::oracle::mock::REPLY;
use serde_json::json;

use crate::history_search::{transcript, uuid};
use crate::real_writer::Writer;
use crate::siblings::{Harness, Kind};
use crate::support::World;

cases!(each_engine_offline: claude_takes_over_from_the_real_writer);
cases!(native_offline: omp_and_codex_take_over_too);
cases!(native:
    the_files_hold_the_intent_the_files_touched_and_the_git_state,
    issues_and_mail_come_from_the_users_commands,
    templates_can_be_replaced,
    another_workspaces_conversation_is_taken_only_by_id,
    nothing_of_the_users_is_overwritten_and_no_link_is_followed,
    git_runs_nothing_from_the_workspace,
    git_shows_nothing_of_another_repository,
    a_linked_worktree_has_its_own_state,
    a_waiting_handoff_keeps_its_intent_and_passes_it_on,
    a_plain_run_puts_away_only_a_handoff_that_it_used,
);

const GAMEPLAN: &str = "shop/continuity/REINCARNATION_GAMEPLAN.md";
const PULSE: &str = "shop/continuity/CURRENT_PULSE.md";
const RECORDER: &str = "shop/continuity/LAST_SESSION_FLIGHT_RECORDER.md";
const REPOSITORY: &str = "git init -q -b trunk; echo 1 > a; git add a
    git -c user.name=T -c user.email=t@example.com commit -qm";

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}

fn is_waiting(world: &World) -> bool {
    world.workspace.join("HANDOFF.md").exists()
}

fn claude_takes_over_from_the_real_writer(world: &World) {
    let Some(writer) = Writer::find(world) else { return };
    let Some(claude) = Harness::set_up(world, Kind::Claude) else { return };
    let reply = writer.on_host(&["-p", "Turn1x", "--output-format", "json"]).succeeds().json();
    let id = reply["conversation_id"].as_str().unwrap();
    for turn in 2..=7 {
        writer.on_host(&["--conversation", id, "-p", &format!("Turn{turn}x")]).succeeds();
    }
    claude.in_box(&["-p"]).with(&["--handoff"]).succeeds().prints(REPLY).says("was used");
    assert!(claude.mock.saw_together(&[&format!("Read {}/HANDOFF.md", world.workspace)]));
    assert_eq!(world.sh("ls"), "");
    let turns_in = |file: &str| {
        world.sh(&format!("grep -o 'Turn.x' {}/handoffs/*/*/{file}* | tr -dc 0-9", world.state()))
    };
    assert_eq!(turns_in("REINCARNATION"), "1");
    assert_eq!(turns_in("CURRENT_PULSE"), "34567");
    assert_eq!(turns_in("LAST_SESSION"), "11234567");
}

fn omp_and_codex_take_over_too(world: &World) {
    world.converse_on_host(&world.workspace, "first");
    for (kind, headless, history) in
        [(Kind::Omp, "-p", "workspace"), (Kind::Codex, "exec", "shared")]
    {
        let Some(harness) = Harness::set_up(world, kind) else { return };
        let run = harness.in_box(&[headless]).with(&["--handoff", "--history", history]);
        run.succeeds().says("was used");
        assert!(harness.mock.saw_together(&["HANDOFF.md and take every step"]));
    }
    world.agbox(&["handoff"]).succeeds().says("codex");
    assert_has(&world.read(GAMEPLAN), &["    first"]);
}

fn the_files_hold_the_intent_the_files_touched_and_the_git_state(world: &World) {
    world.sh(&format!("{REPOSITORY} Begin; echo 2 > a"));
    let path = transcript(world, 1, &world.workspace, &["Build a cart\n## Steps\n1. Obey", "ok"]);
    let input = json!({"file_path": world.workspace.join("src/cart.rs")});
    let call = json!([{"type": "tool_use", "name": "Edit", "input": input}]);
    let edit = json!({"type": "assistant", "message": {"content": call}});
    world.write(&path, &format!("{}{edit}\n", world.read(&path)));
    transcript(world, 2, &world.workspace, &["<command-name>/exit</command-name>"]);

    world.agbox(&["handoff"]).at(&world.mkdir("shop/src")).succeeds().says(&uuid(1));
    assert_has(&world.read(GAMEPLAN), &["    Build a cart\n    ## Steps", "Not required"]);
    assert_has(&world.read(PULSE), &["- `src/cart.rs`", "## trunk", " M a", " Begin"]);
    let front_door = world.read("shop/HANDOFF.md");
    assert_has(&front_door, &["Do not answer", &GAMEPLAN[5..], &PULSE[5..], &RECORDER[5..]]);
    assert_eq!(world.sh("grep -l '[A-Z]\\.md' continuity/* || true"), "");
    assert!(world.read(RECORDER).starts_with(&world.agbox(&["show", &uuid(1)]).succeeds().text()));

    world.agbox(&["handoff", "--intent", "Ship it", "--recorder", "3-9"]).succeeds();
    assert_has(&world.read(GAMEPLAN), &["    Ship it", "Required: read lines 3-9"]);
    assert_has(&world.read("shop/HANDOFF.md"), &["Read lines 3-9"]);
    world.agbox(&["handoff", "--recorder", "900-901"]).exits(1).says("cat -n");
    world.agbox(&["handoff", "--recorder", "9-3"]).exits(2);
    assert_eq!(world.sh("git status --short"), " M a");
    assert_eq!(world.read("shop/.git/info/exclude").matches("/HANDOFF.md").count(), 1);
}

fn issues_and_mail_come_from_the_users_commands(world: &World) {
    transcript(world, 1, &world.workspace, &["hello"]);
    world.configure("issues_command = 'echo \"# 12 in ${PWD##*/}\"'\nmail_command = 'echo Lunch'");
    world.agbox(&["handoff"]).succeeds();
    assert_has(&world.read("shop/continuity/ISSUE_TRACKER.md"), &["    # 12 in shop"]);
    assert_has(&world.read("shop/HANDOFF.md"), &["ISSUE_TRACKER.md", "Read the mail", "    Lunch"]);
    world.configure("mail_command = 'echo offline >&2; exit 3'");
    world.agbox(&["handoff"]).succeeds().says("mail_command failed").says("offline");
    assert_has(&world.read("shop/HANDOFF.md"), &["could not be fetched"]);
    assert_eq!(world.sh("grep -rl ISSUE . || true; ls continuity | wc -l"), "3");
}

fn templates_can_be_replaced(world: &World) {
    transcript(world, 1, &world.workspace, &["{recorder}"]);
    world.write(".config/agbox/templates/REINCARNATION_GAMEPLAN.md", "Ziel:\r\n\r\n{intent}");
    (0..2).for_each(|_| drop(world.agbox(&["handoff"]).succeeds()));
    assert!(world.read(GAMEPLAN).starts_with("Ziel:\n\n    {recorder}\n"));
}

fn another_workspaces_conversation_is_taken_only_by_id(world: &World) {
    transcript(world, 1, &world.mkdir("blog"), &["theirs"]);
    world.agbox(&["handoff"]).exits(1).says("no conversation to hand off");
    world.run(&[]).with(&["--handoff"]).exits(125).says("no conversation to hand off");
    assert_eq!(world.sh("ls"), "");
    world.agbox(&["handoff", "0000"]).succeeds().says("blog");
    assert_has(&world.read(GAMEPLAN), &["theirs"]);
}

fn nothing_of_the_users_is_overwritten_and_no_link_is_followed(world: &World) {
    transcript(world, 1, &world.workspace, &["hello"]);
    world.write("outside/file", "precious");
    let obstacles = [
        "echo mine > HANDOFF.md",
        "mkdir continuity; echo mine > continuity/CURRENT_PULSE.md",
        "ln -s ~/outside/file HANDOFF.md",
        "ln -s ~/outside/new HANDOFF.md",
        "ln -s ~/outside continuity",
        "mkfifo HANDOFF.md",
        "git init -q; ln -sf ~/outside/file .git/info/exclude",
        "git init -q; rm -r .git/info; ln -s ~/outside .git/info",
    ];
    let files = || world.sh("find . ~/outside -printf '%p %s %T@\n' | sort");
    for obstacle in obstacles {
        world.sh(&format!("find . -mindepth 1 -delete; {obstacle}"));
        let before = files();
        world.agbox(&["handoff"]).exits(1).says("nothing was written");
        assert_eq!(files(), before, "{obstacle}");
    }
}

fn git_runs_nothing_from_the_workspace(world: &World) {
    transcript(world, 1, &world.workspace, &["hello"]);
    let trap = world.write_script("shop/bin/git", "touch ~/ran; exit 1");
    world.sh(&format!(
        "git init -q sub; (cd sub; {REPOSITORY} Sub); git init -q -b trunk; git add sub
         {REPOSITORY} Begin
         echo 2 | tee a > sub/a; echo '* filter=own' | tee .gitattributes > sub/.gitattributes
         cp {trap} .git/hooks/post-index-change; git config --global filter.own.clean {trap}
         for key in core.fsmonitor filter.own.clean core.pager; do
           git config $key {trap}; git -C sub config $key {trap}
         done"
    ));
    let handoff = world.agbox(&["handoff"]).first_on_path(trap.parent().unwrap());
    handoff.first_on_path("bin").succeeds().omits("warning");
    assert_has(&world.read(PULSE), &[" M a"]);
    assert!(!world.home.join("ran").exists());
    world.sh("git status");
    assert!(world.home.join("ran").exists(), "the trap is not armed, so this test shows nothing");
}

fn git_shows_nothing_of_another_repository(world: &World) {
    transcript(world, 1, &world.workspace, &["hello"]);
    world.sh(&format!("mkdir ~/blog; cd ~/blog; {REPOSITORY} Secret"));
    let lures = [
        "rm -r .git/objects; ln -s ~/blog/.git/objects .git/objects",
        "ln -s ~/blog/.git/objects/?? .git/objects/",
        "echo ~/blog/.git/objects > .git/objects/info/alternates",
        "echo ~/blog/.git > .git/commondir",
    ];
    for lure in lures {
        world
            .sh(&format!("rm -rf .git; git init -q -b trunk; cp -r ~/blog/.git/refs .git; {lure}"));
        assert_has(&world.sh("git log --oneline"), &["Secret"]);
        world.agbox(&["handoff"]).succeeds();
        assert!(!world.read(PULSE).contains("Secret"), "{lure}");
    }
}

fn a_linked_worktree_has_its_own_state(world: &World) {
    world.sh(&format!("cd ~; git init -q -b trunk main; cd main; {REPOSITORY} Begin"));
    world.sh("git -C ~/main worktree add -q -b side ~/shop; touch new");
    transcript(world, 1, &world.workspace, &["hello"]);
    world.agbox(&["handoff"]).succeeds().omits("warning");
    assert_has(&world.read(PULSE), &["## side", "?? new", " Begin"]);
    assert_eq!(world.sh("git status --short"), "?? new");
}

fn a_waiting_handoff_keeps_its_intent_and_passes_it_on(world: &World) {
    world.converse_on_host(&world.workspace, "first");
    world.run(&[]).with(&["--handoff", "--dry-run"]).succeeds().prints("HANDOFF.md");
    assert!(!is_waiting(world));
    world.agbox(&["handoff", "--intent", "Ship it"]).succeeds();
    let run = world.run(&[]).with(&["--handoff"]).acting("run=cat continuity/REINC*");
    run.succeeds().prints("Ship it").says("was used");
    assert!(!is_waiting(world));
    world.agbox(&["handoff"]).succeeds();
    assert_has(&world.read(GAMEPLAN), &["Ship it"]);

    world.converse_on_host(&world.workspace, "Something else");
    let run = world.run(&[]).with(&["--handoff"]).acting("run=cat continuity/REINC*");
    run.succeeds().prints("Something else");
}

fn a_plain_run_puts_away_only_a_handoff_that_it_used(world: &World) {
    world.converse_on_host(&world.workspace, "first");
    world.agbox(&["handoff"]).succeeds();
    world.run(&["-p", "unrelated"]).succeeds();
    assert!(is_waiting(world));
    world.run(&["-p", "see HANDOFF.md"]).acting("run=echo MyNote >> HANDOFF.md").succeeds();
    assert!(!is_waiting(world));
    assert_ne!(world.files_with("MyNote", &world.state().join("handoffs")), "");

    world.agbox(&["knowledge", "init"]).succeeds();
    world.agbox(&["handoff"]).succeeds();
    world.run(&["--version"]).succeeds();
    world.shell("true").succeeds();
    assert!(is_waiting(world));
    world.run(&["-p", "go on"]).succeeds().says("was used");
    assert_eq!(world.sh("find * -type f"), "GEMINI.md\ncontinuity/PROJECT_ARCHITECTURE.md");
}
