//! A manifest placed on this machine: its roots resolved from the user's home and variables.

use std::collections::BTreeMap;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::{Manifest, Slugs};
use crate::environment::Environment;
use crate::error::refusal;

pub(super) const STORE: &str = "store";

/// One place where a root can be. The first whose `$VARIABLES` are all set is taken.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum RootCandidate {
    Always(String),
    IfPresent { if_present: String },
}

/// How the harness reads a variable of its roots, where that is not just by its name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RootVariable {
    /// Read when the variable is not defined at all.
    pub fallback: Option<String>,
    /// Values that count as none.
    #[serde(default)]
    pub unset: Vec<String>,
}

/// Where a harness keeps its files. Stored with a box home, so that recovery finds the same store
/// whatever the variables are by then.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    pub home: Utf8PathBuf,
    pub named: BTreeMap<String, Utf8PathBuf>,
    /// The variables that moved a root, which the box needs too.
    pub moved_by: BTreeMap<String, String>,
    pub slugs: Slugs,
}

#[derive(Clone, Debug)]
pub struct Harness {
    pub manifest: Manifest,
    pub roots: Roots,
}

impl Harness {
    pub fn place(manifest: Manifest, env: &Environment) -> Result<Self> {
        let resolved = |path: &Utf8Path| path.canonicalize_utf8().unwrap_or(path.to_owned());
        let temp = env.absolute(env.var("TMPDIR").unwrap_or("/tmp"));
        let mut roots = Roots {
            home: env.user.home.clone(),
            named: BTreeMap::new(),
            moved_by: BTreeMap::new(),
            slugs: Slugs { home: resolved(&env.user.home), temp: resolved(&temp) },
        };
        for (name, candidates) in &manifest.roots {
            let Some((path, variables)) =
                candidates.iter().find_map(|one| one.expand(&manifest, env))
            else {
                let headline = format!("{}: no path for root `{name}`", manifest.locate("[roots]"));
                return Err(refusal(headline, "end its list with a path that needs no variable"));
            };
            roots.named.insert(name.clone(), path);
            roots.moved_by.extend(variables);
        }
        Ok(Self { manifest, roots })
    }

    pub fn name(&self) -> &str {
        &self.manifest.name
    }

    pub fn store(&self) -> &Utf8Path {
        &self.roots.named[STORE]
    }

    /// The host's spelling of a manifest path: `~/...`, `{root}/...`, or one inside the store.
    pub fn resolve(&self, place: &str) -> Utf8PathBuf {
        let (root, rest) = self.root_and_rest(place);
        root.join(rest)
    }

    pub fn root_and_rest<'a>(&self, place: &'a str) -> (&Utf8Path, &'a str) {
        match split_place(place) {
            ("~", rest) => (&self.roots.home, rest),
            (root, rest) => (&self.roots.named[root], rest),
        }
    }
}

/// The root that a manifest path starts from, and the rest of it.
pub(super) fn split_place(place: &str) -> (&str, &str) {
    let named = || place.strip_prefix('{')?.split_once("}/");
    place.strip_prefix("~/").map(|rest| ("~", rest)).or_else(named).unwrap_or((STORE, place))
}

impl RootCandidate {
    pub(super) fn template(&self) -> &str {
        let (Self::Always(template) | Self::IfPresent { if_present: template }) = self;
        template
    }

    fn expand(
        &self,
        manifest: &Manifest,
        env: &Environment,
    ) -> Option<(Utf8PathBuf, BTreeMap<String, String>)> {
        let mut variables = BTreeMap::new();
        let mut names = Vec::new();
        for name in self.template().split('/') {
            let Some(variable) = name.strip_prefix('$') else {
                names.push(name);
                continue;
            };
            let rules = manifest.variables.get(variable);
            let fallback = rules.and_then(|rules| rules.fallback.as_deref());
            let source = fallback.filter(|_| !env.vars.contains_key(variable)).unwrap_or(variable);
            let is_set = |value: &&str| {
                rules.is_none_or(|rules| rules.unset.iter().all(|unset| unset != value))
            };
            let value = env.var(source).filter(is_set)?;
            names.push(value);
            variables.insert(variable.to_owned(), value.to_owned());
        }
        let path = env.absolute(&names.join("/"));
        (matches!(self, Self::Always(_)) || path.exists()).then_some((path, variables))
    }
}
