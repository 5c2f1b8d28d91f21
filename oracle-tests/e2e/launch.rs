//! What agbox needs before it starts a box, and what it says when it cannot.

use std::os::unix::net::UnixListener;

use camino::Utf8Path;

use crate::support::{Cmd, World};

cases!(everywhere_and_shared: a_workspace_that_holds_too_much_is_refused);
cases!(everywhere:
    the_harness_can_be_a_symlink_or_a_script,
    variables_and_mounts_are_given_on_request,
);
cases!(each_engine: agbox_stays_small_while_the_harness_runs);
cases!(containers:
    an_absent_engine_is_an_error,
    a_remote_engine_is_refused,
    a_socket_without_permission_is_explained,
    auto_takes_the_engine_that_answers,
);
cases!(native:
    auto_falls_back_to_native_and_says_so,
    a_missing_harness_is_an_error,
    a_dotfiles_repository_at_the_home_does_not_block_its_directories,
    a_dry_run_shows_the_plan_and_changes_nothing,
);

/// One error with a next step, exit 125, and nothing changed.
#[track_caller]
fn assert_refused(world: &World, command: Cmd, cause: &str) {
    let before = world.fingerprint(&world.home);
    let done = command.exits(125).says(cause).says("hint: ");
    assert_eq!(done.stderr.matches("error: ").count(), 1, "{done}");
    assert_eq!(done.text(), "");
    assert_eq!(world.fingerprint(&world.home), before);
}

fn a_workspace_that_holds_too_much_is_refused(world: &World) {
    let run = || world.run(&["-p", "x"]);
    assert_refused(world, run().at(&world.home), "home");
    assert_refused(world, run().at(&world.root), "home");
    assert_refused(world, run().at(Utf8Path::new("/")), "/");
    assert_refused(world, run().at(&world.mkdir(".gemini")), ".gemini");
    assert_refused(world, run().env("XDG_STATE_HOME", world.workspace.join("state")), "state");
}

fn the_harness_can_be_a_symlink_or_a_script(world: &World) {
    world.sh("mkdir -p ~/apps/v1 ~/links; cp \"$(command -v agy)\" ~/apps/v1/agy
              ln -s v1 ~/apps/current; ln -s ../apps/current/agy ~/links/agy");
    world.run(&["-p", "linked"]).first_on_path(world.home.join("links")).succeeds();
    assert_eq!(world.conversations(), ["linked"]);
    world.write_script("scripts/agy", r#"printf '[%s]' "$@""#);
    let run = world.run(&["a b", "", "--engine", "$x"]).first_on_path(world.home.join("scripts"));
    assert_eq!(run.succeeds().text(), "[a b][][--engine][$x]");
}

fn variables_and_mounts_are_given_on_request(world: &World) {
    let (docs, out) = (world.mkdir("docs"), world.mkdir("out"));
    world.write("docs/page", "a page");
    let script = "echo $SET/$PASSED/$UNRELATED; cp ~/docs/page ~/out; ! touch ~/docs/new";
    let run = world.shell(script).env("PASSED", "b").env("UNRELATED", "c");
    let run = run.with(&["--env", "SET=a=1", "--env", "PASSED"]);
    let run = run.with(&["--mount", docs.as_str(), "--mount", &format!("{out}:rw")]);
    assert_eq!(run.succeeds().text(), "a=1/b/");
    assert_eq!(world.read("out/page"), "a page");
}

fn agbox_stays_small_while_the_harness_runs(world: &World) {
    let go = world.workspace.join("go");
    let run = world.run(&["-p", "x"]).pause_until(&go);
    let status = world.read(format!("/proc/{}/status", run.pid()));
    let field = |name: &str| -> u32 {
        let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        value.trim_end_matches("kB").trim().parse().unwrap()
    };
    // How much of a debug build's 50 MB is mapped is up to the page cache. The benchmark
    // counts the whole of a release build.
    let kilobytes = field("VmHWM:") - field("RssFile:");
    world.write(&go, "");
    run.finish().exits(0);
    assert!(kilobytes < 12_000, "{kilobytes} kB");
}

fn with_engine_at(world: &World, address: &str) -> Cmd {
    world.run(&["-p", "x"]).env(world.setup.engine.variable().unwrap(), address)
}

fn an_absent_engine_is_an_error(world: &World) {
    let address = format!("unix://{}/absent.sock", world.root);
    assert_refused(world, with_engine_at(world, &address), "absent.sock");
}

fn a_remote_engine_is_refused(world: &World) {
    let engine = crate::support::Listener::start("127.0.0.1", |_| String::new());
    let address = format!("ssh://127.0.0.1:{}", engine.port);
    assert_refused(world, with_engine_at(world, &address), "remote engine");
    assert!(engine.heard().is_empty());
}

fn a_socket_without_permission_is_explained(world: &World) {
    let socket = world.root.join("closed.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    std::fs::set_permissions(&socket, std::os::unix::fs::PermissionsExt::from_mode(0o000)).unwrap();
    assert_refused(world, with_engine_at(world, &format!("unix://{socket}")), "ermission");
}

fn auto_takes_the_engine_that_answers(world: &World) {
    let plan = world.agbox(&["run", "--dry-run"]).succeeds();
    plan.prints(&format!("{:?}", world.setup.engine));
    world.agbox(&["run", "--", "-p", "x"]).succeeds().says("verified").omits("native");
}

fn auto_falls_back_to_native_and_says_so(world: &World) {
    world.agbox(&["run", "--", "-p", "x"]).succeeds().says("native").says("verified");
}

fn a_missing_harness_is_an_error(world: &World) {
    std::fs::remove_file(world.root.join("bin/agy")).unwrap();
    let only_agbox = world.run(&["-p", "x"]).env("PATH", world.root.join("bin"));
    assert_refused(world, only_agbox, "agy");
}

fn a_dotfiles_repository_at_the_home_does_not_block_its_directories(world: &World) {
    world.sh("git init -q ~; touch ~/private");
    world.run(&["-p", "x"]).acting("run=test ! -e ~/private -a ! -e ~/.git").succeeds();
}

fn a_dry_run_shows_the_plan_and_changes_nothing(world: &World) {
    world.converse_on_host(&world.workspace, "x");
    let before = world.fingerprint(&world.home);
    let run = world.run(&["-p", "y"]).with(&["--dry-run", "--env", "TOKEN=Hush1"]);
    let plan = run.env("GEMINI_API_KEY", "Hush2").succeeds();
    plan.prints(world.workspace.as_str()).prints("TOKEN").prints("GEMINI_API_KEY").omits("Hush");
    assert_eq!(world.fingerprint(&world.home), before);
}
