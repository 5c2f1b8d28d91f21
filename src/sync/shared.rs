//! The receipt for `--history shared`, where the box wrote to the host's directories itself.

use anyhow::Result;

use super::Syncer;
use crate::error::one_line;
use crate::manifest::PartKind;
use crate::store::{Walker, database};

impl Syncer<'_> {
    /// Reads back this workspace's conversations that changed at or after `since`, in nanoseconds.
    pub fn confirm_shared(&mut self, since: i64, asked: &[String]) -> Result<()> {
        if !self.is_shared() {
            return Ok(());
        }
        let parts = self.parts();
        let mut walker = Walker::new(&self.host.tree, parts);
        let (mut arrived, mut faults) = (Vec::new(), Vec::new());
        for (id, unit, owner) in self.catalog()?.conversations() {
            let is_ours = owner.workspace.as_ref().is_none_or(|dir| self.workspace().contains(dir));
            let main =
                unit.main(parts).filter(|_| is_ours || asked.iter().any(|asked| asked == id));
            let stamp = main.map(|main| walker.stamp(main)).transpose()?.flatten();
            if stamp.is_some_and(|stamp| stamp.modified >= since && stamp.size > 0) {
                match self.read_back(id) {
                    Ok(()) => arrived.push(id.to_owned()),
                    Err(error) => faults.push(format!(
                        "conversation {id} is not whole on the host: {}",
                        one_line(&error)
                    )),
                }
            }
        }
        drop(walker);
        self.arrival.conversations.extend(arrived);
        // With another box at work, one that is not whole may only be unfinished.
        self.report.faults.extend(faults.into_iter().filter(|_| self.alone));
        Ok(())
    }

    fn read_back(&self, id: &str) -> Result<()> {
        let (parts, unit) = (self.parts(), self.host_conversation(id)?);
        for main in unit.mains(parts).filter(|main| parts[main.part].kind == PartKind::Sqlite) {
            database::read(
                &self.host.tree,
                &main.path,
                &self.work_dir(),
                database::check_integrity,
            )?;
        }
        let lacks = |(index, part): &(usize, &crate::manifest::Part)| {
            part.expected && unit.items.iter().all(|item| item.part != *index)
        };
        match parts.iter().enumerate().find(lacks) {
            Some((_, part)) => anyhow::bail!(
                "it has no {}",
                part.path.path_of(id).as_deref().unwrap_or(part.path.as_str())
            ),
            None => Ok(()),
        }
    }
}
