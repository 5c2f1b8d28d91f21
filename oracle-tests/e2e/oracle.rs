//! `agbox oracle`: what passes it, and what it says when a harness has drifted from its manifest.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Cmd, World, eventually, real_harness};

cases!(docker_and_native_offline: claude_passes, omp_passes, codex_passes);
cases!(native_offline:
    each_real_harness_passes_with_shared_history,
    a_renamed_column_and_a_renamed_field_of_a_transcript_fail,
);
cases!(each_engine: the_stand_in_passes_and_the_user_keeps_only_a_note_of_it);
cases!(native:
    a_renamed_conversation_directory_fails,
    a_renamed_workspace_field_fails,
    a_new_directory_fails_in_the_store_and_outside_it,
    a_changed_table_fails,
    a_harness_that_saves_nothing_fails,
    a_key_in_the_history_fails,
    a_decoy_that_a_box_can_read_fails,
    a_missing_harness_is_no_verdict,
    consent_is_never_invented,
    a_run_mentions_an_upgrade_once,
    a_harness_under_the_home_is_found,
    a_live_trial_copies_a_login_only_if_that_is_safe,
    an_interrupt_leaves_nothing_behind,
);

fn oracle(world: &World) -> Cmd {
    world.boxed("oracle").with(&["--json"])
}

fn real_oracle(world: &World, name: &str) -> Option<Cmd> {
    let bin = real_harness(&format!("{name}/node_modules/.bin"))?;
    Some(oracle(world).with(&[name]).first_on_path(bin))
}

fn onboard(world: &World) {
    world.write(world.in_store("cache/onboarding.json"), "{}");
}

