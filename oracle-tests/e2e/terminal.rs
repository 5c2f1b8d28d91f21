//! Terminals, pipes and exit codes are as with the bare harness.

use nix::sys::signal::Signal;

use crate::support::{Terminal, World};

cases!(everywhere_and_shared:
    a_typed_conversation_arrives_and_the_terminal_is_restored,
    binary_data_passes_through_unchanged,
    the_exit_status_is_that_of_the_harness,
);
cases!(everywhere:
    the_window_size_follows_from_the_first_frame,
    detach_keys_reach_the_harness_at_once,
    ctrl_c_reaches_the_harness,
    suspending_never_leaves_a_dead_terminal,
    the_terminal_is_restored_after_a_signal,
    a_reader_that_leaves_early_causes_no_hang,
    stdout_and_stderr_stay_apart,
    redirected_output_is_untouched_by_the_terminal,
);

fn a_typed_conversation_arrives_and_the_terminal_is_restored(world: &World) {
    let mut terminal = Terminal::start(world.run(&[]));
    for (keys, answer) in [("", "> "), ("héllo\r", "is new"), ("more\r", "said: héllo")] {
        terminal.press(keys);
        terminal.expect(answer);
    }
    terminal.press("/quit\r");
    terminal.expect("1 conversation and 2 prompts saved");
    terminal.exits(0);
    assert_eq!(world.conversations(), ["héllo | more"]);
}

fn binary_data_passes_through_unchanged(world: &World) {
    // Bytes that an engine could take for a frame header or for its detach keys come first.
    let mut data = b"\x01\0\0\0\x10\x11\r\n\x04\x03".to_vec();
    let mut random = fastrand::Rng::with_seed(1);
    data.extend(std::iter::repeat_with(|| random.u8(..)).take(1 << 20));
    let copied = world.shell("cat").typing(data.clone()).succeeds().stdout;
    assert!(copied == data, "{} bytes went in and {} others came out", data.len(), copied.len());
    assert!(world.shell("cat").succeeds().stdout.is_empty());
}

fn the_exit_status_is_that_of_the_harness(world: &World) {
    for code in [0, 1, 2, 130] {
        world.run(&["-p", "x"]).acting(format!("exit={code}")).exits(code);
    }
    assert_eq!(world.conversations().len(), 4);
}

fn the_window_size_follows_from_the_first_frame(world: &World) {
    let script =
        "stty size; trap 'stty size; exit' WINCH; echo ready; while sleep 0.05; do :; done";
    let mut terminal = Terminal::start(world.shell(script));
    terminal.expect("50 132");
    terminal.expect("ready");
    terminal.resize(30, 100);
    terminal.expect("30 100");
    terminal.exits(0);
}

fn detach_keys_reach_the_harness_at_once(world: &World) {
    let script = "stty raw -echo; echo ready; for n in 1 2 1; do head -c $n | od -An -tx1; done";
    let mut terminal = Terminal::start(world.shell(script));
    terminal.expect("ready");
    for (keys, bytes) in [("\x10", " 10"), ("\x10\x11", " 10 11"), ("\x1a", " 1a")] {
        terminal.press(keys);
        terminal.expect(bytes);
    }
    terminal.exits(0);
}

fn ctrl_c_reaches_the_harness(world: &World) {
    let mut terminal = Terminal::start(world.run(&["-i", "interrupted"]));
    terminal.expect("> ");
    terminal.press("\x03");
    terminal.exits(130);
    assert_eq!(world.conversations(), ["interrupted"]);
}

/// The run may come back to the user's shell as a stopped job, or carry on.
fn suspending_never_leaves_a_dead_terminal(world: &World) {
    let shell = world.command("bash").with(&["--norc", "--noediting", "-i"]).env("PS1", "host$ ");
    let mut terminal = Terminal::start(shell);
    let run = world.run(&["-p", "x"]).acting("stop").acting("run=echo resumed-$((6 * 7))");
    terminal.press(&format!("{}\r", run.line()));
    if terminal.expect_any(&["Stopped", "resumed-42"]) == "Stopped" {
        terminal.press("echo usable-$((6 * 7)); fg\r");
        terminal.expect("usable-42\r\n");
        terminal.expect("resumed-42");
    }
    terminal.expect("verified");
    terminal.expect("host$ ");
    terminal.press("exit\r");
    terminal.exits(0);
}

fn the_terminal_is_restored_after_a_signal(world: &World) {
    let mut terminal = Terminal::start(world.shell("stty raw -echo; echo ready; exec sleep 1000"));
    terminal.expect("ready");
    terminal.signal(Signal::SIGTERM);
    terminal.exits(143);
}

fn a_reader_that_leaves_early_causes_no_hang(world: &World) {
    let run = world.run(&["-p", "cut off"]).acting("run=yes");
    assert_eq!(world.sh(&format!("{} | head -c 4", run.line())), "This");
    assert_eq!(world.conversations(), ["cut off"]);
    world.assert_no_box_lingers();
}

fn stdout_and_stderr_stay_apart(world: &World) {
    let run = world.run(&["-p", "x"]).acting("run=echo complaint >&2");
    let done = run.clone().succeeds().says("complaint\n").says("agbox: ");
    assert_eq!(done.stdout, b"This conversation is new.\n");
    assert_eq!(run.with(&["--quiet"]).succeeds().stderr, "complaint\n");
}

fn redirected_output_is_untouched_by_the_terminal(world: &World) {
    let line = format!("{} >out", world.shell("echo one; echo aside >&2; echo two").line());
    let mut terminal = Terminal::start(world.command("sh").with(&["-c", &line]));
    terminal.expect("aside");
    terminal.exits(0);
    assert_eq!(world.read("shop/out"), "one\ntwo\n");
}
