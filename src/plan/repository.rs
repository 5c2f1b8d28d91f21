//! Finds a work tree's git directories without running git.
//!
//! A box can write the `.git` pointer of its workspace, so a directory outside it counts only when
//! that directory points back.

use camino::{Utf8Path, Utf8PathBuf};

use crate::files::Tree;

const MAX_GIT_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    /// This work tree's own `HEAD` and index.
    pub git_dir: Utf8PathBuf,
    /// Objects, refs, hooks and config; the same as `git_dir` except in a linked worktree.
    pub common_dir: Utf8PathBuf,
}

impl Repository {
    /// The repository whose work tree is the resolved directory `root`.
    pub fn at(root: &Utf8Path) -> Option<Self> {
        let dot_git = root.join(".git");
        if dot_git.symlink_metadata().ok()?.is_dir() {
            return Some(Self { git_dir: dot_git.clone(), common_dir: dot_git });
        }
        let git_dir = follow(root, read(root, ".git")?.strip_prefix("gitdir:")?)?;
        if let Some(back) = read(&git_dir, "gitdir") {
            // Taken from the layout and not from `commondir`, which a box may have written.
            let worktrees = git_dir.parent().filter(|dir| dir.file_name() == Some("worktrees"))?;
            let common_dir = worktrees.parent()?.to_owned();
            let is_real = !git_dir.starts_with(root) && common_dir.join("objects").is_dir();
            return (is_real && follow(&git_dir, &back)? == dot_git)
                .then_some(Self { git_dir, common_dir });
        }
        let config = read(&git_dir, "config")?;
        let mut settings = config.lines().filter_map(|line| line.split_once('='));
        let (_, back) = settings.find(|(key, _)| key.trim() == "worktree")?;
        let points_back = follow(&git_dir, back.trim().trim_matches('"'))? == root;
        points_back.then(|| Self { common_dir: git_dir.clone(), git_dir })
    }

    /// The work tree that holds the common directory, unless the repository is bare or a submodule.
    pub fn main_work_tree(&self) -> Option<Utf8PathBuf> {
        let holds_it = self.common_dir.file_name() == Some(".git");
        self.common_dir.parent().filter(|_| holds_it).map(Utf8Path::to_owned)
    }
}

fn read(dir: &Utf8Path, name: &str) -> Option<String> {
    String::from_utf8(Tree::untrusted(dir, "").read(name, MAX_GIT_FILE_BYTES).ok()??).ok()
}

fn follow(from: &Utf8Path, pointer: &str) -> Option<Utf8PathBuf> {
    from.join(pointer.trim()).canonicalize_utf8().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{scratch, write};

    #[test]
    fn a_workspace_cannot_vouch_for_itself() {
        let code = scratch();
        let root = code.path.join("worktrees/feature");
        write(&root.join(".git"), "gitdir: .");
        write(&root.join("gitdir"), ".git");
        write(&code.path.join("objects/x"), "");
        assert_eq!(Repository::at(&root), None);
    }
}