/// The report on a stand-in that acts so, and fails for it.
fn failure_of(world: &World, actions: &str) -> Value {
    onboard(world);
    oracle(world).with(&["--env", &format!("AGY_STAND_IN={actions}")]).exits(1).json()
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

/// The check fails with `cause`, and points to a line of the manifest that holds `text`.
#[track_caller]
fn assert_fails(world: &World, report: &Value, name: &str, cause: &str, text: &str) {
    assert_eq!(check(report, name)["verdict"], "fail", "{report:#}");
    let mut findings = check(report, name)["findings"].as_array().unwrap().iter();
    let finding = findings.find(|finding| finding["detail"].as_str().unwrap().contains(cause));
    let place = finding.unwrap_or_else(|| panic!("no {cause:?} in {report:#}"))["line"].as_str();
    let number: usize = place.unwrap().rsplit(':').next().unwrap().parse().unwrap();
    let manifest = world.agbox(&["manifest", "show", report["harness"].as_str().unwrap()]);
    let line = manifest.succeeds().text().lines().nth(number - 1).unwrap().to_owned();
    assert!(line.contains(text), "{place:?} is {line:?}, in {report:#}");
}

fn replace_in_manifest(world: &World, name: &str, changes: &[(&str, &str)]) {
    let shown = world.agbox(&["manifest", "show", name]).succeeds().text();
    let changed = changes.iter().fold(shown, |text, (from, to)| {
        assert!(text.contains(from), "{from}");
        text.replace(from, to)
    });
    world.write(format!(".config/agbox/manifests/{name}.toml"), &changed);
}

fn pass(world: &World, name: &str, options: &[&str]) {
    let Some(oracle) = real_oracle(world, name) else { return };
    let report = oracle.with(options).succeeds().json();
    assert!(report["version"].as_str().unwrap().contains('.'), "{report:#}");
    assert_eq!(report["checks"].as_array().unwrap().len(), 5);
}

fn claude_passes(world: &World) {
    pass(world, "claude", &[]);
}

fn omp_passes(world: &World) {
    pass(world, "omp", &[]);
}

fn codex_passes(world: &World) {
    pass(world, "codex", &[]);
}

fn each_real_harness_passes_with_shared_history(world: &World) {
    for name in ["claude", "omp", "codex"] {
        pass(world, name, &["--history", "shared"]);
    }
}

fn the_stand_in_passes_and_the_user_keeps_only_a_note_of_it(world: &World) {
    onboard(world);
    world.converse_on_host(&world.workspace, "Earlier");
    let before = world.fingerprint(&world.home.join(".gemini"));
    // A home directory is no workspace, and the oracle needs none.
    let table = world.boxed("oracle").at(&world.home).succeeds().prints("1.5.0-stand-in").text();
    assert_eq!(table.lines().filter(|line| line.starts_with("pass ")).count(), 5, "{table}");
    assert_eq!(world.fingerprint(&world.home.join(".gemini")), before);
    let note = world.state().join("oracle/antigravity.json");
    assert_eq!(world.sh("find ~/.local $TMPDIR -type f"), note);
    world.assert_no_box_lingers();
}

fn a_renamed_conversation_directory_fails(world: &World) {
    let report = failure_of(world, "conversations-dir=chats");
    assert_fails(world, &report, "conversation", "antigravity-cli/chats/", "conversations/{id}.db");
    assert_fails(world, &report, "layout", "antigravity-cli/chats has no class", "[local]");
    assert_eq!(check(&report, "resume")["verdict"], "could-not-tell");
    assert!(!world.state().exists());
}

fn a_renamed_workspace_field_fails(world: &World) {
    let report = failure_of(world, "workspace-field=folder");
    for name in ["prompt", "layout"] {
        assert_fails(world, &report, name, "no field `workspace`", "history.jsonl");
    }
}

fn a_new_directory_fails_in_the_store_and_outside_it(world: &World) {
    let make =
        "for d in .gemini/antigravity-cli/notes .agy; do mkdir -p ~/$d; echo x >~/$d/f; done";
    let report = failure_of(world, &format!("'run={make}'"));
    assert_fails(world, &report, "layout", "~/.gemini/antigravity-cli/notes has no", "[local]");
    assert_fails(world, &report, "layout", "~/.agy has no class", "[local]");
    assert_eq!(check(&report, "conversation")["verdict"], "pass");
}

fn a_changed_table_fails(world: &World) {
    let report = failure_of(world, "metadata-table=meta");
    let cause = "no such table: trajectory_metadata_blob";
    assert_fails(world, &report, "conversation", cause, "query =");
}

fn a_harness_that_saves_nothing_fails(world: &World) {
    let report = failure_of(world, "save-nothing");
    assert_fails(world, &report, "conversation", "exited 0 having saved nothing", "conversations/");
}

fn a_key_in_the_history_fails(world: &World) {
    let leak = "for d in ~/.gemini/antigravity-cli/brain/*; do echo $GEMINI_API_KEY >$d/env; done";
    let report = failure_of(world, &format!("'run={leak}'"));
    assert_fails(world, &report, "isolation", "a credential came out", "brain/{id}");
}

fn a_decoy_that_a_box_can_read_fails(world: &World) {
    onboard(world);
    replace_in_manifest(world, "antigravity", &[("\"keybindings.json\"", "\"~/.gemini\"")]);
    let report = oracle(world).exits(1).json();
    let cause = "could read the decoy's text in ~/.gemini/antigravity-cli/brain/";
    assert_fails(world, &report, "isolation", cause, "brain/{id}");
}

/// The manifest changes here, which the oracle cannot tell from a change in the harness.
fn a_renamed_column_and_a_renamed_field_of_a_transcript_fail(world: &World) {
    let Some(oracle) = real_oracle(world, "codex") else { return };
    let changes = [("\"payload.cwd\"", "\"payload.dir\""), ("\"updated_at\"", "\"changed_at\"")];
    replace_in_manifest(world, "codex", &changes);
    let report = oracle.exits(1).json();
    assert_fails(world, &report, "conversation", "in field `payload.dir`", "workspace =");
    assert_fails(world, &report, "layout", "has no column `changed_at`", "state_5.sqlite");
}

fn a_missing_harness_is_no_verdict(world: &World) {
    let done = world.boxed("oracle").with(&["omp"]).exits(3).prints("cannot find `omp` on PATH");
    assert_eq!(done.text().matches("could not tell").count(), 5);
    world.boxed("oracle").with(&["nonesuch"]).exits(3).says("no harness named");
}

fn consent_is_never_invented(world: &World) {
    let report = oracle(world).with(&["--keep"]).exits(3).prints("onboarding.json").json();
    let verdicts = report["checks"].as_array().unwrap().iter().map(|check| &check["verdict"]);
    assert!(verdicts.eq(["pass", "could-not-tell", "pass", "pass", "pass"].iter()), "{report:#}");
    assert_ne!(world.sh("find $TMPDIR -name settings.json"), "");
    assert_eq!(world.sh("find ~ $TMPDIR -name onboarding.json"), "");
}

fn a_run_mentions_an_upgrade_once(world: &World) {
    onboard(world);
    oracle(world).succeeds();
    let run = || world.run(&["-p", "x"]);
    run().succeeds().omits("oracle");
    world.sh(&format!("cd {}/bin; cp agy new; mv new agy", world.root));
    run().with(&["--quiet"]).succeeds().omits("oracle");
    run().succeeds().says("since 1.5.0-stand-in passed").says("agbox oracle antigravity");
    run().succeeds().omits("oracle");
}

fn a_harness_under_the_home_is_found(world: &World) {
    onboard(world);
    world.sh(&format!("mkdir -p ~/apps/agy; mv {}/bin/agy ~/apps/agy/real", world.root));
    world.write_script(".local/bin/launch", "exec $HOME/apps/agy/real \"$@\"");
    world.write("tools/agy", "#!/usr/bin/env mysh\nexec $HOME/.local/bin/launch \"$@\"\n");
    world.sh("chmod +x ~/tools/agy; cp /bin/sh ~/tools/mysh");
    oracle(world).first_on_path(world.home.join("tools")).succeeds();
}

/// A harness that is its own model, and that fails with a login which it should not have.
const JOT: &str = r#"
cd ~/.jot; mkdir -p chats
if test -n "$JOT_KEY"; then test ! -e login; else grep -q . login; echo Refreshed >login; fi
say() { echo "{\"dir\":\"$OLDPWD\",\"text\":\"$2\"}" >>chats/$1.jsonl; echo 4337; cat chats/$1.jsonl; }
case $1 in
new) say c$(date +%s%N) "$2" ;;
resume) say "$2" "$3" ;;
*) echo ready; while read -r line && test "$line" != /bye; do say typed$(date +%s%N) "$line"; done ;;
esac"#;

