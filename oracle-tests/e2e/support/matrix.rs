//! Turns one function of a [`World`] into a `#[test]` for each engine, user and history mode.

use std::io::Write;
use std::os::unix::net::UnixStream;

use super::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Docker,
    Podman,
    Native,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Root,
    /// Uid 1234, which has no account; or whoever runs the tests, if that is not root.
    Ordinary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    Default,
    Shared,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub engine: Engine,
    pub user: User,
    pub history: History,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Native => "native",
        }
    }

    /// The variable that names the engine's socket.
    pub fn variable(self) -> Option<&'static str> {
        match self {
            Self::Docker => Some("DOCKER_HOST"),
            Self::Podman => Some("CONTAINER_HOST"),
            Self::Native => None,
        }
    }

    /// Only a socket that was named: tests never look for the machine's own engine.
    pub fn socket(self) -> Option<String> {
        Some(std::env::var(self.variable()?).ok()?.strip_prefix("unix://")?.to_owned())
    }

    fn answers(self) -> bool {
        self == Self::Native || self.socket().is_some_and(|path| UnixStream::connect(path).is_ok())
    }
}

impl Setup {
    pub fn run(self, test: fn(&World)) {
        if self.user == User::Root && !nix::unistd::geteuid().is_root() {
            cannot_run("it needs root");
        } else if !self.engine.answers() {
            cannot_run(&format!("no {} engine is named and answers", self.engine.name()));
        } else {
            test(&World::new(self));
        }
    }
}

/// Says that this test is skipped, past the capture of its output. In CI it fails instead.
pub fn cannot_run(reason: &str) {
    let advice = format!("{reason}; oracle-tests/run.sh sets everything up");
    assert!(std::env::var("CI").as_deref() != Ok("true"), "cannot run: {advice}");
    let thread = std::thread::current();
    let notice = format!("SKIPPED {}: {advice}\n", thread.name().unwrap_or("a test"));
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// `cases!(SET: test, ...)` makes a module for each test, with a `#[test]` for each case in the set.
macro_rules! cases {
    ($set:ident: $($test:ident),+ $(,)?) => { $(mod $test { cases!(@$set $test); })+ };
    (@native $test:ident) => { cases!(@one $test native_user Native Ordinary Default); };
    (@native_offline $test:ident) => { cases!(@offline $test native_root Native); };
    (@each_engine_offline $test:ident) => {
        cases!(@offline $test docker_root Docker);
        cases!(@offline $test podman_root Podman);
        cases!(@native_offline $test);
    };
    (@docker_and_native_offline $test:ident) => {
        cases!(@offline $test docker_root Docker);
        cases!(@native_offline $test);
    };
    (@containers $test:ident) => {
        cases!(@one $test docker_user Docker Ordinary Default);
        cases!(@one $test podman_user Podman Ordinary Default);
    };
    (@each_engine $test:ident) => {
        cases!(@containers $test);
        cases!(@native $test);
    };
    (@everywhere $test:ident) => {
        cases!(@each_engine $test);
        cases!(@one $test docker_root Docker Root Default);
        cases!(@one $test podman_root Podman Root Default);
        cases!(@one $test native_root Native Root Default);
    };
    (@everywhere_and_shared $test:ident) => {
        cases!(@everywhere $test);
        cases!(@one $test docker_user_shared Docker Ordinary Shared);
        cases!(@one $test podman_user_shared Podman Ordinary Shared);
        cases!(@one $test native_user_shared Native Ordinary Shared);
        cases!(@one $test docker_root_shared Docker Root Shared);
        cases!(@one $test podman_root_shared Podman Root Shared);
        cases!(@one $test native_root_shared Native Root Shared);
    };
    // For the real harnesses, which call their vendors unasked. As root, because another user may
    // have no way into their directory.
    (@offline $test:ident $name:ident $engine:ident) => {
        #[test]
        fn $name() {
            use $crate::support::{Engine, History, Setup, User, in_private_namespaces};
            let setup = Setup { engine: Engine::$engine, user: User::Root, history: History::Default };
            in_private_namespaces(|| setup.run(super::$test));
        }
    };
    (@one $test:ident $name:ident $engine:ident $user:ident $history:ident) => {
        #[test]
        fn $name() {
            use $crate::support::{Engine, History, Setup, User};
            let (engine, user) = (Engine::$engine, User::$user);
            Setup { engine, user, history: History::$history }.run(super::$test);
        }
    };
}
