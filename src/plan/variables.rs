//! The box's environment: a fixed list from the host, the manifest's, the profile's and the user's.

use std::collections::BTreeMap;

use anyhow::Result;
use camino::Utf8Path;

use super::lists::{LISTS, matches_any};
use super::mounts::Mounts;
use crate::environment::Environment;
use crate::error::refusal;
use crate::manifest::Harness;
use crate::profile::Profile;

const SYSTEM_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

pub type Variables = BTreeMap<String, String>;

/// Values that are safe to print.
pub fn public(env: &Environment, harness: &Harness, mounts: &mut Mounts<'_>) -> Variables {
    let forwarded = env.vars.iter().filter(|(name, _)| matches_any(&LISTS.variables, name));
    let mut variables: Variables =
        forwarded.map(|(name, value)| (name.clone(), value.clone())).collect();
    for name in &LISTS.certificates {
        let path = env.var(name).map(|path| env.absolute(path)).filter(|path| mounts.show(path));
        variables.extend(path.map(|path| (name.clone(), path.into_string())));
    }
    variables.extend(["USER", "LOGNAME"].map(|name| (name.to_owned(), env.user.name.clone())));
    variables.extend(harness.roots.moved_by.clone());
    variables.extend(harness.manifest.program.env.clone());
    variables
}

/// Values that may be secrets. A named profile has its own login, so it gets none of the host's.
pub fn secret(
    env: &Environment,
    harness: &Harness,
    profile: &Profile,
    asked: &[String],
) -> Result<Variables> {
    let manifest = &harness.manifest;
    let logins = manifest.auth.variables.iter().filter(|_| profile.is_default());
    let from_host = |name: &String| Some((name.clone(), env.var(name)?.to_owned()));
    let mut variables: Variables =
        manifest.program.forward.iter().chain(logins).filter_map(from_host).collect();
    variables.extend(profile.variables.clone());
    for setting in asked {
        let (name, value) = setting
            .split_once('=')
            .map_or((setting.as_str(), None), |(name, value)| (name, Some(value)));
        if name.is_empty() {
            return Err(refusal("an `env` setting has no name", "write NAME or NAME=VALUE"));
        }
        let value = value.or_else(|| env.vars.get(name).map(String::as_str));
        variables.extend(value.map(|value| (name.to_owned(), value.to_owned())));
    }
    Ok(variables)
}

/// The user's `PATH` without the directories that the box does not have.
pub fn path(env: &Environment, mounts: &Mounts<'_>, first: &Utf8Path) -> String {
    let is_shown = |dir: &&str| dir.starts_with('/') && mounts.shows(Utf8Path::new(dir));
    let users = env.var("PATH").unwrap_or_default().split(':').filter(is_shown);
    let dirs: indexmap::IndexSet<&str> =
        [first.as_str()].into_iter().chain(users).chain(SYSTEM_PATH).collect();
    dirs.into_iter().collect::<Vec<_>>().join(":")
}

pub fn shell(env: &Environment, mounts: &Mounts<'_>) -> String {
    let works = |shell: &&str| mounts.shows(Utf8Path::new(shell)) && Utf8Path::new(shell).is_file();
    env.var("SHELL").into_iter().chain(["/bin/bash"]).find(works).unwrap_or("/bin/sh").to_owned()
}
