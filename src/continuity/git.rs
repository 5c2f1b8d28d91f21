//! What hand-offs need of git, in a repository that a box may have written.
//!
//! A repository's config can name programs in more ways than any list of overrides covers. So git
//! never sees it: it is given a git directory of agbox's own, which shares only the data.

use std::os::unix::fs::symlink;

use anyhow::{Context, Result, bail, ensure};
use camino::Utf8Path;
use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use super::desk::{MAX_NOTE_BYTES, append};
use super::{Desk, process};
use crate::files::{Tree, entries};
use crate::plan::repository::Repository;

const SHARED_DATA: [&str; 5] = ["objects", "refs", "packed-refs", "reftable", "shallow"];
const MAX_DEPTH: usize = 32;
const RECENT_COMMITS: &str = "-5";

fn repository(desk: &Desk<'_>) -> Result<Option<Repository>> {
    let repository = Repository::at(&desk.workspace.resolved);
    ensure!(
        repository.is_some() || desk.tree.metadata(".git")?.is_none(),
        "`.git` leads to a directory that does not name this work tree"
    );
    Ok(repository)
}

/// Adds paths to the repository's local exclude file.
pub fn exclude(desk: &Desk<'_>, paths: &[String]) -> Result<()> {
    const FILE: &str = "info/exclude";
    let Some(repository) = repository(desk)? else { return Ok(()) };
    let tree = Tree::untrusted(&repository.common_dir, "");
    let existing = tree.read(FILE, MAX_NOTE_BYTES);
    let existing = existing.with_context(|| format!("cannot read {}", tree.path(FILE)))?;
    let text = String::from_utf8_lossy(existing.as_deref().unwrap_or_default());
    let patterns = paths.iter().map(|path| format!("/{path}"));
    let missing = patterns.filter(|pattern| text.lines().all(|line| line != pattern));
    match missing.map(|pattern| pattern + "\n").collect::<String>() {
        missing if missing.is_empty() => Ok(()),
        missing => append(&tree, FILE, existing.as_deref(), &missing),
    }
}

/// The branch and changed files, then the latest commits; `None` outside a repository.
pub fn state(desk: &Desk<'_>) -> Result<Option<[String; 2]>> {
    let Some(repository) = repository(desk)? else { return Ok(None) };
    let scratch = tempfile::tempdir()?;
    let git_dir = Utf8Path::from_path(scratch.path()).context("TMPDIR is not UTF-8")?;
    share_data(&repository, git_dir)?;
    let git = |arguments: &[&str]| {
        let mut git = process::command(desk, "git");
        for name in desk.env.vars.keys().filter(|name| name.starts_with("GIT_")) {
            git.env_remove(name);
        }
        // The workspace's attributes could call on a filter that the user's config defines.
        git.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]);
        git.env("GIT_DIR", git_dir).env("GIT_WORK_TREE", &desk.workspace.resolved);
        git.current_dir(&desk.workspace.resolved).arg("--no-optional-locks").args(arguments);
        process::output(&mut git).with_context(|| format!("git {} failed", arguments[0]))
    };
    let status =
        git(&["status", "--short", "--branch", "--no-renames", "--ignore-submodules=all"])?;
    let log = git(&["log", "--oneline", "--ignore-missing", RECENT_COMMITS, "HEAD", "--"])?;
    Ok(Some([status, log]))
}

fn share_data(repository: &Repository, git_dir: &Utf8Path) -> Result<()> {
    let common = Tree::untrusted(&repository.common_dir, "");
    let own = Tree::untrusted(&repository.git_dir, "");
    // Either would show a box the commits and file names of another workspace.
    let alternates = common.metadata("objects/info/alternates");
    ensure!(matches!(alternates, Ok(None)), "the repository borrows objects from elsewhere");
    let share = |tree: &Tree, path: &str| -> Result<()> {
        let Some(metadata) = tree.metadata(path)? else { return Ok(()) };
        match metadata.is_dir() {
            true => check_plain(&tree.dir(path)?, 0).with_context(|| format!("in .git/{path}"))?,
            false => ensure!(metadata.is_file(), ".git/{path} is a link or a special file"),
        }
        Ok(symlink(tree.path(path), git_dir.join(path))?)
    };
    std::fs::create_dir(git_dir.join("info"))?;
    SHARED_DATA.iter().chain(&["info/exclude"]).try_for_each(|path| share(&common, path))?;
    for entry in entries(&own.dir("")?)? {
        let (name, _) = entry?;
        if name == "index" || name.starts_with("sharedindex.") {
            share(&own, &name)?;
        }
    }
    let read = |tree: &Tree, name| tree.read(name, MAX_NOTE_BYTES).map(Option::unwrap_or_default);
    std::fs::write(git_dir.join("HEAD"), read(&own, "HEAD")?)?;
    let config = harmless_settings(&String::from_utf8_lossy(&read(&common, "config")?));
    ensure!(
        repository.git_dir == repository.common_dir || !config.contains("reftable"),
        "a linked worktree with reftables is not supported"
    );
    Ok(std::fs::write(git_dir.join("config"), config)?)
}

/// A config of agbox's own words, which keeps only what says how the data is to be read.
fn harmless_settings(config: &str) -> String {
    const KEPT: [(&str, &str); 6] = [
        ("extensions", "objectformat=sha256"),
        ("extensions", "refstorage=reftable"),
        ("core", "filemode=false"),
        ("core", "symlinks=false"),
        ("core", "ignorecase=true"),
        ("core", "precomposeunicode=true"),
    ];
    let lines: Vec<String> =
        config.lines().map(|line| line.replace([' ', '\t'], "").to_lowercase()).collect();
    let kept = KEPT.iter().filter(|(_, setting)| lines.iter().any(|line| line == setting));
    let kept = kept.map(|(section, setting)| format!("[{section}]\n{setting}\n"));
    "[core]\nrepositoryformatversion=1\nquotepath=false\n".to_owned() + &kept.collect::<String>()
}

fn check_plain(dir: &Dir, depth: usize) -> Result<()> {
    for entry in entries(dir)? {
        match entry? {
            (_, kind) if kind.is_file() => {}
            (name, kind) if kind.is_dir() && depth < MAX_DEPTH => {
                check_plain(&dir.open_dir_nofollow(name)?, depth + 1)?;
            }
            (name, _) => bail!("`{name}` is a link, a special file or nested too deep"),
        }
    }
    Ok(())
}

/// `Name <address>` from the user's own git config, as far as that has them.
pub fn identity(desk: &Desk<'_>) -> Option<String> {
    let setting = |key: &str| {
        let mut git = process::command(desk, "git");
        let value = process::output(git.current_dir("/").args(["config", "--get", key])).ok()?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    };
    match (setting("user.name"), setting("user.email")) {
        (Some(name), Some(address)) => Some(format!("{name} <{address}>")),
        (name, address) => name.or(address),
    }
}
