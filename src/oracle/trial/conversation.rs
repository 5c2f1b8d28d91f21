//! The checks that a conversation arrives, that a typed prompt does, and that a fresh box resumes.

use std::collections::BTreeSet;

use super::{Trial, code_word};
use crate::error::one_line;
use crate::manifest::{Merge, PartKind};
use crate::oracle::evidence::Record;
use crate::oracle::session::prompt;
use crate::oracle::stage::Seat;
use crate::oracle::verdict::{Doubt, Finding, Judged};
use crate::store::{Item, Unit, read_claim};
use crate::sync::Ledger;

const QUESTION: &str = "Use no tools. Say only the code word that I gave you.";

pub struct Started {
    id: String,
    word: String,
    pub seen: String,
}

impl Trial<'_> {
    pub(super) fn start(&self) -> Judged<Started> {
        let (seat, word, before) = (&self.stage.first, code_word(), self.stage.conversations()?);
        self.begin_headless(seat, &word)?;
        let id = self.arrival(seat, &word, &before)?;
        let catalog = self.stage.catalog()?;
        let unit = &catalog.listing.units[&id];
        let main = unit.main(&self.manifest.parts).ok_or_else(|| Doubt::unsure("it vanished"))?;
        self.check_workspace(main)?;
        self.check_companions(&id, unit)?;
        let paths: Vec<_> = unit.items.iter().map(|item| item.path.as_str()).collect();
        Ok(Started { seen: format!("arrived: {}", paths.join(", ")), id, word })
    }

    pub(super) fn begin_headless(&self, seat: &Seat, word: &str) -> Judged<()> {
        let args = &self.stage.recipe.start_args;
        self.session.run(seat, "start_args", args, &[("prompt", &prompt(word))]).map(drop)
    }

    /// The id of the conversation that is new on the host, or why there is none.
    fn arrival(&self, seat: &Seat, word: &str, before: &BTreeSet<String>) -> Judged<String> {
        if let Some(id) = self.stage.conversations()?.difference(before).next() {
            return Ok(id.clone());
        }
        let ledger = seat.box_home().map(|home| Ledger::load(&home.dir)).transpose()?;
        let is_merge =
            |key: &str| self.manifest.merges.iter().any(|m| key.starts_with(m.path.as_str()));
        let held = ledger.iter().flat_map(|ledger| &ledger.held).filter(|(key, _)| !is_merge(key));
        Doubt::unless_empty(held.map(|(key, held)| {
            Finding::at(self.main_line(), format!("{key} is held, not saved: {}", held.reason))
        }))?;
        let store = self.stage.harness.store();
        let mut written = seat.box_files_with(word);
        written.retain(|path| !path.strip_prefix(store).is_ok_and(|path| is_merge(path.as_str())));
        let command = &self.manifest.program.command;
        let paths: Vec<_> = written.iter().map(|path| path.as_str()).collect();
        Err(Doubt::fail(
            self.main_line(),
            match paths.is_empty() {
                true => format!("{command} exited 0 having saved nothing"),
                false => format!("no main file arrived; the prompt is in {}", paths.join(", ")),
            },
        ))
    }

    fn check_workspace(&self, main: &Item) -> Judged<()> {
        let (stage, rules) = (self.stage, &self.manifest.conversation);
        let (part, path, workspace) =
            (&self.manifest.parts[main.part], &main.path, &stage.first.env.cwd);
        let fail =
            |key, detail| Err(Doubt::fail(self.manifest.locate_key("conversation", key), detail));
        let slug = part.path.match_start(path).and_then(|found| found.slug);
        let expected = rules.slug.map(|slug| stage.harness.roots.slugs.encode(slug, workspace));
        if let Some((slug, expected)) =
            slug.zip(expected).filter(|(slug, expected)| slug != expected)
        {
            return fail("slug", format!("{path} has the slug `{slug}`, not `{expected}`"));
        }
        // An opaque conversation belongs to the box that made it.
        if rules.workspace.is_empty() || part.kind == PartKind::File {
            return Ok(());
        }
        let fields = rules.workspace.join("` or `");
        let claim = read_claim(&stage.harness, part.kind, &stage.store(), path, &stage.work_dir());
        match claim.map(|claim| claim.workspace) {
            Ok(Some(named)) if named == *workspace => Ok(()),
            Ok(Some(named)) => {
                fail("workspace", format!("`{fields}` of {path} is {named}, not {workspace}"))
            }
            Ok(None) => fail("workspace", format!("{path} names no workspace in field `{fields}`")),
            Err(error) => fail("query", format!("cannot read {path}: {}", one_line(&error))),
        }
    }

    fn check_companions(&self, id: &str, unit: &Unit) -> Judged<()> {
        let arrived =
            |index: usize| unit.items.iter().any(|item| item.part == index && item.regular);
        let parts = self.manifest.parts.iter().enumerate();
        let missing = parts.filter(|(index, part)| part.expected && !arrived(*index));
        Doubt::unless_empty(missing.map(|(_, part)| {
            let pattern = part.path.as_str();
            Finding::at(self.manifest.locate_value(pattern), format!("{id} has no {pattern}"))
        }))
    }

    pub(super) fn resume(&self, started: Option<&Started>) -> Judged {
        let Started { id, word, .. } =
            started.ok_or_else(|| Doubt::unsure("there is no sound conversation to resume"))?;
        let (stage, second) = (self.stage, code_word());
        let question = format!("{QUESTION} Ignore this: {second}");
        let (files, conversations) = (stage.host_files(), stage.conversations()?);
        let values = [("prompt", question.as_str()), ("id", id)];
        let answer =
            self.session.run(&stage.fresh, "resume_args", &stage.recipe.resume_args, &values)?;
        let line = self.manifest.locate_key("oracle", "resume_args");
        if let Some(new) = stage.conversations()?.difference(&conversations).next() {
            return Err(Doubt::fail(
                line,
                format!("a fresh box began {new} and did not resume {id}"),
            ));
        }
        match self.session.mock {
            Some(mock) if mock.saw_together(&[word, &second]) => {}
            Some(mock) if mock.saw_together(&[&second]) => {
                return Err(Doubt::fail(
                    line,
                    format!("the model did not get the first turn of {id}"),
                ));
            }
            Some(_) => {
                let line = self.manifest.locate("[oracle.mock");
                return Err(Doubt::unsure("the prompt did not reach the mock model").at(line));
            }
            None if answer.to_lowercase().contains(word) => {}
            None => return Err(Doubt::unsure("the model did not repeat a word of the first turn")),
        }
        let catalog = stage.catalog()?;
        let items = catalog.listing.units.get(id).map_or(&[][..], |unit| &unit.items);
        let paths: Vec<_> = items.iter().map(|item| catalog.tree.path(&item.path)).collect();
        let has_grown = stage.host_files().iter().any(|(path, digest)| {
            files.get(path) != Some(digest) && paths.iter().any(|own| path.starts_with(own))
        });
        match has_grown {
            true => {
                Ok("a fresh box gave the model the first turn, and the second arrived".to_owned())
            }
            false => Err(Doubt::fail(
                self.main_line(),
                format!("the second turn of {id} did not arrive"),
            )),
        }
    }

    pub(super) fn type_turn(&self) -> Judged {
        let (seat, word, before) = (&self.stage.first, code_word(), self.stage.conversations()?);
        self.session.type_turn(seat, &word)?;
        let is_ours = |record: &Record, merge: &Merge| {
            merge.workspace.is_none()
                || record.names.workspace.as_deref() == Some(seat.env.cwd.as_str())
        };
        let mut seen = Vec::new();
        for merge in self.manifest.enabled_merges().filter(|merge| merge.prompts) {
            self.find_record(merge, "the typed prompt", |record| {
                record.json.contains(&word) && is_ours(record, merge)
            })?;
            seen.push(format!("the prompt is in {}", merge.path));
        }
        let id = self.arrival(seat, &word, &before)?;
        let is_index = |merge: &&Merge| self.stage.recipe.indexes.contains(&merge.path.to_string());
        for merge in self.manifest.enabled_merges().filter(is_index) {
            self.find_record(merge, &format!("conversation {id}"), |record| {
                record.names.conversation.as_deref() == Some(&id) && is_ours(record, merge)
            })?;
            seen.push(format!("{} names its conversation", merge.path));
        }
        Ok(if seen.is_empty() { "the conversation arrived".to_owned() } else { seen.join("; ") })
    }

    /// Looks on the host. If the record is not there, the box's file tells why.
    fn find_record(&self, merge: &Merge, what: &str, fits: impl Fn(&Record) -> bool) -> Judged<()> {
        let (stage, path) = (self.stage, &merge.path);
        let has_it =
            |tree| anyhow::Ok(stage.records(&tree, merge)?.map(|all| all.iter().any(&fits)));
        if has_it(stage.store()).is_ok_and(|has| has == Some(true)) {
            return Ok(());
        }
        let home = stage.first.box_home().ok_or_else(|| Doubt::unsure("the box home is gone"))?;
        let detail = match has_it(home.tree(stage.harness.store())?) {
            Err(error) => format!("{path}: {}", one_line(&error)),
            Ok(None) => format!("{} wrote no {path}", self.manifest.program.command),
            Ok(Some(false)) => format!("{path} has no record of {what} under this workspace"),
            Ok(Some(true)) => match Ledger::load(&home.dir)?.held.get(path.as_str()) {
                Some(held) => format!("{path} is held, not saved: {}", held.reason),
                None => format!("the record of {what} in {path} did not reach the host"),
            },
        };
        Err(Doubt::fail(self.merge_line(merge), detail))
    }
}
