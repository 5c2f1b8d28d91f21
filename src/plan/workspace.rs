//! The directory that a box gets, and which paths in history belong to it.

use std::borrow::Cow;

use anyhow::{Context, Result};
use camino::{Utf8Component, Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::repository::Repository;
use crate::environment::Environment;
use crate::error::refusal;

const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workspace {
    /// As the user's shell spells it.
    pub logical: Utf8PathBuf,
    pub resolved: Utf8PathBuf,
    /// The main work tree, which differs from `resolved` in a linked worktree.
    pub repository: Utf8PathBuf,
    /// A link from outside to a directory inside, when the user came in by one, and its target.
    pub shortcut: Option<(Utf8PathBuf, Utf8PathBuf)>,
}

impl Workspace {
    /// The git work tree around the current directory, else that directory.
    pub fn find(env: &Environment) -> Result<Self> {
        let cwd =
            env.cwd.canonicalize_utf8().with_context(|| format!("cannot resolve {}", env.cwd))?;
        let home = resolve(&env.user.home);
        // A dotfiles repository at `~` is not the project of every directory below it.
        let mut candidates = cwd.ancestors().take_while(|dir| !home.starts_with(dir));
        let resolved = candidates.find(|dir| is_work_tree(dir)).unwrap_or(&cwd).to_owned();
        let logical = env.cwd.ancestors().find(|dir| resolve(dir) == resolved);
        let inside = |dir: &Utf8Path| {
            Some((dir.to_owned(), resolve(dir))).filter(|(_, target)| target.starts_with(&resolved))
        };
        let shortcut = env.cwd.ancestors().filter(|_| logical.is_none()).map_while(inside).last();
        let logical = logical.unwrap_or(&resolved).to_owned();
        let repository = Repository::at(&resolved).and_then(|git| git.main_work_tree());
        Ok(Self { logical, repository: repository.unwrap_or(resolved.clone()), resolved, shortcut })
    }

    /// Refuses a workspace that would give a box the home, or one of the `private` directories.
    pub fn check(&self, env: &Environment, private: &[(Utf8PathBuf, String)]) -> Result<()> {
        let overlaps = |dir: &Utf8Path| {
            let dir = resolve(dir);
            dir.starts_with(&self.resolved) || self.resolved.starts_with(dir)
        };
        let reason = if self.resolved == "/" {
            "it is the whole file system".to_owned()
        } else if resolve(&env.user.home) == self.resolved {
            "it is your home directory".to_owned()
        } else if resolve(&env.user.home).starts_with(&self.resolved)
            || self.contains(&env.user.home)
        {
            "it contains your home directory".to_owned()
        } else if let Some((dir, what)) =
            private.iter().find(|(dir, _)| overlaps(dir) || self.contains(dir))
        {
            format!("it overlaps {what}, {}", env.abbreviate(dir))
        } else {
            return Ok(());
        };
        let headline = format!("refusing {} as a workspace: {reason}", self.logical);
        Err(refusal(headline, "change to a project's directory and run agbox there"))
    }

    pub fn contains(&self, path: &Utf8Path) -> bool {
        self.relative(path).is_some()
    }

    /// Whether a box can have written what is at `path`, which the host must then not run.
    pub fn can_write(&self, path: &Utf8Path) -> bool {
        self.contains(path) || self.contains(&resolve(path))
    }

    /// The part of `path` below the workspace, in any of its spellings.
    pub fn relative<'a>(&self, path: &'a Utf8Path) -> Option<Cow<'a, Utf8Path>> {
        let by_shortcut = || {
            let (link, target) = self.shortcut.as_ref()?;
            let start = target.strip_prefix(&self.resolved).ok()?;
            Some(Cow::Owned(start.iter().chain(path.strip_prefix(link).ok()?).collect()))
        };
        let rest = path.strip_prefix(&self.resolved).or_else(|_| path.strip_prefix(&self.logical));
        let rest = rest.ok().map(Cow::Borrowed).or_else(by_shortcut)?;
        rest.components().all(|name| name != Utf8Component::ParentDir).then_some(rest)
    }

    /// The repository inside the workspace that `path` lies in, relative to the workspace.
    pub fn nested_repository(&self, path: &Utf8Path) -> Option<Utf8PathBuf> {
        let below = self.relative(path)?;
        let dirs = below.ancestors().filter(|dir| *dir != "");
        dirs.filter(|dir| is_work_tree(&self.resolved.join(dir))).last().map(Utf8Path::to_owned)
    }

    /// Resolves an existing path, unless a link inside the workspace, which a box can have made,
    /// leads it out of the workspace.
    pub fn resolve_trusted(&self, path: &Utf8Path) -> Option<Utf8PathBuf> {
        let real = path.canonicalize_utf8().ok()?;
        let is_trusted = real == path
            || real.starts_with(&self.resolved)
            || !self.has_link_on_the_way(path, MAX_LINKS);
        is_trusted.then_some(real)
    }

    fn has_link_on_the_way(&self, path: &Utf8Path, budget: usize) -> bool {
        path.ancestors().any(|step| {
            let Some((dir, target)) = step.parent().zip(step.read_link_utf8().ok()) else {
                return false;
            };
            let dir = resolve(dir);
            budget == 0
                || dir.starts_with(&self.resolved)
                || self.has_link_on_the_way(&dir.join(target), budget - 1)
        })
    }

    /// Whether history made in `path` is this workspace's own.
    pub fn owns(&self, path: &Utf8Path) -> bool {
        self.contains(path) && self.nested_repository(path).is_none()
    }
}

