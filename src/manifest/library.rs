//! Finds manifests: the built-in ones, and the user's, which replace or add to them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use camino::Utf8PathBuf;

use super::{Harness, Manifest, Source, check};
use crate::environment::Environment;
use crate::error::{Hint, refusal};
use crate::files::{parse_toml, read_text};

include!(concat!(env!("OUT_DIR"), "/built_in_manifests.rs"));

struct BuiltIn {
    name: &'static str,
    text: &'static str,
    json: &'static str,
}

enum Origin {
    BuiltIn(&'static BuiltIn),
    File(Utf8PathBuf),
}

/// Manifests by name. Each is parsed by itself, so a broken one blocks no other.
pub struct Library {
    origins: BTreeMap<String, Origin>,
    user_dir: Utf8PathBuf,
}

impl Library {
    pub fn open(env: &Environment) -> Result<Self> {
        let built_in = BUILT_IN.iter().map(|one| (one.name.to_owned(), Origin::BuiltIn(one)));
        let mut origins: BTreeMap<_, _> = built_in.collect();
        let user_dir = env.config_dir().join("manifests");
        if user_dir.exists() {
            for entry in
                user_dir.read_dir_utf8().with_context(|| format!("cannot list {user_dir}"))?
            {
                let path = entry?.into_path();
                let name = path.file_name().and_then(|name| name.strip_suffix(".toml"));
                if let Some(name) = name.filter(|name| !name.starts_with('.')) {
                    origins.insert(name.to_owned(), Origin::File(path.clone()));
                }
            }
        }
        Ok(Self { origins, user_dir })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.origins.keys().map(String::as_str)
    }

    /// The manifest with this name or alias, or the default one.
    pub fn find(&self, wanted: Option<&str>) -> Result<Manifest> {
        if let Some(name) = wanted.filter(|name| self.origins.contains_key(*name)) {
            return self.load(name);
        }
        let mut broken = None;
        for name in self.names() {
            match (self.load(name), wanted) {
                (Ok(manifest), None) if manifest.default => return Ok(manifest),
                (Ok(manifest), Some(alias))
                    if manifest.aliases.iter().any(|known| known == alias) =>
                {
                    return Ok(manifest);
                }
                (Ok(_), _) => {}
                (Err(error), _) => broken = broken.or(Some(error)),
            }
        }
        let names = self.names().collect::<Vec<_>>().join(", ");
        let headline = match wanted {
            Some(name) => format!("there is no harness named `{name}`"),
            None => "no manifest is marked as the default".to_owned(),
        };
        let hint = format!(
            "name one of {names}, or add a manifest to {}; other words go after `--`",
            self.user_dir
        );
        Err(broken.unwrap_or_else(|| refusal(headline, hint)))
    }

    pub fn harness(&self, wanted: Option<&str>, env: &Environment) -> Result<Harness> {
        Harness::place(self.find(wanted)?, env)
    }

    fn load(&self, name: &str) -> Result<Manifest> {
        match &self.origins[name] {
            Origin::File(path) => Manifest::read(path),
            Origin::BuiltIn(built_in) => built_in.load(),
        }
    }
}

impl BuiltIn {
    /// A test has checked it, and that its JSON says what its text does.
    fn load(&self) -> Result<Manifest> {
        let file = format!("manifests/{}.toml", self.name);
        let source = Source { file, text: self.text.to_owned(), built_in: true };
        Ok(Manifest { name: self.name.to_owned(), source, ..serde_json::from_str(self.json)? })
    }
}

impl Manifest {
    pub fn read(path: &camino::Utf8Path) -> Result<Self> {
        let source = Source { file: path.to_string(), text: read_text(path)?, built_in: false };
        Self::parse(path.file_stem().unwrap_or_default(), source)
    }

    pub fn parse(name: &str, source: Source) -> Result<Self> {
        let checked = parse_toml(&source.file, &source.text).and_then(|manifest| {
            let manifest = Self { name: name.to_owned(), source, ..manifest };
            check::check(&manifest).map(|()| manifest)
        });
        checked.hint("correct the manifest; `agbox manifest check` tests it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_manifest_is_sound_and_is_its_text() {
        for built_in in BUILT_IN {
            let loaded = built_in.load().unwrap();
            let parsed = Manifest::parse(built_in.name, loaded.source.clone()).unwrap();
            assert_eq!(format!("{loaded:?}"), format!("{parsed:?}"));
        }
    }
}