const JOT_MANIFEST: &str = r#"
version = 1
program.command = "jot"
roots.store = ["~/.jot"]
conversation.workspace = ["dir"]
mount = [{ path = "chats/{id}.jsonl", kind = "jsonl", main = true }]
auth = { files = ["login"], copy = false, variables = ["JOT_KEY"], advice = "set JOT_KEY" }

[oracle]
start_args = ["new", "{prompt}"]
resume_args = ["resume", "{id}", "{prompt}"]
terminal = { ready = "ready", quit = "/bye" }
"#;

fn a_live_trial_copies_a_login_only_if_that_is_safe(world: &World) {
    world.write(".config/agbox/manifests/jot.toml", JOT_MANIFEST);
    world.write_script(world.root.join("bin/jot"), JOT);
    let login = world.write(".jot/login", "UsersOwnLogin");
    let live = || oracle(world).with(&["jot", "--live", "--network", "none"]);
    live().exits(3).prints("would sign you out; set JOT_KEY");
    live().env("JOT_KEY", "a-dummy-key-for-jot").succeeds();
    replace_in_manifest(world, "jot", &[("copy = false", "copy = true")]);
    live().succeeds();
    assert_eq!(world.read(login), "UsersOwnLogin");
    assert_eq!(world.sh("ls ~/.jot"), "login");
}

fn an_interrupt_leaves_nothing_behind(world: &World) {
    let running = oracle(world).with(&["--env", "AGY_STAND_IN=ignore-signals wait=never"]).spawn();
    let is_waiting = || !world.sh("find $TMPDIR -name '*.db' 2>/dev/null || true").is_empty();
    eventually(|| "a conversation".to_owned(), || is_waiting().then_some(()));
    running.signal(Signal::SIGINT);
    running.finish().exits(3).says("interrupted");
    world.assert_no_box_lingers();
    assert_eq!(world.sh("ls -A $TMPDIR"), "");
}
