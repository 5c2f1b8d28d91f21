//! The engine's answer is out of date by the time that agbox acts on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use memchr::memmem::find;
use nix::sys::signal::Signal;

use crate::support::{World, eventually, through_relay};

cases!(containers:
    a_container_that_is_made_after_agbox_is_killed_is_removed,
    an_image_that_another_run_has_just_fetched_is_used,
);

#[derive(Default)]
struct Creation {
    requested: OnceLock<()>,
    denied: OnceLock<()>,
    done: OnceLock<()>,
}

#[track_caller]
fn wait_for(event: &OnceLock<()>, name: &str) {
    eventually(|| name.to_owned(), || event.get().copied());
}

fn a_container_that_is_made_after_agbox_is_killed_is_removed(world: &World) {
    // The engine has the image from here on, so the request that is held back will succeed.
    world.run(&[]).succeeds();
    let creation = Arc::new(Creation::default());
    let seen = creation.clone();
    let run = through_relay(world, world.run(&[]), move |message| {
        if find(message, b"/containers/create").is_some() {
            let _ = seen.requested.set(());
            wait_for(&seen.denied, "the engine to deny that there is a container");
        } else if message.starts_with(b"HTTP/1.1 404") {
            let _ = seen.denied.set(());
            wait_for(&seen.done, "the container");
        } else if message.starts_with(b"HTTP/1.1 201") {
            let _ = seen.done.set(());
        }
    });
    let run = run.spawn();
    wait_for(&creation.requested, "the request for a container");
    run.signal(Signal::SIGKILL);
    run.finish();

    world.agbox(&["recover"]).succeeds();
    wait_for(&creation.done, "the container");
    world.assert_no_box_lingers();
    world.assert_nothing_pending();
}

fn an_image_that_another_run_has_just_fetched_is_used(world: &World) {
    world.run(&[]).succeeds();
    let was_missing = Arc::new(AtomicBool::new(false));
    let is_spent = was_missing.clone();
    // Other tests need the image, so it is only the first request that misses it.
    let run = through_relay(world, world.run(&["-p", "hello"]), move |message| {
        if let Some(at) = find(message, b"agbox-root")
            && !is_spent.swap(true, Ordering::SeqCst)
        {
            message[at..][..10].copy_from_slice(b"agbox-gone");
        }
    });
    run.succeeds().says("verified");
    assert!(was_missing.load(Ordering::SeqCst));
}
