//! Fills a scratch home: agbox's settings, the recipe's files, and links to what is only read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use camino::Utf8Path;
use serde_json::Value;

use super::{Seat, Stage};
use crate::engine::{Engine, NetworkMode};
use crate::environment::Environment;
use crate::files::{create_private_dir, found, replace_file};
use crate::manifest::{Setup, fill};
use crate::oracle::mock::Mock;
use crate::plan::Plan;
use crate::plan::config::{Settings, config_file};
use crate::plan::lists::{LISTS, expand};
use crate::profile::{documents, login};

/// Twenty characters, which is as much of a key as a harness keeps to recognise it by.
const MOCK_KEY: &str = "agbox-oracle-mockkey";
/// Shorter values turn up in any text by chance.
const SHORTEST_SECRET: usize = 12;

impl Stage {
    fn setups(&self) -> impl Iterator<Item = &Setup> {
        [&self.recipe.setup].into_iter().chain((!self.live).then_some(&self.recipe.mock))
    }

    /// Through a file, because the variables can be secrets and arguments are public.
    pub(super) fn write_settings(
        &mut self,
        plan: &Plan,
        settings: &Settings,
        engine: &Engine,
        reach: &Reach,
    ) -> Result<()> {
        let logins = &self.harness.manifest.auth.variables;
        let is_asked =
            |name: &str| settings.env.iter().any(|one| one.split('=').next() == Some(name));
        let is_passed = |name: &&String| self.live || (is_asked(name) && !logins.contains(name));
        let passed = plan.secrets.iter().filter(is_passed);
        let mut variables: BTreeMap<_, _> =
            passed.map(|name| (name, plan.spec.env[name].clone())).collect();
        for (name, value) in self.setups().flat_map(|setup| &setup.env) {
            variables.insert(name, filled(value, &reach.url, &self.first));
        }
        let secrets = logins.iter().filter_map(|name| variables.get(name).cloned());
        let secrets = secrets.chain([MOCK_KEY.to_owned()]);
        let secrets = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET).collect();
        let mut table = serde_json::json!({
            "engine": engine.kind(),
            "image": settings.image,
            "history": settings.history,
            "network": reach.mode,
            "allow": reach.allow,
            "mount": settings.mount,
            "env": Vec::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}"))),
            "extensions": settings.extensions,
            "memory": settings.memory.map(|size| format!("{}k", size.0 >> 10)),
            "cpus": settings.cpus,
            "processes": settings.processes,
            "grace": settings.grace,
            "quiet": true,
        });
        table.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        self.secrets = secrets;
        replace_file(&config_file(&self.first.env), toml::to_string(&table)?.as_bytes())
    }

    pub(super) fn write_files(&mut self, plan: &Plan, url: &str, user: &Environment) -> Result<()> {
        let configs = &self.harness.manifest.configs;
        let users_file =
            |place: &str| plan.profile.source(&plan.home, &plan.harness.resolve(place));
        let mut documents = BTreeMap::new();
        for (place, template) in self.setups().flat_map(|setup| &setup.files) {
            let path = self.harness.resolve(place);
            let config = configs.iter().find(|config| config.paths.contains(place));
            let Some(format) = config.and_then(|config| config.format) else {
                replace_file(&path, filled(template, url, &self.first).as_bytes())?;
                continue;
            };
            if !documents.contains_key(place) {
                let own = if self.live { found(std::fs::read(users_file(place)?))? } else { None };
                let own = documents::parse(format, &own.unwrap_or_default());
                documents.insert(place, own.with_context(|| format!("cannot read {place}"))?);
            }
            let document = documents.get_mut(place).context("it was just added")?;
            for seat in [&self.first, &self.decoy] {
                let layer = documents::parse(format, filled(template, url, seat).as_bytes())
                    .with_context(|| self.harness.manifest.locate_key("oracle", place))?;
                documents::carry_over(&Value::Null, &layer, document);
            }
            replace_file(&path, documents::print(format, document)?.as_bytes())?;
        }
        for place in self.recipe.terminal.iter().flat_map(|terminal| &terminal.needs) {
            let source = users_file(place)?;
            match found(std::fs::read(&source)).with_context(|| format!("cannot read {source}"))? {
                Some(content) => replace_file(&self.harness.resolve(place), &content)?,
                None => self.lacking = Some(user.abbreviate(&source)),
            }
        }
        // These are only the logins whose copies refresh independently.
        for (source, place) in login::sources(plan).filter(|_| self.live) {
            let mut files = self.harness.manifest.auth.files.iter();
            let file = files.find(|file| plan.harness.resolve(file) == place);
            if let Some((file, token)) = file.zip(found(std::fs::read(source))?) {
                replace_file(&self.harness.resolve(file), &token)?;
            }
        }
        Ok(())
    }

    /// Links what is only read: manifests, a live run's settings, and programs under the home.
    /// This comes last, so that nothing is written through a link.
    pub(super) fn link_files(&self, plan: &Plan, user: &Environment) -> Result<()> {
        self.harness.roots.named.values().try_for_each(|root| create_private_dir(root))?;
        let mut links = BTreeMap::new();
        links.insert(
            self.first.env.config_dir().join("manifests"),
            self.users_config.join("manifests"),
        );
        let configs = self.harness.manifest.configs.iter().filter(|_| self.live);
        for place in configs.flat_map(|config| &config.paths) {
            let source = plan.profile.source(&plan.home, &plan.harness.resolve(place))?;
            links.insert(self.harness.resolve(place), source);
        }
        let toolchains = LISTS.toolchains.iter();
        let tools = toolchains.flat_map(|tool| expand(&user.absolute(&tool.root), &tool.paths));
        for path in plan.program.iter().flat_map(|program| program.needs.clone()).chain(tools) {
            if let Ok(below) = path.strip_prefix(&user.user.home) {
                links.insert(self.home().join(below), path.clone());
            }
        }
        let mut made = BTreeSet::<&Utf8Path>::new();
        for (link, target) in links.iter().filter(|(_, target)| target.exists()) {
            if !link.exists() && !link.ancestors().any(|above| made.contains(above)) {
                create_private_dir(link.parent().unwrap_or(link))?;
                std::os::unix::fs::symlink(target, link)?;
                made.insert(link);
            }
        }
        Ok(())
    }
}

/// How the boxes get to the model.
pub struct Reach {
    mode: Option<NetworkMode>,
    pub allow: Vec<String>,
    pub url: String,
}

impl Reach {
    pub fn of(mock: Option<&Mock>, settings: &Settings, engine: &Engine) -> Self {
        let mode = settings.network;
        let Some(mock) = mock else {
            return Self { mode, allow: settings.allow.clone(), url: String::new() };
        };
        let (port, url) = (mock.port(), mock.url());
        match mode {
            _ if !engine.runs_host_system() => {
                let url = format!("http://host.docker.internal:{port}");
                Self { mode: None, allow: Vec::new(), url }
            }
            Some(NetworkMode::Host) => Self { mode, allow: Vec::new(), url },
            // No other mode can reach the host's loopback.
            _ => Self { mode: None, allow: vec![format!("localhost:{port}")], url },
        }
    }
}

fn filled(template: &str, url: &str, seat: &Seat) -> String {
    fill(template, &[("url", url), ("key", MOCK_KEY), ("workspace", seat.env.cwd.as_str())])
}
