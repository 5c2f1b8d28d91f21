//! What a command is about, before there is a plan for a box.

use anyhow::Result;
use camino::Utf8PathBuf;

use super::config::Settings;
use super::lists;
use super::workspace::Workspace;
use crate::environment::Environment;
use crate::manifest::{Harness, Library};

const LINKABLE_CONFIG: [&str; 4] = ["*", "manifests/*", "profiles/*", "profiles/*/profile.toml"];

/// The harness, workspace and settings that a command is about.
pub struct Subject {
    pub harness: Harness,
    pub workspace: Workspace,
    pub settings: Settings,
}

impl Subject {
    pub fn resolve(harness: Option<&str>, flags: Settings, env: &Environment) -> Result<Self> {
        let workspace = Workspace::find(env)?;
        let settings = flags.resolve(env, &workspace)?;
        let harness = Library::open(env)?.harness(harness.or(settings.harness.as_deref()), env)?;
        Ok(Self { harness, workspace, settings })
    }

    /// The directories that no box may have, with what each is. Fails if the workspace is one.
    pub fn check_workspace(&self, env: &Environment) -> Result<Vec<(Utf8PathBuf, String)>> {
        let own = [
            (env.state_dir(), "agbox's state"),
            (env.config_dir(), "agbox's config"),
            (env.cache_dir(), "agbox's cache"),
        ];
        let mut private: Vec<_> = own.map(|(dir, what)| (dir, what.to_owned())).into();
        // A box that could edit what a link here leads to could widen what the next box gets.
        let linked = lists::expand(&env.config_dir(), &LINKABLE_CONFIG.map(str::to_owned));
        private.extend(
            linked
                .into_iter()
                .filter(|path| path.is_symlink())
                .map(|path| (path, "agbox's config".to_owned())),
        );
        let library = Library::open(env)?;
        let others = library
            .names()
            .filter(|name| *name != self.harness.name())
            .filter_map(|name| library.harness(Some(name), env).ok());
        let store = |harness: &Harness| {
            (harness.store().to_owned(), format!("the store of {}", harness.name()))
        };
        private.push(store(&self.harness));
        private.extend(others.map(|harness| store(&harness)));
        self.workspace.check(env, &private).map(|()| private)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::config::config_file;
    use crate::testing::{scratch, write};

    #[test]
    fn a_workspace_that_holds_the_linked_config_file_is_refused() {
        let home = scratch();
        let env = Environment::for_test(&home.path, &home.path.join("dotfiles"));
        write(&env.cwd.join("agbox.toml"), "");
        let check = || Subject::resolve(None, Settings::default(), &env)?.check_workspace(&env);
        assert!(check().is_ok());
        std::fs::create_dir_all(env.config_dir()).unwrap();
        std::os::unix::fs::symlink(env.cwd.join("agbox.toml"), config_file(&env)).unwrap();
        assert!(check().is_err());
    }
}
