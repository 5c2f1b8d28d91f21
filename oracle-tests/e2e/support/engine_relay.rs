//! A real engine behind a socket that is slow to pass on the request to create a container.

use std::fs::{Permissions, set_permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use super::{Cmd, World, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Creation {
    NotAsked,
    /// Until the engine answers another request with "no such container".
    HeldBack,
    Released,
    Done,
}

#[derive(Clone)]
pub struct SlowEngine {
    variable: &'static str,
    address: String,
    creation: Arc<Mutex<Creation>>,
}

impl SlowEngine {
    pub fn new(world: &World) -> Self {
        let (engine, socket) = (world.setup.engine, world.root.join("slow.sock"));
        let listener = UnixListener::bind(&socket).unwrap();
        set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
        let slow = Self {
            variable: engine.variable().unwrap(),
            address: format!("unix://{socket}"),
            creation: Arc::new(Mutex::new(Creation::NotAsked)),
        };
        let server = slow.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, engine) = (server.clone(), engine.socket().unwrap());
                std::thread::spawn(move || server.relay(&client, &UnixStream::connect(engine)?));
            }
        });
        slow
    }

    pub fn serving(&self, command: Cmd) -> Cmd {
        command.env(self.variable, &self.address)
    }

    #[track_caller]
    pub fn wait_for(&self, stage: Creation) {
        let is_reached = || (*self.creation.lock().unwrap() >= stage).then_some(());
        eventually(|| format!("the creation to be {stage:?}"), is_reached);
    }

    fn reach(&self, stage: Creation) {
        let mut creation = self.creation.lock().unwrap();
        *creation = stage.max(*creation);
    }

    fn relay(&self, client: &UnixStream, engine: &UnixStream) -> std::io::Result<()> {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                pass_on(client, engine, |request| {
                    if request.contains("/containers/create") {
                        self.reach(Creation::HeldBack);
                        self.wait_for(Creation::Released);
                    }
                })
            });
            pass_on(engine, client, |response| match response.get(..12) {
                // The answer is out of date by the time it arrives.
                Some("HTTP/1.1 404") => {
                    self.reach(Creation::Released);
                    self.wait_for(Creation::Done);
                }
                Some("HTTP/1.1 201") => self.reach(Creation::Done),
                _ => {}
            });
            client.shutdown(Shutdown::Both)
        })
    }
}

fn pass_on(mut from: &UnixStream, mut to: &UnixStream, look_at: impl Fn(&str)) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        look_at(&String::from_utf8_lossy(&buffer[..length]));
        if to.write_all(&buffer[..length]).is_err() {
            return;
        }
    }
}
