//! agbox is killed at any moment, and the next command publishes everything exactly once.

use std::time::Instant;

use nix::sys::signal::Signal;

use crate::support::{Engine, World};

cases!(native: a_kill_at_any_write_step_loses_and_doubles_nothing);
cases!(each_engine: kills_at_random_moments_lose_and_double_nothing);

fn a_kill_at_any_write_step_loses_and_doubles_nothing(world: &World) {
    let (mut before_harness, mut after_harness) = (0, 0);
    for step in 1.. {
        let crashed =
            [true, false].map(|by_recover| crash_at(&World::new(world.setup), step, by_recover));
        match crashed[0] {
            Crash::BringingIn => before_harness += 1,
            Crash::Publishing => after_harness += 1,
            Crash::Survived => break,
        }
    }
    assert!(before_harness > 2 && after_harness > 2, "{before_harness} and {after_harness} steps");
}

enum Crash {
    BringingIn,
    Publishing,
    Survived,
}

/// One run that has to add, update and remove on the way in, and add and update on the way out.
fn crash_at(world: &World, step: u32, by_recover: bool) -> Crash {
    println!("step {step}");
    let deleted = world.converse_on_host(&world.workspace, "deleted");
    let old = world.converse_on_host(&world.workspace, "old");
    world.run(&[]).succeeds();
    world.store().delete(&deleted).unwrap();
    world.agy(&["-c"]).typing("on host\n").succeeds();
    world.converse_on_host(&world.workspace, "added");

    let run = world.run(&["--conversation", &old]).typing("in box\n").acting("subagent=helper");
    let run = run.acting("run=echo new | agy; touch ran").env("AGBOX_CRASH_AT", step).finish();
    assert!(matches!(run.code, 0 | 137), "{run}");
    world.assert_store_parses();
    let listed = world.store().ids().unwrap();
    assert!(listed.iter().all(|id| world.store().transcript(id).exists()), "half a conversation");

    if by_recover { world.agbox(&["recover"]) } else { world.run(&[]) }.succeeds();
    world.assert_nothing_pending();
    let ran = world.workspace.join("ran").exists();
    let (conversations, logged, latest): (&[&str], &[&str], _) = match ran {
        true => (
            &["added", "helper", "new", "old | on host | in box"],
            &["deleted", "old", "on host", "added", "in box", "new"],
            "new",
        ),
        false => (&["added", "old | on host"], &["deleted", "old", "on host", "added"], "added"),
    };
    assert_eq!(world.conversations(), conversations);
    assert_eq!(world.logged(), logged);
    assert_eq!(world.read(world.store().transcript(&old)).lines().count(), if ran { 6 } else { 4 });
    world.run(&["-c", "-p", "last"]).succeeds().prints(&format!("said: {latest}"));
    match (run.code, ran) {
        (0, _) => Crash::Survived,
        (_, true) => Crash::Publishing,
        (_, false) => Crash::BringingIn,
    }
}

fn kills_at_random_moments_lose_and_double_nothing(world: &World) {
    let mut random = fastrand::Rng::with_seed(7);
    // A fresh world for each batch keeps the checks, which read the whole store, short.
    let batches = if world.setup.engine == Engine::Native { 10 } else { 1 };
    for _ in 0..batches {
        kill_twenty_runs(&World::new(world.setup), &mut random);
    }
}

fn kill_twenty_runs(world: &World, random: &mut fastrand::Rng) {
    let start = Instant::now();
    world.run(&[]).typing("first\n").succeeds();
    let span = start.elapsed().mul_f64(1.5);
    let mut certain = vec!["first".to_owned()];
    for round in 0..20 {
        let (on_host, in_box) = (format!("host{round}"), format!("box{round}"));
        world.converse_on_host(&world.workspace, &on_host);
        certain.push(on_host);
        let run = world.run(if random.bool() { &["-c"] } else { &[] });
        let run =
            run.acting(format!("type={in_box}")).acting(format!("run=touch {in_box}")).spawn();
        std::thread::sleep(span.mul_f64(random.f64()));
        run.signal(Signal::SIGKILL);
        run.finish();
        world.assert_store_parses();
        world.agbox(&["recover"]).succeeds();
        certain.extend(world.workspace.join(&in_box).exists().then_some(in_box));
    }
    world.assert_no_box_lingers();
    world.assert_nothing_pending();
    let conversations = world.conversations();
    let turns = conversations.iter().flat_map(|turns| turns.split(" | ")).filter(|t| !t.is_empty());
    for mut found in [turns.map(str::to_owned).collect(), world.logged()] {
        found.sort();
        assert!(found.windows(2).all(|pair| pair[0] != pair[1]), "doubled: {found:?}");
        let lost: Vec<_> = certain.iter().filter(|prompt| !found.contains(prompt)).collect();
        assert!(lost.is_empty(), "lost: {lost:?}");
    }
}
