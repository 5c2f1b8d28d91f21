//! The three-way comparison that maps and tables share: one record for each key.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::admit::{Crossing, Wants};
use super::{Job, Pass};
use crate::files::Digest;
use crate::store::Walker;
use crate::store::records::Names;

pub struct Record {
    pub identity: Digest,
    pub names: Names<'static>,
    /// A table's own measure of how new a row is.
    pub newness: Option<f64>,
}

pub type Records = BTreeMap<String, Record>;

#[derive(Default)]
pub struct Moves<'a> {
    pub to_host: Vec<&'a str>,
    pub to_box: Vec<&'a str>,
    pub out_of_box: Vec<&'a str>,
}

impl Job<'_> {
    pub(super) fn plan<'r>(
        &self,
        host: &'r Records,
        boxed: &'r Records,
        pass: &mut Pass,
    ) -> Result<Moves<'r>> {
        let mut bases =
            self.syncer.ledger.records.get(self.merge.path.as_str()).cloned().unwrap_or_default();
        let (mut moves, mut wants) = (Moves::default(), Wants::new(self));
        for key in host.keys().chain(boxed.keys()).collect::<BTreeSet<_>>() {
            let name = Digest::of(key.as_bytes());
            let (on_host, in_box, base) = (host.get(key), boxed.get(key), bases.remove(&name));
            let is_equal =
                on_host.map(|record| record.identity) == in_box.map(|record| record.identity);
            if let Some(record) = in_box.filter(|record| base != Some(record.identity)) {
                let crossing = if is_equal { None } else { Some(self.admit(&record.names, pass)?) };
                match crossing {
                    Some(Crossing::Now) if self.box_wins(record, on_host, base)? => {
                        moves.to_host.push(key.as_str());
                        continue;
                    }
                    Some(Crossing::Now) => {}
                    Some(Crossing::Later) => continue,
                    // From now on it counts as untouched, so the host's record takes its place.
                    Some(Crossing::Never) => {
                        pass.records.push((name, Some(record.identity)));
                        pass.unfinished = true;
                        continue;
                    }
                    None => pass.records.push((name, Some(record.identity))),
                }
            }
            let crossing = on_host.map(|record| wants.crossing(&record.names)).transpose()?;
            // A harness replaces a map whole, as agbox does, but keeps its database open.
            let may_write = self.syncer.alone || self.merge.table.is_none();
            match crossing.unwrap_or(Crossing::Never) {
                Crossing::Now | Crossing::Later if is_equal => {}
                Crossing::Never if in_box.is_none() => {
                    pass.records.extend(base.map(|_| (name, None)))
                }
                Crossing::Now if may_write => moves.to_box.push(key),
                Crossing::Never if self.syncer.alone => moves.out_of_box.push(key),
                _ => pass.unfinished = true,
            }
        }
        pass.records.extend(bases.into_keys().map(|gone| (gone, None)));
        pass.added_to_host = moves.to_host.len();
        pass.wrote_box = !moves.to_box.is_empty() || !moves.out_of_box.is_empty();
        Ok(moves)
    }

    fn box_wins(
        &self,
        in_box: &Record,
        on_host: Option<&Record>,
        base: Option<Digest>,
    ) -> Result<bool> {
        let Some(on_host) = on_host else { return Ok(true) };
        Ok(match base == Some(on_host.identity) {
            true => in_box.newness >= on_host.newness,
            false => self.newness(in_box)? > self.newness(on_host)?,
        })
    }

    /// A map's entry is as new as the conversation that it names.
    fn newness(&self, record: &Record) -> Result<Option<f64>> {
        let (None, Some(id)) = (record.newness, &record.names.conversation) else {
            return Ok(record.newness);
        };
        let syncer = self.syncer;
        let unit = syncer.host_conversation(id)?;
        let stamp = unit
            .main(syncer.parts())
            .map(|main| Walker::new(&syncer.host.tree, syncer.parts()).stamp(main));
        Ok(stamp.transpose()?.flatten().map(|stamp| stamp.modified as f64))
    }
}
