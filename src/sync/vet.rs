//! The checks that a box's files must pass before they are published.

use anyhow::{Result, bail, ensure};
use camino::Utf8Path;

use super::Syncer;
use super::hold::Refusal;
use super::ledger::HoldKind;
use super::ownership::Standing;
use super::transfer::Staged;
use crate::error::one_line;
use crate::files::{Tree, split};
use crate::manifest::PartKind;
use crate::store::{Claim, Unit, claim_in_database, database, read_claim};

fn refuse<T>(reason: String) -> Result<T> {
    bail!(Refusal::new(HoldKind::Refused, reason))
}

/// What a staged file's content shows.
#[derive(Default)]
pub struct Findings {
    /// For a main file.
    claim: Option<Claim>,
    damage: Option<String>,
    /// A harness that was killed before its first commit leaves a database with nothing in it.
    pub is_blank: bool,
}

/// No choice of the user's puts a database on the host that its harness cannot open.
pub fn vet_integrity(findings: &[Findings]) -> Result<()> {
    findings.iter().find_map(|found| found.damage.clone()).map_or(Ok(()), refuse)
}

impl Syncer<'_> {
    pub(super) fn examine(&self, file: &Staged<'_>) -> Findings {
        let mut found =
            Findings { claim: file.part.main.then(Claim::default), ..Findings::default() };
        if file.part.kind != PartKind::Sqlite {
            return Findings { claim: found.claim.map(|_| self.claim_of(file)), ..found };
        }
        let checked = database::open_immutable(&file.copy).and_then(|connection| {
            if let Some(claim) = &mut found.claim {
                *claim = claim_in_database(self.harness, &connection).unwrap_or_default();
            }
            found.is_blank = file.replaces.is_none() && database::is_blank(&connection);
            // SQLite reads an empty file as a sound database with no tables.
            ensure!(file.stamp.size > 0 || found.is_blank, "it is empty");
            database::check_integrity(&connection)
        });
        let damage =
            |error| format!("{} fails its integrity check: {}", file.path, one_line(&error));
        Findings { damage: checked.err().map(damage), ..found }
    }

    /// Refuses a name that the host already uses for another workspace's history.
    pub(super) fn vet_name(&self, key: &str, on_host: &Unit) -> Result<()> {
        let Some(item) = on_host.items.first().filter(|_| !self.ledger.units.contains_key(key))
        else {
            return Ok(());
        };
        let is_free = match Unit::is_conversation(key) {
            true => self.standing(key)? != Standing::Foreign,
            // A side file is named after its content, which is compared next.
            false => {
                self.parts()[item.part].reference.is_some() || self.is_own_repository_item(item)?
            }
        };
        if is_free {
            Ok(())
        } else {
            refuse("another workspace uses that name on the host".to_owned())
        }
    }

    /// Refuses what would show up in another workspace, and returns what the conversation claims.
    pub(super) fn vet_owner(
        &self,
        key: &str,
        files: &[Staged<'_>],
        findings: &[Findings],
        on_host: &Unit,
    ) -> Result<Option<Claim>> {
        let mut claims = Vec::new();
        for claim in findings.iter().filter_map(|found| found.claim.clone()) {
            let lent = |id: &str| self.ledger.lent.get(id).and_then(Option::as_ref);
            let lenders = [lent(key), claim.parent.as_deref().and_then(lent)];
            if let Some(dir) = claim
                .workspace
                .as_ref()
                .filter(|dir| !self.workspace().contains(dir) && !lenders.contains(&Some(dir)))
            {
                return refuse(format!("it names another workspace, {dir}"));
            }
            if let Some(parent) = claim.parent.as_deref().filter(|parent| *parent != key)
                && self.standing(parent)? == Standing::Foreign
                && self.host_claim(on_host).parent.as_deref() != Some(parent)
            {
                return refuse(format!("its parent {parent} belongs to another workspace"));
            }
            claims.push(claim);
        }
        let claim = claims.into_iter().max_by_key(|claim| claim.workspace.is_some());
        for file in files.iter().filter(|file| file.replaces.is_none()) {
            self.vet_slug(
                file,
                claim.as_ref().and_then(|claim| claim.workspace.as_deref()),
                on_host,
            )?;
        }
        Ok(claim)
    }

    /// A harness lists a directory's conversations by slug, whatever they say of themselves.
    fn vet_slug(&self, file: &Staged<'_>, named: Option<&Utf8Path>, on_host: &Unit) -> Result<()> {
        let Some(slug) = file.part.path.match_start(&file.path).and_then(|found| found.slug) else {
            return Ok(());
        };
        let workspace = self.workspace();
        let mut expected = [&workspace.resolved, &workspace.repository]
            .map(|dir| dir.as_path())
            .into_iter()
            .chain(named);
        let is_used = |item: &crate::store::Item| {
            self.parts()[item.part]
                .path
                .match_start(&item.path)
                .is_some_and(|found| found.slug == Some(slug))
        };
        if expected.any(|dir| self.slug_of(dir).as_deref() == Some(slug))
            || on_host.items.iter().any(is_used)
        {
            return Ok(());
        }
        let root = self.slug_of(&workspace.resolved).unwrap_or_default();
        if slug.starts_with(root.trim_end_matches('-')) && !self.is_slug_contested(slug)? {
            return Ok(());
        }
        refuse(format!("{} is filed under another workspace", file.path))
    }

    /// Holds what would take something away from the host's version.
    pub(super) fn vet_content(
        &self,
        files: &[Staged<'_>],
        claim: Option<&Claim>,
        on_host: &Unit,
    ) -> Result<()> {
        let damaged = |reason: String| bail!(Refusal::new(HoldKind::Damaged, reason));
        for file in files {
            if file.part.append_only && file.replaces.is_some() && !file.extends {
                return damaged(format!(
                    "{} was rewritten, and the harness only appends to it",
                    file.path
                ));
            }
        }
        let Some(claim) = claim else { return Ok(()) };
        let is_ours = |dir: &Utf8Path| self.workspace().contains(dir);
        match (self.host_claim(on_host).workspace, &claim.workspace) {
            (Some(_), None) => damaged("it no longer names its workspace".to_owned()),
            (Some(old), Some(new)) if old != *new && !(is_ours(&old) && is_ours(new)) => {
                damaged(format!("it now names {new} as its workspace, and the host's names {old}"))
            }
            _ => Ok(()),
        }
    }

    fn claim_of(&self, file: &Staged<'_>) -> Claim {
        let (dir, name) = split(file.copy.as_str());
        let tree = Tree::untrusted(dir.into(), "");
        read_claim(self.harness, file.part.kind, &tree, name, &self.work_dir()).unwrap_or_default()
    }

    fn host_claim(&self, on_host: &Unit) -> Claim {
        on_host.claim(self.harness, &self.host.tree, &self.work_dir())
    }
}
