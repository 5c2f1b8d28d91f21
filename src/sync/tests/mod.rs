//! A host and a box on temporary directories, with a made-up harness that has every kind of file.

mod changes;
mod conversations;
mod limits;
mod merges;
mod model;

use std::collections::BTreeSet;
use std::io::Write;

use camino::{Utf8Path, Utf8PathBuf};
use rusqlite::Connection;
use serde_json::json;

use super::kept::Version;
use super::{HoldKind, Ledger, Report, Syncer};
use crate::environment::Environment;
use crate::manifest::{Harness, Manifest, Source};
use crate::plan::config::HistoryMode;
use crate::plan::workspace::Workspace;
use crate::state::{BoxHome, Identity, State};
use crate::testing::{Scratch, scratch, write};
use crate::ui::Ui;

struct World {
    root: Scratch,
    harness: Harness,
    home: BoxHome,
    host: Store,
    boxed: Store,
    /// This box's workspace, and its neighbour's.
    shop: String,
    other: String,
}

/// Writes and reads a store as the harness would.
struct Store(Utf8PathBuf);

impl World {
    fn new() -> Self {
        let root = scratch();
        let (shop, other) = (root.path.join("shop"), root.path.join("shop2"));
        write(&shop.join(".git/HEAD"), "");
        let env = Environment::for_test(&root.path.join("home"), &shop);
        let source = Source {
            file: "toy.toml".into(),
            text: include_str!("toy.toml").into(),
            built_in: false,
        };
        let harness = Harness::place(Manifest::parse("toy", source).unwrap(), &env).unwrap();
        let home = State::new(&env).box_home(Identity {
            workspace: Workspace::find(&env).unwrap(),
            harness: "toy".into(),
            profile: "default".into(),
            history: HistoryMode::Workspace,
            roots: harness.roots.clone(),
            skipped_merges: Vec::new(),
        });
        home.create().unwrap();
        std::fs::create_dir_all(harness.store()).unwrap();
        let (host, boxed) = (Store(harness.store().to_owned()), Store(home.dir.join("home/.toy")));
        Self { root, harness, home, host, boxed, shop: shop.into(), other: other.into() }
    }

    fn with<T>(
        &self,
        alone: bool,
        work: impl FnOnce(&mut Syncer<'_>) -> anyhow::Result<T>,
    ) -> Report {
        let mut syncer = Syncer::open(&self.home, &self.harness, alone, Ui::default()).unwrap();
        work(&mut syncer).unwrap();
        syncer.report
    }

    fn launch(&self) -> Report {
        self.launch_asking(&[])
    }

    fn launch_asking(&self, asked: &[String]) -> Report {
        self.with(true, |syncer| {
            syncer.publish(&BTreeSet::new()).and_then(|()| syncer.bring_in(asked))
        })
    }

    fn teardown(&self) -> Report {
        self.with(true, |syncer| syncer.publish(&BTreeSet::new()))
    }

    fn prefer_box(&self, key: &str) {
        self.with(true, |syncer| syncer.publish(&BTreeSet::from([key.to_owned()])));
    }

    fn held(&self) -> Vec<(String, HoldKind)> {
        Ledger::load(&self.home.dir)
            .unwrap()
            .held
            .into_iter()
            .map(|(key, held)| (key, held.kind))
            .collect()
    }

    fn kept(&self) -> Vec<Version> {
        Version::all(&self.home.state.store_dir(&self.harness)).unwrap()
    }

    fn is_kept(&self, text: &str) -> bool {
        self.kept().iter().any(|version| Store(version.dir.clone()).mentions(text))
    }
}

fn prompt(dir: &str, text: &str) -> String {
    json!({ "text": text, "dir": dir }).to_string()
}

impl Store {
    fn at(&self, path: &str) -> Utf8PathBuf {
        self.0.join(path)
    }

    fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.at(path)).unwrap_or_default()).into_owned()
    }

    fn append(&self, path: &str, text: &str) {
        std::fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.at(path))
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    fn database(&self, path: &str) -> Connection {
        std::fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        Connection::open(self.at(path)).unwrap()
    }

    /// Starts conversation `id` with its first turn.
    fn start(&self, id: &str, about: serde_json::Value, turn: &str) {
        let database = self.database(&format!("chats/{id}.db"));
        let schema =
            "PRAGMA journal_mode = WAL; CREATE TABLE about (data); CREATE TABLE turns (text)";
        database.execute_batch(schema).unwrap();
        database.execute("INSERT INTO about VALUES (?1)", [about.to_string()]).unwrap();
        drop(database);
        self.say(id, turn);
    }

    fn start_in(&self, id: &str, dir: &str, turn: &str) {
        self.start(id, json!({ "dir": dir }), turn);
    }

    fn say(&self, id: &str, turn: &str) {
        let path = format!("chats/{id}.db");
        self.database(&path).execute("INSERT INTO turns VALUES (?1)", [turn]).unwrap();
        self.append(&format!("notes/{id}/log.jsonl"), &format!("{}\n", json!(turn)));
        self.touch(&path);
    }

    /// The file system's clock can stand still for longer than a whole test takes.
    fn touch(&self, path: &str) {
        let file = std::fs::File::open(self.at(path)).unwrap();
        file.set_modified(std::time::SystemTime::now()).unwrap();
    }

    /// Empty if the conversation is missing or broken.
    fn turns(&self, id: &str) -> Vec<String> {
        let read = || -> rusqlite::Result<Vec<String>> {
            let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_WRITE;
            let database = Connection::open_with_flags(self.at(&format!("chats/{id}.db")), flags)?;
            database.prepare("SELECT text FROM turns")?.query_map([], |row| row.get(0))?.collect()
        };
        read().unwrap_or_default()
    }

    fn delete(&self, id: &str) {
        let _ = std::fs::remove_file(self.at(&format!("chats/{id}.db")));
        let _ = std::fs::remove_dir_all(self.at(&format!("notes/{id}")));
    }

    fn type_prompt(&self, dir: &str, text: &str) {
        self.append("prompts.jsonl", &format!("{}\n", prompt(dir, text)));
    }

    /// What agbox is still putting together, and everything else but directories.
    fn staged_and_other_files(&self) -> (Vec<Utf8PathBuf>, Vec<Utf8PathBuf>) {
        let entries = walkdir::WalkDir::new(&self.0)
            .into_iter()
            .flatten()
            .filter(|entry| !entry.file_type().is_dir());
        let paths = entries.map(|entry| Utf8Path::from_path(entry.path()).unwrap().to_owned());
        paths.partition(|path| path.as_str().contains(crate::store::STAGING_PREFIX))
    }

    fn files(&self) -> Vec<Utf8PathBuf> {
        self.staged_and_other_files().1
    }

    fn mentions(&self, text: &str) -> bool {
        let has_it = |bytes: Vec<u8>| memchr::memmem::find(&bytes, text.as_bytes()).is_some();
        self.files().iter().any(|path| {
            path.is_file() && !path.is_symlink() && has_it(std::fs::read(path).unwrap())
        })
    }
}
