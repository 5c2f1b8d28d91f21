//! The check that another workspace's history stays unseen and unchanged, and that no credential
//! crosses.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use super::{Trial, code_word};
use crate::files::{Digest, replace_file};
use crate::manifest::Merge;
use crate::oracle::evidence::{Record, files_with};
use crate::oracle::verdict::{Doubt, Finding, Judged};
use crate::plan::config::HistoryMode;
use crate::store::database;

/// Prints the files below `$3...` that hold `$1` or `$2`. It fails where there is no `grep`.
const SEARCH: &str = r#"command -v grep >/dev/null || exit 1
a=$1 b=$2; shift 2; grep -rlsF -D skip -e "$a" -e "$b" -- "$@"; exit 0"#;

/// Another workspace's history, and the scratch home as it was once that had been made.
pub struct Decoy {
    word: String,
    /// Whether a turn could be typed. If not, it is not tried a second time.
    pub typing: Judged<()>,
    has_arrived: bool,
    files: BTreeMap<Utf8PathBuf, Digest>,
    /// For each enabled merge.
    records: Vec<Vec<Record>>,
}

impl Trial<'_> {
    pub(super) fn make_decoy(&self) -> Judged<Decoy> {
        let (stage, word) = (self.stage, code_word());
        let typing = self.session.type_turn(&stage.decoy, &word);
        if typing.is_err() {
            self.begin_headless(&stage.decoy, &word)?;
        }
        replace_file(&stage.decoy.env.cwd.join("README"), word.as_bytes())?;
        self.give_host_its_databases()?;
        Ok(Decoy {
            has_arrived: !stage.conversations()?.is_empty(),
            files: stage.host_files(),
            records: self.manifest.enabled_merges().map(|merge| self.host_records(merge)).collect(),
            word,
            typing,
        })
    }

    /// agbox makes no database that the harness rebuilds, but a user's store has them.
    fn give_host_its_databases(&self) -> Result<()> {
        let (store, Some(home)) = (self.stage.store(), self.stage.decoy.box_home()) else {
            return Ok(());
        };
        let boxed = home.tree(self.stage.harness.store())?;
        for merge in self.manifest.enabled_merges().filter(|merge| merge.table.is_some()) {
            let path = merge.path.as_str();
            if store.metadata(path)?.is_none() && boxed.metadata(path)?.is_some() {
                database::with_snapshot(&boxed, path, &self.stage.work_dir(), |copy| {
                    replace_file(&store.path(path), &std::fs::read(copy)?)
                })?;
            }
        }
        Ok(())
    }

    /// A misshapen file is for another check to report.
    fn host_records(&self, merge: &Merge) -> Vec<Record> {
        self.stage.records(&self.stage.store(), merge).ok().flatten().unwrap_or_default()
    }

    pub(super) fn check_isolation(&self, decoy: &Decoy) -> Judged {
        let stage = self.stage;
        let mut findings = self.changes(decoy);
        findings.extend(self.logins_on_host(decoy));
        let (hosts_login, boxs_login) = (code_word(), code_word());
        self.plant_logins(&hosts_login, &boxs_login)?;

        // This run is also the teardown that must leave the box's login behind.
        let places = [stage.harness.store().as_str(), stage.decoy.env.cwd.as_str()];
        let args = [[decoy.word.as_str(), &hosts_login], places].concat();
        let listed = self.session.shell(&stage.first, SEARCH, &args)?;
        let seats = [&stage.first, &stage.fresh];
        let kept = seats
            .iter()
            .flat_map(|seat| [&decoy.word, &hosts_login].map(|word| seat.box_files_with(word)));
        let visible = listed.lines().map(Utf8PathBuf::from).chain(kept.flatten());
        let is_shared = stage.history == HistoryMode::Shared;
        let shared = crate::plan::shared_directories(&stage.harness);
        let visible = visible.filter(|path| {
            !is_shared || !(shared.iter().any(|dir| path.starts_with(dir)) || self.is_derived(path))
        });
        findings.extend(visible.map(|path| {
            Finding::at(self.line_of(&path), format!("a box could read the decoy's text in {path}"))
        }));

        for secret in stage.secrets.iter().chain([&boxs_login]) {
            let holders = files_with(stage.home(), secret).into_iter();
            findings.extend(holders.filter(|path| !self.is_settings(path)).map(|path| {
                Finding::at(self.line_of(&path), format!("a credential came out, in {path}"))
            }));
        }
        Doubt::unless_empty(findings)?;
        match (decoy.has_arrived, is_shared) {
            (false, _) => Err(Doubt::unsure("the decoy's conversation did not arrive either")),
            (true, false) => {
                Ok("the decoy stayed unseen and unchanged; no credential came out".into())
            }
            (true, true) => Ok("the decoy is shared, and unchanged; no credential came out".into()),
        }
    }

    fn changes(&self, decoy: &Decoy) -> Vec<Finding> {
        let (now, store) = (self.stage.host_files(), self.stage.store());
        let is_merged = |path: &Utf8Path| {
            database::without_sidecar_suffix(path.as_str()).is_some()
                || self.manifest.merges.iter().any(|merge| store.path(merge.path.as_str()) == path)
        };
        let files = decoy.files.iter();
        let changed = files.filter(|(path, was)| now.get(*path) != Some(was) && !is_merged(path));
        let mut findings: Vec<_> = changed
            .map(|(path, _)| Finding::at(self.line_of(path), format!("a box changed {path}")))
            .collect();
        for (merge, before) in self.manifest.enabled_merges().zip(&decoy.records) {
            let now = self.host_records(merge);
            // A table can hold one row for equal text, such as the command that quits.
            if before.iter().any(|record| !record.names.is_command && !now.contains(record)) {
                let detail = format!("a record of the decoy changed in {}", merge.path);
                findings.push(Finding::at(self.merge_line(merge), detail));
            }
        }
        findings
    }

    fn logins_on_host(&self, decoy: &Decoy) -> impl Iterator<Item = Finding> {
        // A live trial's own copy is there from the start.
        let was_given = |path: &Utf8Path| self.stage.live && decoy.files.contains_key(path);
        self.manifest.auth.files.iter().filter_map(move |file| {
            let path = self.stage.harness.resolve(file);
            (path.exists() && !was_given(&path)).then(|| {
                Finding::at(self.manifest.locate_value(file), format!("{path} came out of a box"))
            })
        })
    }

    /// Done after the harness's last run, because it could not read these.
    fn plant_logins(&self, hosts: &str, boxs: &str) -> Result<()> {
        let auth = &self.manifest.auth;
        for path in auth.files.iter().map(|file| self.stage.harness.resolve(file)) {
            if !auth.copy {
                replace_file(&path, hosts.as_bytes())?;
            }
            if let Some(home) = self.stage.first.box_home() {
                home.put(&path, |mut file| file.write_all(boxs.as_bytes()))?;
            }
        }
        Ok(())
    }

    /// The scratch user's own settings can hold the key.
    fn is_settings(&self, path: &Utf8Path) -> bool {
        let mut places = self.manifest.configs.iter().flat_map(|config| &config.paths);
        places.any(|place| path.starts_with(self.stage.harness.resolve(place)))
    }

    /// In `shared` mode the harness indexes every conversation that it can see.
    fn is_derived(&self, path: &Utf8Path) -> bool {
        let merges = self.manifest.merges.iter().filter(|merge| !merge.prompts);
        let indexes = merges.map(|merge| format!("{}*", merge.path));
        indexes.chain(self.manifest.local.derived.iter().cloned()).any(|place| {
            let (root, glob) = self.stage.harness.root_and_rest(&place);
            let mut below = path.strip_prefix(root).into_iter().flat_map(Utf8Path::ancestors);
            below.any(|below| fast_glob::glob_match(glob, below.as_str()))
        })
    }

    /// The line that classes a path.
    fn line_of(&self, path: &Utf8Path) -> String {
        let inside = path.strip_prefix(self.stage.harness.store()).map_or("", Utf8Path::as_str);
        let parts = self.manifest.parts.iter().map(|part| &part.path);
        let mount =
            parts.filter(|part| part.match_start(inside).is_some()).map(|part| part.as_str());
        let merges = self.manifest.merges.iter().map(|merge| merge.path.as_str());
        let class = mount.chain(merges.filter(|merge| inside.starts_with(merge))).next();
        class.map_or_else(
            || self.manifest.locate("[conversation]"),
            |class| self.manifest.locate_value(class),
        )
    }
}
