//! Many runs at once, beside a harness on the host.

use camino::Utf8PathBuf;

use crate::support::{Running, World};

cases!(everywhere:
    eight_boxes_exit_together_while_the_host_writes,
    one_teardown_does_not_disturb_another_open_conversation,
);
cases!(each_engine: thirty_two_runs_over_four_workspaces_lose_and_double_nothing);

fn eight_boxes_exit_together_while_the_host_writes(world: &World) {
    exit_together(world, 8, 2);
}

fn thirty_two_runs_over_four_workspaces_lose_and_double_nothing(world: &World) {
    exit_together(world, 32, 4);
}

fn exit_together(world: &World, runs: usize, workspaces: usize) {
    let dirs: Vec<Utf8PathBuf> = (0..workspaces).map(|n| world.mkdir(format!("w{n}"))).collect();
    let mut expected = Vec::new();
    let mut write_on_host = || {
        let prompt = format!("host{}", expected.len());
        let dir = &dirs[expected.len() % workspaces];
        world.agy(&[]).acting("save-nothing").typing(format!("{prompt}\n")).at(dir).succeeds();
        expected.push(prompt);
    };
    let start = |n: usize| {
        write_on_host();
        let run = world.run(&[]).at(&dirs[n % workspaces]).typing(format!("box{n}a\nbox{n}b\n"));
        run.acting("wait=go").spawn()
    };
    let started: Vec<Running> = (0..runs).map(start).collect();
    let mut waiting: Vec<_> =
        started.into_iter().map(|run| run.once_it_prints("waiting")).collect();
    assert_eq!(world.status("runs").len(), runs);
    world.sh("for dir in ~/w?; do : >$dir/go; done");
    let describe = || "the runs to end".to_owned();
    crate::support::eventually(describe, || {
        write_on_host();
        (!waiting.iter_mut().any(Running::is_running)).then_some(())
    });
    waiting.into_iter().for_each(|run| drop(run.finish().exits(0)));

    world.assert_store_parses();
    world.assert_nothing_pending();
    let mut conversations: Vec<_> = (0..runs).map(|n| format!("box{n}a | box{n}b")).collect();
    conversations.sort();
    assert_eq!(world.conversations(), conversations);
    expected.extend((0..runs).flat_map(|n| [format!("box{n}a"), format!("box{n}b")]));
    expected.sort();
    let mut logged = world.logged();
    logged.sort();
    assert_eq!(logged, expected);
    for dir in &dirs {
        let uris = world.inspect(&world.latest(dir), |latest| latest.workspace_uris().unwrap());
        assert_eq!(uris, [format!("file://{dir}")]);
    }
}

fn one_teardown_does_not_disturb_another_open_conversation(world: &World) {
    world.converse_on_host(&world.workspace, "start");
    let long = world.run(&["-c"]).typing("before\n").acting("wait=go").acting("type=after");
    let long = long.spawn().once_it_prints("waiting");
    world.run(&[]).typing("short\n").succeeds().says("verified");
    assert!(world.conversations().contains(&"short".to_owned()));

    // A live run is no orphan, and its box home is not garbage.
    world.agbox(&["recover"]).finish();
    world.agbox(&["gc"]).finish();
    assert_eq!(world.status("runs").len(), 1);
    world.write(world.workspace.join("go"), "");
    long.finish().exits(0).says("verified");
    assert_eq!(world.conversations(), ["short", "start | before | after"]);
    assert_eq!(world.logged(), ["start", "before", "short", "after"]);
    world.assert_nothing_pending();
}
