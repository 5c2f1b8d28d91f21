//! Reads the host's Antigravity store without changing it, and without agbox's help.

use std::fs;

use camino::{Utf8Path, Utf8PathBuf};
use serde_json::Value;

use super::World;
use crate::store::{Conversation, Store};

impl World {
    pub fn store(&self) -> Store {
        Store::in_home(&self.home)
    }

    pub fn in_store(&self, path: &str) -> Utf8PathBuf {
        self.store().root.join(path)
    }

    /// Holds a conversation of one typed prompt on the host, and returns its id.
    pub fn converse_on_host(&self, dir: &Utf8Path, prompt: &str) -> String {
        self.agy(&[]).at(dir).typing(format!("{prompt}\n")).succeeds();
        self.latest(dir)
    }

    /// The conversation that `agy -c` would continue.
    #[track_caller]
    pub fn latest(&self, dir: &Utf8Path) -> String {
        self.store()
            .latest(dir)
            .unwrap_or_else(|| panic!("the host's index has no entry for {dir}"))
    }

    /// Opens a copy, because opening the original would fold its write-ahead log in.
    #[track_caller]
    pub fn inspect<T>(&self, id: &str, read: impl FnOnce(&Conversation) -> T) -> T {
        let scratch = tempfile::tempdir().unwrap();
        let aside = Store::in_home(Utf8Path::from_path(scratch.path()).unwrap());
        let (original, copy) = (self.store().database(id), aside.database(id));
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        assert!(fs::copy(&original, &copy).is_ok(), "the host has no {original}");
        let _ = fs::copy(original.with_extension("db-wal"), copy.with_extension("db-wal"));
        let conversation = aside.open(id).unwrap();
        assert!(conversation.is_intact().unwrap(), "{original} is damaged");
        read(&conversation)
    }

    #[track_caller]
    pub fn prompts_of(&self, id: &str) -> Vec<String> {
        let turns = self.inspect(id, |conversation| conversation.turns().unwrap());
        turns.into_iter().map(|turn| turn.prompt).collect()
    }

    /// Each conversation as its prompts joined by ` | `, sorted.
    #[track_caller]
    pub fn conversations(&self) -> Vec<String> {
        let ids = self.store().ids().unwrap();
        let mut all: Vec<String> = ids.iter().map(|id| self.prompts_of(id).join(" | ")).collect();
        all.sort();
        all
    }

    /// Every line of the prompt log, each of which must parse.
    #[track_caller]
    pub fn log_lines(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.store().prompt_log()).unwrap_or_default();
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("torn: {line:?}"));
        log.lines().map(parse).collect()
    }

    /// The prompts in the log, in order.
    #[track_caller]
    pub fn logged(&self) -> Vec<String> {
        self.log_lines().iter().map(|line| line["display"].as_str().unwrap().to_owned()).collect()
    }

    /// Every database, index and whole line of the log parses.
    #[track_caller]
    pub fn assert_store_parses(&self) {
        self.conversations();
        let log = fs::read_to_string(self.store().prompt_log()).unwrap_or_default();
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let maps = ["cache/last_conversations.json", "cache/projects.json"];
        let maps = maps.iter().filter_map(|map| fs::read_to_string(self.in_store(map)).ok());
        for text in lines.map(str::to_owned).chain(maps) {
            assert!(serde_json::from_str::<Value>(&text).is_ok(), "not JSON: {text:?}");
        }
    }

    /// The name, mode and checksum of everything beneath `dir`, to compare before and after.
    pub fn fingerprint(&self, dir: &Utf8Path) -> String {
        let list = "find . -printf '%y %m %p\\n' | sort; find . -type f -exec cksum {} + | sort";
        self.command("sh").with(&["-ec", list]).at(dir).succeeds().text()
    }
}
