//! Mirrors a profile's files into a box home. A file is written when its source has changed since
//! the last launch, so what the user changes inside the box stays until then.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use cap_fs_ext::DirExt;
use cap_std::fs::Dir;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::documents::{self, Filter};
use super::{git, login};
use crate::environment::Environment;
use crate::error::one_line;
use crate::files::{Stamp, copy, private_file, split, stamp_in};
use crate::manifest::{Config, ConfigFormat};
use crate::plan::Plan;
use crate::state::{BoxHome, read_record, to_record};

const MEMORY_FILE: &str = "mirror.json";
const MAX_FILES: usize = 20_000;
const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 24;

/// What the last launch mirrored, by the path that the box sees.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Memory {
    files: IndexMap<Utf8PathBuf, Stamp>,
    documents: BTreeMap<Utf8PathBuf, Document>,
    #[serde(default)]
    git: git::Answers,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Document {
    /// Of the source, the manifest's rules and the user's choice of extensions.
    inputs: crate::files::Digest,
    content: Value,
}

/// What the user should hear, once.
#[derive(Default)]
pub struct Furnished {
    pub left_out: Vec<String>,
    pub warnings: Vec<String>,
}

struct Mirror<'a> {
    plan: &'a Plan,
    env: &'a Environment,
    before: Memory,
    now: Memory,
    told: Furnished,
}

/// A file that cannot be mirrored is a warning: the box starts without it.
pub fn furnish(plan: &Plan, env: &Environment) -> Result<Furnished> {
    let (harness, memory_file) = (&plan.harness, plan.home.dir.join(MEMORY_FILE));
    let before = read_record(&memory_file).ok().flatten().unwrap_or_default();
    let mut mirror =
        Mirror { plan, env, before, now: Memory::default(), told: Furnished::default() };
    for config in &harness.manifest.configs {
        for place in config.paths.iter().map(|path| harness.resolve(path)) {
            mirror.attempt(&place, |mirror| mirror.config(config, &place));
        }
    }
    for (source, place) in login::sources(plan) {
        mirror.attempt(&place, |mirror| mirror.top(&source, &place, false));
    }
    let place = env.user.home.join(".config/git/config");
    mirror.attempt(&place, |mirror| mirror.git(&place));
    for seed in harness.manifest.seeds.iter().filter(|seed| !seed.is_system_file()) {
        let place = harness.resolve(&seed.path);
        mirror.attempt(&place, |mirror| mirror.seed(&place, &seed.content));
    }
    let gone: Vec<_> = mirror
        .before
        .files
        .keys()
        .filter(|place| !mirror.now.files.contains_key(*place))
        .cloned()
        .collect();
    for place in gone {
        mirror.attempt(&place, |_| plan.home.remove(&place));
    }
    if mirror.now != mirror.before {
        // Not synced: losing it only means mirroring again.
        private_file().truncate(true).open(&memory_file)?.write_all(&to_record(&mirror.now)?)?;
    }
    Ok(mirror.told)
}

/// The files in a box home that are still as they were mirrored, and the keyed settings.
pub fn mirrored_files(home: &BoxHome) -> Vec<Utf8PathBuf> {
    let memory: Memory =
        read_record(&home.dir.join(MEMORY_FILE)).ok().flatten().unwrap_or_default();
    let untouched =
        memory.files.into_iter().filter(|(place, stamp)| home.stamp(place) == Some(*stamp));
    untouched.map(|(place, _)| place).chain(memory.documents.into_keys()).collect()
}

