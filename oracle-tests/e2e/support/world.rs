//! A throwaway user: a home with one project in it, and the commands that they can type.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use camino::{Utf8Path, Utf8PathBuf};
use serde_json::Value;
use tempfile::TempDir;

use super::{Cmd, Engine, History, Setup, User, eventually};

const ORDINARY_ID: u32 = 1234;

pub struct World {
    pub setup: Setup,
    pub uid: u32,
    pub gid: u32,
    /// Holds `home`, `tmp` and `bin`, and belongs to the user.
    pub root: Utf8PathBuf,
    pub home: Utf8PathBuf,
    /// `~/shop`, where commands start.
    pub workspace: Utf8PathBuf,
    _directory: TempDir,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let directory = tempfile::Builder::new().prefix("agbox-").tempdir().unwrap();
        let root = Utf8PathBuf::try_from(directory.path().canonicalize().unwrap()).unwrap();
        let (uid, gid) = match (setup.user, nix::unistd::geteuid().as_raw()) {
            (User::Ordinary, 0) => (ORDINARY_ID, ORDINARY_ID),
            (_, own) => (own, nix::unistd::getegid().as_raw()),
        };
        for dir in ["", "bin", "tmp", "home", "home/shop"].map(|dir| root.join(dir)) {
            fs::create_dir_all(&dir).unwrap();
            fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
            chown(&dir, Some(uid), Some(gid)).unwrap();
        }
        // The user may have no way into the checkout.
        let agbox = Utf8Path::new(env!("CARGO_BIN_EXE_agbox"));
        link_or_copy(agbox, &root.join("bin/agbox"));
        link_or_copy(&agbox.with_file_name("examples/agy"), &root.join("bin/agy"));
        let (home, workspace) = (root.join("home"), root.join("home/shop"));
        Self { setup, uid, gid, root, home, workspace, _directory: directory }
    }

    /// A program on the host, with no variables but these.
    pub fn command(&self, program: &str) -> Cmd {
        let mut command = Cmd::new(program, self.uid, self.gid)
            .env("HOME", &self.home)
            .env("TMPDIR", self.root.join("tmp"))
            .env("PATH", format!("{}/bin:/usr/bin:/bin", self.root))
            .env("USER", if self.uid == 0 { "root" } else { "tester" })
            .env("SHELL", "/bin/sh")
            .env("TERM", "xterm-256color")
            .env("LANG", "C.UTF-8")
            .at(&self.workspace);
        // An engine that is not under test is named too, so that agbox never looks for another.
        for engine in [Engine::Docker, Engine::Podman] {
            let socket = engine.socket().filter(|_| engine == self.setup.engine);
            let socket = socket.unwrap_or_else(|| format!("{}/absent.sock", self.root));
            command = command.env(engine.variable().unwrap(), format!("unix://{socket}"));
        }
        command
    }

    pub fn agbox(&self, arguments: &[&str]) -> Cmd {
        self.command("agbox").with(arguments)
    }

    /// `agbox SUBCOMMAND`, with this world's engine and history mode.
    pub fn boxed(&self, subcommand: &str) -> Cmd {
        let command = self.agbox(&[subcommand, "--engine", self.setup.engine.name()]);
        match self.setup.history {
            History::Default => command,
            History::Shared => command.with(&["--history", "shared"]),
        }
    }

    /// The stand-in, in a box.
    pub fn run(&self, arguments: &[&str]) -> Cmd {
        self.boxed("run").passing(&["--"]).passing(arguments)
    }

    /// A shell script, in a box.
    pub fn shell(&self, script: &str) -> Cmd {
        self.boxed("shell").passing(&["--", "sh", "-ec", script])
    }

    /// The stand-in, on the host.
    pub fn agy(&self, arguments: &[&str]) -> Cmd {
        self.command("agy").passing(arguments)
    }

    /// Runs a shell script on the host, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.command("sh").with(&["-ec", script]).succeeds().text()
    }

    /// Makes a directory as the user. Here and below, a relative path starts at the home.
    pub fn mkdir(&self, path: impl AsRef<Utf8Path>) -> Utf8PathBuf {
        let path = self.home.join(path);
        self.command("mkdir").with(&["-p", path.as_str()]).succeeds();
        path
    }

    pub fn write(&self, path: impl AsRef<Utf8Path>, text: &str) -> Utf8PathBuf {
        let path = self.home.join(path);
        self.mkdir(path.parent().unwrap());
        self.command("tee").with(&[path.as_str()]).typing(text).succeeds();
        path
    }

    pub fn write_script(&self, path: impl AsRef<Utf8Path>, body: &str) -> Utf8PathBuf {
        let path = self.write(path, &format!("#!/bin/sh\nset -e\n{body}\n"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Utf8Path>) -> String {
        let path = self.home.join(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    pub fn configure(&self, toml: &str) {
        self.write(".config/agbox/config.toml", toml);
    }

    /// Replaces the built-in manifest with a changed copy.
    pub fn edit_manifest(&self, edit: impl FnOnce(&mut toml::Table)) {
        let shown = self.agbox(&["manifest", "show", "antigravity"]).succeeds().text();
        let mut manifest = shown.parse().unwrap();
        edit(&mut manifest);
        self.write(".config/agbox/manifests/antigravity.toml", &manifest.to_string());
    }

    pub fn state(&self) -> Utf8PathBuf {
        self.home.join(".local/state/agbox")
    }

    /// One list of `agbox status --json`.
    #[track_caller]
    pub fn status(&self, list: &str) -> Vec<Value> {
        let status = self.agbox(&["status", "--json"]).finish().json();
        status[list].as_array().unwrap_or_else(|| panic!("no `{list}` in {status}")).clone()
    }

    #[track_caller]
    pub fn assert_nothing_pending(&self) {
        let status = self.agbox(&["status", "--json"]).succeeds().json();
        for list in ["runs", "held", "waiting"] {
            assert_eq!(status[list], serde_json::json!([]), "{status:#}");
        }
    }

    /// The files beneath `dir` that hold `text`.
    pub fn files_with(&self, text: &str, dir: &Utf8Path) -> String {
        let grep = self.command("grep").with(&["-rlaF", "--devices=skip", text, dir.as_str()]);
        grep.finish().text()
    }

    /// No process names this world, and the engine has no container that mounts from it.
    #[track_caller]
    pub fn assert_no_box_lingers(&self) {
        let processes = || {
            let entries = fs::read_dir("/proc").unwrap().flatten();
            let lines = entries.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
            let lines = lines.map(|line| String::from_utf8_lossy(&line).replace('\0', " "));
            lines.filter(|line| line.contains(self.root.as_str())).collect::<Vec<_>>()
        };
        let describe = || format!("the end of the box: {:?}", processes());
        eventually(describe, || processes().is_empty().then_some(()));
        let Some(socket) = self.setup.engine.socket() else { return };
        let list = ["-sf", "--unix-socket", &socket, "http://engine/containers/json?all=1"];
        let containers = || self.command("curl").with(&list).finish();
        let is_gone = || {
            let listed = containers();
            (listed.code == 0 && !listed.text().contains(self.root.as_str())).then_some(())
        };
        eventually(|| format!("the removal of the container: {}", containers()), is_gone);
    }
}

impl Drop for World {
    /// A failed test may have left a box running.
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.agbox(&["recover"]).prefixed(&["timeout", "60"]).build().output();
        }
    }
}

/// Copies with `cp`: a program that this process had open for writing could not be started.
fn link_or_copy(from: &Utf8Path, to: &Utf8Path) {
    assert!(from.exists(), "{from} is missing; `cargo build --examples` makes it");
    if fs::hard_link(from, to).is_err() {
        assert!(Command::new("cp").args([from, to]).status().unwrap().success());
    }
}
