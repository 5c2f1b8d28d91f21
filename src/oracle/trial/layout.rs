//! The check that the manifest classes every path, and describes every merged file.

use anyhow::Result;

use super::Trial;
use crate::error::one_line;
use crate::oracle::verdict::{Doubt, Finding, Judged};
use crate::plan::lists::LISTS;
use crate::state::BoxHome;
use crate::store::Listing;
use crate::sync::{Classes, Ledger};

impl Trial<'_> {
    pub(super) fn check_layout(&self) -> Judged {
        let stage = self.stage;
        let mut findings = Vec::new();
        for home in
            [&stage.first, &stage.fresh, &stage.decoy].iter().filter_map(|seat| seat.box_home())
        {
            findings.extend(self.unclassified(&home)?);
            findings.extend(self.misshapen(&home)?);
        }
        Doubt::unless_empty(findings)?;
        Ok("every path is classed, and every merged file has its shape".to_owned())
    }

    fn unclassified(&self, home: &BoxHome) -> Result<Vec<Finding>> {
        let (harness, parts) = (&self.stage.harness, &self.manifest.parts);
        let mut classes = Classes::all(harness);
        LISTS.disposable.iter().for_each(|glob| classes.add_glob(self.stage.home(), glob));
        let local = self.manifest.locate("[local]");
        let mut findings: Vec<_> = (classes.outside(home, self.stage.home()).iter())
            .map(|path| Finding::at(local.clone(), format!("{path} has no class")))
            .collect();
        // In `shared` mode the mounted directories are the host's.
        for tree in [home.tree(harness.store())?, self.stage.store()] {
            for stray in Listing::read(&tree, parts, |_| true)?.strays {
                let beside =
                    parts.iter().find(|part| stray.split('/').next() == Some(part.path.top()));
                let line = self.manifest.locate_value(beside.map_or("", |part| part.path.as_str()));
                let path = harness.store().join(&stray);
                findings.push(Finding::at(line, format!("{path} fits no [[mount]]")));
            }
        }
        Ok(findings)
    }

    fn misshapen(&self, home: &BoxHome) -> Result<Vec<Finding>> {
        let (tree, ledger) = (home.tree(self.stage.harness.store())?, Ledger::load(&home.dir)?);
        let faults = self.manifest.enabled_merges().filter_map(|merge| {
            let path = merge.path.as_str();
            let held = || ledger.held.iter().find(|(key, _)| key.starts_with(path));
            let fault = self.stage.records(&tree, merge).err().map(|error| one_line(&error));
            let fault = fault.or_else(|| Some(held()?.1.reason.clone()))?;
            Some(Finding::at(self.merge_line(merge), format!("{path}: {fault}")))
        });
        Ok(faults.collect())
    }
}
