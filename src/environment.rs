//! The one reading of the process's surroundings: variables, user, current directory, terminals.
//!
//! Everything else takes this value, so a test can describe any machine without changing its own.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use camino::{Utf8Component, Utf8Path, Utf8PathBuf};

use crate::error::{Hint, refusal};

#[derive(Clone, Debug)]
pub struct Environment {
    pub vars: BTreeMap<String, String>,
    pub user: User,
    /// The current directory as the shell spells it, which is how harnesses key their history.
    pub cwd: Utf8PathBuf,
    pub terminals: Terminals,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: Utf8PathBuf,
}

/// Which of the standard streams are terminals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terminals {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
}

impl Environment {
    pub fn capture() -> Result<Self> {
        let vars: BTreeMap<String, String> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        Ok(Self {
            user: current_user(&vars)?,
            cwd: logical_cwd(vars.get("PWD"))?,
            terminals: Terminals {
                stdin: std::io::stdin().is_terminal(),
                stdout: std::io::stdout().is_terminal(),
                stderr: std::io::stderr().is_terminal(),
            },
            vars,
        })
    }

    /// A variable's value; an empty one counts as unset.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.vars.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn config_dir(&self) -> Utf8PathBuf {
        self.xdg_dir("XDG_CONFIG_HOME", ".config")
    }

    pub fn state_dir(&self) -> Utf8PathBuf {
        self.xdg_dir("XDG_STATE_HOME", ".local/state")
    }

    pub fn cache_dir(&self) -> Utf8PathBuf {
        self.xdg_dir("XDG_CACHE_HOME", ".cache")
    }

    fn xdg_dir(&self, variable: &str, default: &str) -> Utf8PathBuf {
        let chosen = self.var(variable).map(Utf8PathBuf::from).filter(|dir| dir.is_absolute());
        chosen.unwrap_or_else(|| self.user.home.join(default)).join("agbox")
    }

    /// Finds a program as the user's shell would.
    pub fn find_program(&self, name: &str) -> Option<Utf8PathBuf> {
        let found = which::which_in(name, self.var("PATH"), &self.cwd).ok()?;
        found.try_into().ok()
    }

    /// Makes a path that the user wrote absolute: `~` is the home, and the rest starts at `cwd`.
    pub fn absolute(&self, path: &str) -> Utf8PathBuf {
        match Utf8Path::new(path).strip_prefix("~") {
            Ok(rest) => without_dots(&self.user.home.join(rest)),
            Err(_) => without_dots(&self.cwd.join(path)),
        }
    }

    /// Spells a path for a message, with `~` for the home.
    pub fn abbreviate(&self, path: &Utf8Path) -> String {
        match path.strip_prefix(&self.user.home) {
            Ok(rest) if rest.as_str().is_empty() => "~".to_owned(),
            Ok(rest) => format!("~/{rest}"),
            Err(_) => path.to_string(),
        }
    }
}

/// Folds `.` and `..` away as a shell's `cd` does, without looking at the disk.
pub fn without_dots(path: &Utf8Path) -> Utf8PathBuf {
    let mut folded = Utf8PathBuf::new();
    for component in path.components() {
        match component {
            Utf8Component::CurDir => {}
            Utf8Component::ParentDir => drop(folded.pop()),
            other => folded.push(other),
        }
    }
    folded
}

fn current_user(vars: &BTreeMap<String, String>) -> Result<User> {
    let uid = nix::unistd::getuid();
    let home = vars.get("HOME").map(Utf8Path::new).filter(|home| home.is_absolute());
    let home = home.ok_or_else(|| {
        refusal("HOME is not set to an absolute path", "set HOME to your home directory")
    })?;
    let name = match nix::unistd::User::from_uid(uid) {
        Ok(Some(account)) => account.name,
        _ => vars.get("USER").cloned().unwrap_or_else(|| format!("user{uid}")),
    };
    let gid = nix::unistd::getgid().as_raw();
    Ok(User { name, uid: uid.as_raw(), gid, home: without_dots(home) })
}

/// `PWD` when it still names the current directory, else the resolved path.
fn logical_cwd(pwd: Option<&String>) -> Result<Utf8PathBuf> {
    let identity = |path: &Utf8Path| path.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    let resolved = std::env::current_dir()
        .map_err(anyhow::Error::from)
        .and_then(|dir| Ok(Utf8PathBuf::try_from(dir)?))
        .context("cannot use the current directory")
        .hint("change to a directory that exists and whose name is UTF-8")?;
    let logical = pwd.map(|pwd| without_dots(Utf8Path::new(pwd)));
    let logical = logical.filter(|pwd| pwd.is_absolute() && identity(pwd) == identity(&resolved));
    Ok(logical.unwrap_or(resolved))
}

#[cfg(test)]
impl Environment {
    /// A user who lives in `home`, stands in `cwd` and has no variables or terminals.
    pub fn for_test(home: &Utf8Path, cwd: &Utf8Path) -> Self {
        let user = User { name: "tester".to_owned(), uid: 1234, gid: 1234, home: home.to_owned() };
        Self { vars: BTreeMap::new(), user, cwd: cwd.to_owned(), terminals: Terminals::default() }
    }
}
