//! What a box gets that is not history: rules, skills, settings, the git identity and the login.
//! All of it goes one way, into the box; only a login that is safe to copy comes back, to the profile.

pub mod documents;
mod git;
pub mod login;
mod mirror;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use serde::Deserialize;

pub use self::mirror::{furnish, mirrored_files};
use crate::environment::Environment;
use crate::error::{Hint, refusal};
use crate::files::{create_private_dir, parse_toml, read_text, replace_file};
use crate::state::{BoxHome, FORMAT, check_format, children};

pub const DEFAULT: &str = "default";
const FILE: &str = "profile.toml";
const TEMPLATE: &str = "\
version = 1

# Variables for every box of this profile, such as an API key or a long-lived token.
[env]
";

#[derive(Clone, Debug)]
pub struct Profile {
    pub name: String,
    pub dir: Utf8PathBuf,
    pub variables: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProfileFile {
    version: Option<u32>,
    #[serde(default)]
    env: BTreeMap<String, toml::Value>,
}

impl Profile {
    pub fn open(env: &Environment, name: Option<&str>) -> Result<Self> {
        let mut profile = Self::named(env, name.unwrap_or(DEFAULT))?;
        let Self { name, dir, .. } = &profile;
        let hint = format!("make it with `agbox profile create {name}`");
        ensure!(
            profile.is_default() || dir.is_dir(),
            refusal(format!("there is no profile named `{name}`"), hint)
        );
        let path = profile.file();
        if path.exists() {
            let file: ProfileFile =
                parse_toml(path.as_str(), &read_text(&path)?).hint("correct that line")?;
            check_format(file.version.unwrap_or(FORMAT), &path)?;
            let text = |value: toml::Value| {
                value.as_str().map_or_else(|| value.to_string(), str::to_owned)
            };
            profile.variables =
                file.env.into_iter().map(|(name, value)| (name, text(value))).collect();
        }
        Ok(profile)
    }

    /// The default profile exists without this, which only gives it a file for variables.
    pub fn create(env: &Environment, name: &str) -> Result<Self> {
        let profile = Self::named(env, name)?;
        let hint = format!("its files are in {}", profile.dir);
        ensure!(
            !profile.file().exists(),
            refusal(format!("the profile `{name}` exists already"), hint)
        );
        if !profile.is_default() {
            create_private_dir(&profile.dir.join("home"))?;
        }
        replace_file(&profile.file(), TEMPLATE.as_bytes()).map(|()| profile)
    }

    pub fn names(env: &Environment) -> Result<Vec<String>> {
        let dirs = children(&env.config_dir().join("profiles"))?;
        let named = dirs.iter().filter_map(|dir| dir.file_name()).filter(|name| *name != DEFAULT);
        Ok([DEFAULT].into_iter().chain(named).map(str::to_owned).collect())
    }

    fn named(env: &Environment, name: &str) -> Result<Self> {
        let is_word =
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '-' || c == '_');
        ensure!(
            is_word,
            refusal(
                format!("`{name}` cannot be a profile's name"),
                "use letters, digits, `-` and `_`"
            )
        );
        Ok(Self {
            name: name.to_owned(),
            dir: env.config_dir().join("profiles").join(name),
            variables: BTreeMap::new(),
        })
    }

    pub fn is_default(&self) -> bool {
        self.name == DEFAULT
    }

    pub fn file(&self) -> Utf8PathBuf {
        self.dir.join(FILE)
    }

    /// Where this profile has what the box sees at `place`. The default profile is the user's own
    /// files; a named one is laid out like a box home.
    pub fn source(&self, home: &BoxHome, place: &Utf8Path) -> Result<Utf8PathBuf> {
        if self.is_default() {
            return Ok(place.to_owned());
        }
        let (area, rest) =
            home.locate(place).with_context(|| format!("{place} is outside the box home"))?;
        Ok(self.dir.join(area.strip_prefix(&home.dir)?).join(rest))
    }
}