impl Mirror<'_> {
    fn attempt(&mut self, place: &Utf8Path, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = step(self) {
            self.told.warnings.push(format!(
                "the box does not get {}: {}",
                self.env.abbreviate(place),
                one_line(&error)
            ));
        }
    }

    fn config(&mut self, config: &Config, place: &Utf8Path) -> Result<()> {
        let source = self.plan.profile.source(&self.plan.home, place)?;
        match config.format {
            _ if config.opt_in && !self.plan.extensions => {
                self.told.left_out.extend(source.exists().then(|| self.env.abbreviate(&source)));
                Ok(())
            }
            Some(format) => self.document(config, format, &source, place),
            None => self.top(&source, place, true),
        }
    }

    /// Follows the user's links, but for one that a box can have planted.
    fn follow(&self, source: &Utf8Path) -> Result<Option<Utf8PathBuf>> {
        if !source.exists() {
            return Ok(None);
        }
        let real = self.plan.home.identity.workspace.resolve_trusted(source);
        real.map(Some).context("a link in the workspace leads out of it")
    }

    fn top(&mut self, source: &Utf8Path, place: &Utf8Path, keeps_mode: bool) -> Result<()> {
        let Some(source) = self.follow(source)? else { return Ok(()) };
        let parent = self.plan.home.tree(split(place.as_str()).0.into())?.dir("").ok();
        self.tree(&source, (parent.as_ref(), place), 0, keeps_mode)
    }

    /// `parent` is the box's directory that holds `place`, if it has one yet.
    fn tree(
        &mut self,
        source: &Utf8Path,
        (parent, place): (Option<&Dir>, &Utf8Path),
        depth: usize,
        keeps_mode: bool,
    ) -> Result<()> {
        let name = split(place.as_str()).1;
        let metadata = source.metadata()?;
        if metadata.is_dir() {
            ensure!(depth < MAX_DEPTH, "it is more than {MAX_DEPTH} directories deep");
            let dir = parent.and_then(|parent| parent.open_dir_nofollow(name).ok());
            for entry in
                source.read_dir_utf8()?.flatten().filter(|entry| entry.file_name() != ".git")
            {
                ensure!(self.now.files.len() < MAX_FILES, "a profile can have {MAX_FILES} files");
                let place = place.join(entry.file_name());
                self.attempt(&place, |mirror| {
                    let child = match entry.file_type()?.is_symlink() {
                        // A link to a directory above it would never end.
                        true => {
                            mirror.follow(entry.path())?.filter(|real| !source.starts_with(real))
                        }
                        false => Some(entry.into_path()),
                    };
                    child.map_or(Ok(()), |child| {
                        mirror.tree(&child, (dir.as_ref(), &place), depth + 1, keeps_mode)
                    })
                });
            }
        } else if metadata.is_file() {
            ensure!(metadata.len() <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
            let stamp = Stamp::of(&metadata);
            let is_there =
                || parent.is_some_and(|parent| matches!(stamp_in(parent, name), Ok(Some(_))));
            if self.before.files.get(place) != Some(&stamp) || !is_there() {
                let executable = if keeps_mode { metadata.permissions().mode() & 0o100 } else { 0 };
                self.plan.home.put(place, |file| {
                    copy(&std::fs::File::open(source)?, file)?;
                    file.set_permissions(PermissionsExt::from_mode(0o600 | executable))?;
                    file.set_modified(stamp.time())
                })?;
            }
            self.now.files.insert(place.to_owned(), stamp);
        }
        Ok(())
    }

    fn document(
        &mut self,
        config: &Config,
        format: ConfigFormat,
        source: &Utf8Path,
        place: &Utf8Path,
    ) -> Result<()> {
        let (home, source) = (&self.plan.home, self.follow(source)?);
        let stamp =
            source.as_ref().map(|source| source.metadata()).transpose()?.as_ref().map(Stamp::of);
        let inputs = crate::files::Digest::of(
            format!("{stamp:?} {config:?} {}", self.plan.extensions).as_bytes(),
        );
        // Kept through a failure too, so that the next good version is compared with the last.
        let before = self.before.documents.get(place).cloned();
        self.now.documents.extend(before.clone().map(|before| (place.to_owned(), before)));
        let before = before.filter(|_| home.stamp(place).is_some());
        if before.as_ref().is_some_and(|before| before.inputs == inputs)
            || (source.is_none() && config.set.is_none() && before.is_none())
        {
            return Ok(());
        }
        ensure!(
            stamp.is_none_or(|stamp| stamp.size <= MAX_FILE_BYTES),
            "it is over {} MiB",
            MAX_FILE_BYTES >> 20
        );
        let mut content =
            documents::parse(format, &source.map(std::fs::read).transpose()?.unwrap_or_default())?;
        let filter = Filter {
            config,
            workspace: &home.identity.workspace,
            home: &self.env.user.home,
            extensions: self.plan.extensions,
        };
        let shown = self.env.abbreviate(place);
        self.told.left_out.extend(
            filter.apply(&mut content).into_iter().map(|what| format!("{what} in {shown}")),
        );
        if let Some(forced) = &config.set {
            documents::carry_over(
                &Value::Null,
                &documents::parse(format, forced.as_bytes())?,
                &mut content,
            );
        }
        let in_box = home.read(place, MAX_FILE_BYTES).unwrap_or_default();
        let mut in_box =
            documents::parse(format, &in_box).or_else(|_| documents::parse(format, b""))?;
        documents::carry_over(
            &before.map_or(Value::Null, |before| before.content),
            &content,
            &mut in_box,
        );
        let text = documents::print(format, &in_box)?;
        home.put(place, |mut file| file.write_all(text.as_bytes()))?;
        self.now.documents.insert(place.to_owned(), Document { inputs, content });
        Ok(())
    }

    /// The settings go where git looks second, which leaves `~/.gitconfig` to the box's own.
    fn git(&mut self, place: &Utf8Path) -> Result<()> {
        let home = &self.plan.home;
        let own_file = self.plan.profile.source(home, &self.env.user.home.join(".gitconfig"))?;
        let own_file =
            Some(own_file).filter(|file| !self.plan.profile.is_default() && file.exists());
        let settings = git::Settings::read(
            self.env,
            &home.identity.workspace,
            own_file.as_deref(),
            &self.before.git,
        )?;
        self.now.git = settings.answers.clone();
        if home.read(place, MAX_FILE_BYTES).unwrap_or_default() != settings.text.as_bytes() {
            home.put(place, |mut file| file.write_all(settings.text.as_bytes()))?;
            self.seed(&self.env.user.home.join(".gitconfig"), "")?;
        }
        self.top(&settings.ignore_file, &place.with_file_name("ignore"), false)
    }

    fn seed(&self, place: &Utf8Path, content: &str) -> Result<()> {
        match self.plan.home.stamp(place) {
            Some(_) => Ok(()),
            None => self.plan.home.put(place, |mut file| file.write_all(content.as_bytes())),
        }
    }
}
