//! A socket in front of the real engine, where a test can delay or alter what passes.

use std::fs::{Permissions, set_permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use super::{Cmd, World};

/// Sends `command`, and the recovery of its run, through a relay. `meddle` gets each piece of a
/// request or response before it goes on.
pub fn through_relay(
    world: &World,
    command: Cmd,
    meddle: impl Fn(&mut [u8]) + Send + Sync + 'static,
) -> Cmd {
    let (engine, socket) = (world.setup.engine, world.root.join("relay.sock"));
    let listener = UnixListener::bind(&socket).unwrap();
    set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
    let meddle = Arc::new(meddle);
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = UnixStream::connect(engine.socket().unwrap()).unwrap();
            let meddle = meddle.clone();
            std::thread::spawn(move || relay(&client, &server, &*meddle));
        }
    });
    command.env(engine.variable().unwrap(), format!("unix://{socket}"))
}

/// The engine is not told that a client has gone, so it finishes what it was asked.
fn relay(client: &UnixStream, server: &UnixStream, meddle: &(impl Fn(&mut [u8]) + Sync)) {
    std::thread::scope(|scope| {
        scope.spawn(|| pass_on(client, server, meddle));
        pass_on(server, client, meddle);
        let _ = client.shutdown(Shutdown::Both);
    });
}

fn pass_on(mut from: &UnixStream, mut to: &UnixStream, meddle: impl Fn(&mut [u8])) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        meddle(&mut buffer[..length]);
        if to.write_all(&buffer[..length]).is_err() {
            return;
        }
    }
}