fn is_work_tree(dir: &Utf8Path) -> bool {
    dir.join(".git").symlink_metadata().is_ok()
}

/// Resolves the links in as much of `path` as exists.
pub fn resolve(path: &Utf8Path) -> Utf8PathBuf {
    let resolved = |dir: &Utf8Path| {
        let rest = path.strip_prefix(dir).ok()?;
        Some(dir.canonicalize_utf8().ok()?.iter().chain(rest).collect())
    };
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{scratch, write};

    #[test]
    fn a_dotfiles_repository_does_not_swallow_the_directories_below_it() {
        let home = scratch();
        write(&home.path.join(".git/HEAD"), "");
        write(&home.path.join("notes/a"), "");
        let env = Environment::for_test(&home.path, &home.path.join("notes"));
        assert_eq!(Workspace::find(&env).unwrap().resolved, home.path.join("notes"));
    }

    #[test]
    fn a_link_to_a_subdirectory_is_a_spelling_too() {
        let home = scratch();
        write(&home.path.join("mono/.git/HEAD"), "");
        write(&home.path.join("mono/services/api/src/a"), "");
        std::os::unix::fs::symlink("mono/services/api", home.path.join("api")).unwrap();
        let cwd = home.path.join("api/src");
        let workspace = Workspace::find(&Environment::for_test(&home.path, &cwd)).unwrap();
        assert_eq!(workspace.relative(&cwd).unwrap().as_str(), "services/api/src");
    }

    #[test]
    fn a_link_that_a_box_could_have_made_leads_nowhere_outside() {
        let home = scratch();
        let at = |path: &str| home.path.join(path);
        write(&at("key"), "");
        write(&at("shop/rules.md"), "");
        for (link, target) in
            [("shop/planted", "key"), ("a", "shop/planted"), ("b", "shop/rules.md"), ("c", "key")]
        {
            std::os::unix::fs::symlink(at(target), at(link)).unwrap();
        }
        let workspace = Workspace::find(&Environment::for_test(&home.path, &at("shop"))).unwrap();
        let resolved = ["a", "b", "c"].map(|link| workspace.resolve_trusted(&at(link)));
        assert_eq!(resolved, [None, Some(at("shop/rules.md")), Some(at("key"))]);
    }

    #[test]
    fn both_spellings_belong_and_neighbours_and_nested_repositories_do_not() {
        let home = scratch();
        let at = |path: &str| home.path.join(path);
        write(&at("shop/.git/HEAD"), "");
        write(&at("shop/vendor/lib/.git"), "");
        std::os::unix::fs::symlink("shop", at("link")).unwrap();
        let workspace =
            Workspace::find(&Environment::for_test(&home.path, &at("link/vendor"))).unwrap();
        assert_eq!((&workspace.logical, &workspace.resolved), (&at("link"), &at("shop")));
        for path in ["shop", "shop/gone", "link/vendor"] {
            assert!(workspace.owns(&at(path)), "{path}");
        }
        for path in ["shop2", "shop/../other", "shop/vendor/lib", "link/vendor/lib/src"] {
            assert!(!workspace.owns(&at(path)), "{path}");
        }
    }
}
