//! Files in a workspace that the host would execute: read-only in the box, and compared at exit.

use std::collections::BTreeMap;

use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::lists::{LISTS, expand};
use super::repository::Repository;
use super::workspace::Workspace;
use crate::files::{Digest, SET_ASIDE, Stamp};

const MAX_MODULE_DEPTH: usize = 8;

/// The guarded files as they were at launch. It is stored with the run, so that the comparison is
/// made after a crash too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Guard {
    /// From the current directory up to the workspace.
    dirs: Vec<Utf8PathBuf>,
    git_dirs: Vec<Utf8PathBuf>,
    files: BTreeMap<Utf8PathBuf, Digest>,
}

impl Guard {
    pub fn new(workspace: &Workspace, cwd: &Utf8Path, repository: Option<&Repository>) -> Self {
        let dirs = cwd.ancestors().take_while(|dir| dir.starts_with(&workspace.resolved));
        let mut git_dirs = match repository {
            Some(repository) => vec![repository.common_dir.clone(), repository.git_dir.clone()],
            None => vec![workspace.resolved.join(".git")],
        };
        git_dirs.dedup();
        let mut guard =
            Self { dirs: dirs.map(Utf8Path::to_owned).collect(), git_dirs, files: BTreeMap::new() };
        guard.files =
            guard.look().into_keys().map(|path| (path.clone(), fingerprint(&path))).collect();
        guard
    }

    pub fn paths(&self) -> impl Iterator<Item = &Utf8Path> {
        self.files.keys().map(Utf8PathBuf::as_path)
    }

    /// Sets aside what would redirect git, and says what the user should look at.
    pub fn check(&self) -> Vec<String> {
        let mut findings = Vec::new();
        for (path, redirects) in self.look() {
            let was = self.files.get(&path);
            if was == Some(&fingerprint(&path))
                || (was.is_none() && is_ordinary_worktree_file(&path))
            {
                continue;
            }
            // Hooks that came with a `git init` in the box are git's own samples.
            let redirects = redirects
                || (path.ends_with("hooks")
                    && self.files.contains_key(&path.with_file_name("config")));
            let aside = format!("{path}.{SET_ASIDE}");
            findings.push(match was {
                None if redirects && std::fs::rename(&path, &aside).is_ok() => {
                    format!("{path} would redirect git on the host, so it is now {aside}")
                }
                None => format!("{path} is new, and programs on the host act on it: read it first"),
                Some(_) => {
                    format!("{path} has changed, and programs on the host act on it: read it first")
                }
            });
        }
        findings
    }

    /// Each guarded path that exists, and whether it redirects git.
    fn look(&self) -> BTreeMap<Utf8PathBuf, bool> {
        let lists = &LISTS.guarded;
        let mut git_dirs: Vec<_> =
            self.git_dirs.iter().filter(|dir| is_real_dir(dir)).cloned().collect();
        for dir in git_dirs.clone() {
            add_modules(&dir.join("modules"), MAX_MODULE_DEPTH, &mut git_dirs);
        }
        let pointers = self
            .dirs
            .iter()
            .map(|dir| dir.join(".git"))
            .filter(|path| path.symlink_metadata().is_ok_and(|meta| !meta.is_dir()));
        let plain = (self.dirs.iter().flat_map(|dir| expand(dir, &lists.project)))
            .chain(git_dirs.iter().flat_map(|dir| expand(dir, &lists.git)))
            .chain(pointers);
        let redirects = git_dirs.iter().flat_map(|dir| expand(dir, &lists.git_redirects));
        plain.map(|path| (path, false)).chain(redirects.map(|path| (path, true))).collect()
    }
}

fn is_real_dir(path: &Utf8Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// A submodule's name can contain `/`, and it can have submodules of its own.
fn add_modules(dir: &Utf8Path, depth: usize, git_dirs: &mut Vec<Utf8PathBuf>) {
    let entries = (depth > 0 && is_real_dir(dir)).then(|| dir.read_dir_utf8().ok()).flatten();
    for path in entries
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.into_path())
        .filter(|path| is_real_dir(path))
    {
        if path.join("HEAD").exists() {
            add_modules(&path.join("modules"), depth - 1, git_dirs);
            git_dirs.push(path);
        } else {
            add_modules(&path, depth - 1, git_dirs);
        }
    }
}

/// What `git worktree add` writes.
fn is_ordinary_worktree_file(path: &Utf8Path) -> bool {
    let is_in_worktrees =
        path.ancestors().nth(2).and_then(Utf8Path::file_name) == Some("worktrees");
    let read = |name| crate::files::Tree::untrusted(path.parent()?, "").read(name, 64).ok()?;
    is_in_worktrees
        && match path.file_name() {
            Some(name @ "commondir") => {
                read(name).is_some_and(|text| text.trim_ascii() == b"../..")
            }
            name => name == Some("gitdir"),
        }
}

/// Change times, which a box cannot set: of the path, of what it leads to, and of what is in it.
fn fingerprint(path: &Utf8Path) -> Digest {
    use std::os::unix::fs::MetadataExt;
    let mut paths: Vec<_> =
        path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.push(path.into());
    paths.sort();
    let all = paths.iter().flat_map(|path| [path.symlink_metadata(), path.metadata()]).flatten();
    Digest::of_all(
        all.map(|meta| Stamp::new(0, meta.ctime(), meta.ctime_nsec()).modified.to_le_bytes()),
    )
}
