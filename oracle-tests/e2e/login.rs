//! The user signs in once, and a box never signs the host out.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::support::{Listener, World};

cases!(everywhere:
    the_token_of_the_host_signs_a_box_in,
    one_login_in_a_box_serves_every_workspace,
    single_use_tokens_leave_host_and_box_signed_in,
);
cases!(each_engine: an_api_key_is_on_no_command_line_and_in_no_file);

const TOKEN: &str = "~/.gemini/antigravity-cli/antigravity-oauth-token";

fn the_token_of_the_host_signs_a_box_in(world: &World) {
    world.write(world.in_store("antigravity-oauth-token"), "HostToken\n");
    let run = world.shell(&format!("cat {TOKEN}; stat -c %a {TOKEN}")).succeeds();
    assert_eq!(run.text(), "HostToken\n600");
}

fn one_login_in_a_box_serves_every_workspace(world: &World) {
    let log_in = format!("run=test ! -e {TOKEN}; echo BoxToken >{TOKEN}");
    world.run(&["-p", "x"]).acting(log_in).succeeds().omits("BoxToken\n");
    let elsewhere =
        world.shell(&format!("cat {TOKEN}; stat -c %a {TOKEN}")).at(&world.mkdir("blog"));
    assert_eq!(elsewhere.succeeds().text(), "BoxToken\n600");
    assert_eq!(world.files_with("BoxToken", &world.home.join(".gemini")), "");
}

/// Gives a token for `/login`, and a new one for `/TOKEN` once.
fn start_issuer() -> Listener {
    let (mut valid, mut issued) = (BTreeSet::new(), 0);
    Listener::start("127.0.0.1", move |request| {
        let asked = request.split(' ').nth(1).and_then(|path| path.rsplit('/').next());
        if asked != Some("login") && !valid.remove(asked.unwrap_or_default()) {
            return "spent".to_owned();
        }
        issued += 1;
        valid.insert(format!("token{issued}"));
        format!("token{issued}")
    })
}

fn single_use_tokens_leave_host_and_box_signed_in(world: &World) {
    let issuer = start_issuer();
    let address = format!("localhost:{}", issuer.port);
    // It keeps its login where Claude Code does, whose manifest says that tokens rotate.
    let harness = format!(
        r#"mkdir -p ~/.claude; cd ~/.claude
           token=$(curl -sf "http://{address}/$(cat .credentials.json 2>/dev/null || echo login)")
           test "$token" != spent; echo "$token" >new; mv new .credentials.json
           echo "signed in"; exec sleep "$1""#
    );
    world.write_script(world.root.join("bin/claude"), &harness);
    let on_host = || world.command("claude").with(&["0"]).succeeds();
    let in_box = |seconds| world.run(&[seconds]).with(&["claude", "--allow", &address]);
    on_host();
    in_box("0").succeeds().says("CLAUDE_CODE_OAUTH_TOKEN");
    in_box("0").succeeds();
    on_host();
    let killed = in_box("1000").spawn().once_it_prints("signed in");
    killed.signal(Signal::SIGKILL);
    killed.finish();
    in_box("0").succeeds();
    on_host();
    let logins = issuer.heard().iter().filter(|request| request.contains("/login")).count();
    assert_eq!(logins, 2, "one login on the host and one in the box");
}

fn an_api_key_is_on_no_command_line_and_in_no_file(world: &World) {
    let key = format!("DummyKey{}", fastrand::u64(..));
    let go = world.workspace.join("go");
    let run = world.run(&["-p", "x"]).env("GEMINI_API_KEY", &key);
    let run = run.acting("run=test -n \"$GEMINI_API_KEY\"").pause_until(&go);
    let pattern = key.replace("Key", "[K]ey");
    assert_eq!(world.sh(&format!("grep -las '{pattern}' /proc/[0-9]*/cmdline || true")), "");
    world.write(&go, "");
    run.finish().exits(0).omits(&key);
    assert_eq!(world.files_with(&key, &world.home), "");
}
