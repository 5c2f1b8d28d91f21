//! A private network and mount table for one test, and the servers that it listens with.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::sched::{CloneFlags, unshare};

use super::{World, cannot_run};

/// Runs `test` on a thread whose children have a mount table and an empty network of their own.
pub fn in_private_namespaces(test: impl FnOnce() + Send) {
    if !nix::unistd::geteuid().is_root() {
        return cannot_run("making namespaces needs root");
    }
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name(name).spawn_scoped(scope, || {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).unwrap();
            as_root("mount --make-rslave / && ip link set lo up");
            test();
        });
        thread.unwrap();
    });
}

/// Runs a script as the test itself, for use within [`in_private_namespaces`].
#[track_caller]
pub fn as_root(script: &str) {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", script]).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
}

/// A small HTTP server that keeps the first line that each client sent.
pub struct Listener {
    pub port: u16,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Listener {
    /// `answer` turns a request's first line into the body of the response.
    pub fn start(address: &str, mut answer: impl FnMut(&str) -> String + Send + 'static) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let heard = Arc::<Mutex<Vec<String>>>::default();
        let log = heard.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut request = [0; 8192];
                let length = stream.read(&mut request).unwrap_or(0);
                let request = String::from_utf8_lossy(&request[..length]);
                let line = request.lines().next().unwrap_or_default();
                log.lock().unwrap().push(line.to_owned());
                let body = answer(line);
                let head = format!("Connection: close\r\nContent-Length: {}", body.len());
                let _ =
                    stream.write_all(format!("HTTP/1.1 200 OK\r\n{head}\r\n\r\n{body}").as_bytes());
            }
        });
        Self { port, heard }
    }

    pub fn heard(&self) -> Vec<String> {
        self.heard.lock().unwrap().clone()
    }
}

/// Two machines on one cable, with no way to any other: the host, and the whole outside.
pub struct Network {
    /// Answers `outside` at every address and name of the outside.
    pub outside: Listener,
    /// Answers `host` on the host's loopback and at its address.
    pub host: Listener,
}

impl Network {
    pub const HOST: &str = "198.51.100.1";
    /// Also `allowed.test` and `api.allowed.test`.
    pub const ALLOWED: &str = "198.51.100.2";
    /// Also `other.test` and `notallowed.test`.
    pub const OTHER: &str = "198.51.100.3";
    pub const LINK_LOCAL: &str = "169.254.7.2";

    /// Runs `test` on the host. There `loopback.test` is a name for 127.0.0.1.
    pub fn around(world: &World, test: impl FnOnce(&Self) + Send) {
        in_private_namespaces(|| test(&Self::build(world)));
    }

    fn build(world: &World) -> Self {
        let (host, allowed, other, link_local) =
            (Self::HOST, Self::ALLOWED, Self::OTHER, Self::LINK_LOCAL);
        let outside = Listener::start("0.0.0.0", |_| "outside".to_owned());
        let namespace = File::open("/proc/thread-self/ns/net").unwrap();
        let far = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let names = format!(
            "127.0.0.1 localhost loopback.test\n{allowed} allowed.test api.allowed.test\n\
             {other} other.test notallowed.test\n"
        );
        let hosts = world.write(world.root.join("hosts"), &names);
        as_root(&format!(
            "mount --bind {hosts} /etc/hosts
             ip link add near type veth peer name far netns {far}
             for address in {host}/24 169.254.7.1/24; do ip address add $address dev near; done
             for address in {allowed} {other} {link_local}; do
                 nsenter --net={far} ip address add $address/24 dev far
             done
             nsenter --net={far} ip link set far up
             ip link set near up
             ip link set lo up"
        ));
        Self { outside, host: Listener::start("0.0.0.0", |_| "host".to_owned()) }
    }
}
