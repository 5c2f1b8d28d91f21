//! Which records of a shared file may cross, in each direction.

use anyhow::Result;
use camino::Utf8Path;
use foldhash::HashMap;

use super::{Job, Pass};
use crate::store::records::Names;
use crate::sync::ownership::Standing;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crossing {
    Now,
    /// Not before the conversation that it names.
    Later,
    Never,
}

/// Answers for the host's records, of which thousands name the same few directories.
pub struct Wants<'a> {
    job: &'a Job<'a>,
    answers: HashMap<String, bool>,
    is_inside: HashMap<String, bool>,
}

impl<'a> Wants<'a> {
    pub fn new(job: &'a Job<'a>) -> Self {
        Self { job, answers: HashMap::default(), is_inside: HashMap::default() }
    }

    /// Whether a host record is this workspace's. One with no directory goes by its conversation.
    pub fn is_own(&mut self, names: &Names<'_>) -> Result<bool> {
        let syncer = self.job.syncer;
        let Some(name) = names.workspace.as_deref().or(names.conversation.as_deref()) else {
            return Ok(false);
        };
        if let Some(answer) = self.answers.get(name) {
            return Ok(*answer);
        }
        let dir = if names.workspace.is_some() {
            Some(Utf8Path::new(name))
        } else {
            syncer.host_owner(name)?
        };
        let answer = dir.is_some_and(|dir| syncer.is_own_directory(dir));
        self.answers.insert(name.to_owned(), answer);
        Ok(answer)
    }

    /// Whether the box may have published a host record that is not this workspace's.
    pub fn may_be_from_box(&mut self, names: &Names<'_>) -> bool {
        let Some(dir) = names.workspace.as_deref() else { return true };
        self.is_inside.get(dir).copied().unwrap_or_else(|| {
            let answer = self.job.syncer.workspace().contains(dir.into());
            self.is_inside.insert(dir.to_owned(), answer);
            answer
        })
    }

    /// For an entry of a map or a table.
    pub fn crossing(&mut self, names: &Names<'_>) -> Result<Crossing> {
        let is_own = self.is_own(names)?;
        let id = names.conversation.as_deref().filter(|_| !self.job.merge.prompts);
        Ok(match id {
            Some(id) if self.job.describes_loan(id) => Crossing::Now,
            _ if !is_own => Crossing::Never,
            None => Crossing::Now,
            Some(id) => match self.job.syncer.standing(id)? {
                Standing::InStep | Standing::Lent | Standing::Nowhere => Crossing::Now,
                Standing::OnHost | Standing::Unpublished => Crossing::Later,
                Standing::Foreign if self.job.syncer.is_shared() => Crossing::Now,
                Standing::Foreign => Crossing::Never,
            },
        })
    }
}

impl Job<'_> {
    /// Judges a record that is new in the box, and notes in `pass` why it does not cross.
    pub(super) fn admit(&self, names: &Names<'_>, pass: &mut Pass) -> Result<Crossing> {
        let syncer = self.syncer;
        let id = names.conversation.as_deref();
        let is_loan = id.is_some_and(|id| self.describes_loan(id));
        let refusal = match (&names.workspace, id) {
            (Some(dir), _) if !syncer.workspace().contains(dir.as_ref().into()) && !is_loan => {
                Some(format!("it names another workspace, {dir}"))
            }
            (None, None) => {
                Some("it names no directory or conversation of this workspace".to_owned())
            }
            _ => None,
        };
        if refusal.is_some() {
            // A harness indexes all that a `shared` box shows it, and that is nobody's loss.
            let is_rebuilt = match id.filter(|_| syncer.is_shared() && !self.merge.prompts) {
                Some(id) => syncer.standing(id)? == Standing::Foreign,
                None => false,
            };
            if !is_rebuilt {
                pass.left_out = refusal;
            }
            return Ok(Crossing::Never);
        }
        let Some(id) = id else { return Ok(Crossing::Now) };
        // A prompt is worth having whatever became of its conversation; an index entry is not.
        let is_index = !self.merge.prompts;
        Ok(match syncer.standing(id)? {
            Standing::Foreign if !syncer.is_shared() => {
                pass.left_out = Some(format!("it names another workspace's conversation, {id}"));
                Crossing::Never
            }
            Standing::Unpublished if is_index => {
                pass.unfinished = true;
                Crossing::Later
            }
            Standing::Nowhere if names.is_command => Crossing::Now,
            Standing::Nowhere if !syncer.alone => {
                pass.deferred = true;
                Crossing::Later
            }
            Standing::Nowhere => {
                pass.missing.insert(id.to_owned());
                if is_index { Crossing::Never } else { Crossing::Now }
            }
            _ => Crossing::Now,
        })
    }

    /// A lent conversation's own row names its own workspace, and comes and goes with it.
    fn describes_loan(&self, id: &str) -> bool {
        let is_keyed_by_id = self
            .merge
            .table
            .as_ref()
            .is_some_and(|table| Some(&table.key) == self.merge.conversation.as_ref());
        is_keyed_by_id && self.syncer.ledger.lent.contains_key(id)
    }
}
