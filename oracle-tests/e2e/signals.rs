//! However a run is ended, its history arrives and its box goes.

use nix::sys::signal::Signal;

use crate::support::{Cmd, Terminal, World};

cases!(everywhere:
    a_signal_reaches_the_harness_and_history_arrives,
    closing_the_terminal_ends_the_box_and_history_arrives,
    after_agbox_is_killed_the_next_command_cleans_up,
    a_deaf_harness_is_killed_after_its_grace_period,
    a_second_signal_does_not_wait_for_the_grace_period,
);
cases!(native: a_native_box_dies_with_agbox);

/// A run that has had a typed turn and never ends by itself.
fn endless(world: &World, prompt: &str) -> Cmd {
    world
        .run(&["-p", "start"])
        .acting(format!("type={prompt}"))
        .acting(format!("wait={}/never", world.root))
}

#[track_caller]
fn assert_arrived(world: &World, prompts: &[&str]) {
    let conversations: Vec<_> = prompts.iter().map(|prompt| format!("start | {prompt}")).collect();
    assert_eq!(world.conversations(), conversations);
    assert_eq!(world.logged(), prompts);
    world.assert_no_box_lingers();
    world.assert_nothing_pending();
}

fn a_signal_reaches_the_harness_and_history_arrives(world: &World) {
    for signal in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM] {
        // As in a script's background job, which starts with SIGINT ignored.
        let in_background = ["sh", "-c", "trap '' INT; exec \"$@\"", "sh"];
        let run = endless(world, signal.as_str())
            .prefixed(&in_background)
            .spawn()
            .once_it_prints("waiting");
        run.signal(signal);
        run.finish().exits(128 + signal as i32).says("verified");
    }
    assert_arrived(world, &["SIGHUP", "SIGINT", "SIGTERM"]);
}

fn closing_the_terminal_ends_the_box_and_history_arrives(world: &World) {
    let mut terminal = Terminal::start(endless(world, "hung up"));
    terminal.expect("waiting");
    terminal.close_window();
    assert_eq!(terminal.finish(), 129);
    assert_arrived(world, &["hung up"]);
}

fn after_agbox_is_killed_the_next_command_cleans_up(world: &World) {
    let mut prompts = Vec::new();
    for (prompt, next) in [("by recover", world.agbox(&["recover"])), ("by run", world.run(&[]))] {
        let run = endless(world, prompt).spawn().once_it_prints("waiting");
        run.signal(Signal::SIGKILL);
        run.finish().exits(137);
        next.succeeds();
        prompts.push(prompt);
        assert_arrived(world, &prompts);
    }
}

fn a_deaf_harness_is_killed_after_its_grace_period(world: &World) {
    let run = endless(world, "deaf").with(&["--grace", "1"]);
    let run = run.acting("ignore-signals").spawn().once_it_prints("waiting");
    run.signal(Signal::SIGTERM);
    run.finish().exits(137);
    assert_arrived(world, &["deaf"]);
}

fn a_second_signal_does_not_wait_for_the_grace_period(world: &World) {
    let run = endless(world, "deaf").with(&["--grace", "600"]);
    let run = run.acting("ignore-signals").spawn().once_it_prints("waiting");
    run.signal(Signal::SIGINT);
    run.signal(Signal::SIGTERM);
    run.finish().exits(137);
    assert_arrived(world, &["deaf"]);
}

fn a_native_box_dies_with_agbox(world: &World) {
    let run = endless(world, "x").acting("ignore-signals").spawn().once_it_prints("waiting");
    run.signal(Signal::SIGKILL);
    run.finish();
    world.assert_no_box_lingers();
}
