//! One run's conversation: which it is, and what each prompt adds to the store.

use std::fs::File;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};
use jiff::Timestamp;

use crate::model::Model;
use crate::store::{Conversation, Metadata, Store, Turn, new_id};

/// Marks an error as the model's, which has an exit code of its own.
#[derive(Debug)]
pub struct ModelFailed;

impl std::fmt::Display for ModelFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the model gave no reply")
    }
}

pub struct Session {
    store: Store,
    model: Model,
    metadata: Metadata,
    saves: bool,
    turns: Vec<Turn>,
    /// The conversation and its presence lock; a new one is made at its first prompt.
    open: Option<(Conversation, File)>,
}

impl Session {
    /// Resumes `wanted` if the store has it, and otherwise starts anew without a word.
    pub fn start(
        store: Store,
        workspaces: Vec<Utf8PathBuf>,
        wanted: Option<String>,
        saves: bool,
    ) -> Result<Self> {
        let resumed = wanted.filter(|id| store.database(id).exists());
        let open = match &resumed {
            Some(id) => Some((store.open(id)?, store.hold_presence(id)?)),
            None => None,
        };
        let turns = open.as_ref().map_or(Ok(Vec::new()), |(open, _)| open.turns())?;
        let id = resumed.unwrap_or_else(|| new_id(&mut fastrand::Rng::new()));
        let metadata = Metadata { id, workspaces, parent: None, created: Timestamp::now() };
        Ok(Self { model: Model::choose(&store), store, metadata, saves, turns, open })
    }

    pub fn id(&self) -> &str {
        &self.metadata.id
    }

    fn cwd(&self) -> &Utf8Path {
        &self.metadata.workspaces[0]
    }

    /// Records a line that the user typed, for prompt recall.
    pub fn log(&self, line: &str) -> Result<()> {
        self.store.log_prompt(line, self.cwd(), (!self.turns.is_empty()).then(|| self.id()))
    }

    pub fn ask(&mut self, prompt: &str) -> Result<String> {
        let reply = self.model.reply(&self.turns, prompt).map_err(|e| e.context(ModelFailed))?;
        let turn = Turn { prompt: prompt.to_owned(), reply: reply.clone() };
        if self.saves {
            self.conversation()?.add_turn(&turn, Timestamp::now())?;
            self.store.set_latest(self.cwd(), self.id())?;
        }
        self.turns.push(turn);
        Ok(reply)
    }

    pub fn rewind(&mut self) -> Result<()> {
        self.turns.pop();
        self.open.as_ref().map_or(Ok(()), |(conversation, _)| conversation.rewind())
    }

    pub fn run_subagent(&self, prompt: &str) -> Result<()> {
        let subagent = self.store.create(&Metadata {
            id: new_id(&mut fastrand::Rng::new()),
            workspaces: Vec::new(),
            parent: Some(self.id().to_owned()),
            created: Timestamp::now(),
        })?;
        let turn = Turn { prompt: prompt.to_owned(), reply: self.model.reply(&[], prompt)? };
        subagent.add_turn(&turn, Timestamp::now())
    }

    fn conversation(&mut self) -> Result<&Conversation> {
        let open = match self.open.take() {
            Some(open) => open,
            None => {
                let presence = self.store.hold_presence(self.id())?;
                self.store.add_implicit(&mut fastrand::Rng::new())?;
                (self.store.create(&self.metadata)?, presence)
            }
        };
        Ok(&self.open.insert(open).0)
    }
}
