//! The user's git identity and harmless settings, as a config file for the box.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};

use crate::environment::Environment;
use crate::plan::lists::{LISTS, matches_any};
use crate::plan::workspace::{Workspace, resolve};

pub struct Settings {
    pub text: String,
    pub ignore_file: Utf8PathBuf,
}

impl Settings {
    /// Asks git, which knows about includes that depend on the directory. `file` takes the place of
    /// the user's global config.
    pub fn read(env: &Environment, workspace: &Workspace, file: Option<&Utf8Path>) -> Result<Self> {
        let xdg_dir = env.config_dir().with_file_name("git");
        let mut settings = Self { text: String::new(), ignore_file: xdg_dir.join("ignore") };
        let chosen = file
            .map(Utf8Path::to_owned)
            .or_else(|| env.var("GIT_CONFIG_GLOBAL").map(|path| env.absolute(path)));
        let files = chosen.map_or_else(
            || vec![xdg_dir.join("config"), env.user.home.join(".gitconfig")],
            |file| vec![file],
        );
        for file in files.iter().filter(|file| file.is_file()) {
            // A box can have written a `git` that is inside the workspace.
            let Some(git) = env
                .find_program("git")
                .filter(|git| !workspace.contains(git) && !workspace.contains(&resolve(git)))
            else {
                break;
            };
            let mut command = Command::new(git);
            command.args(["config", "--file", file.as_str(), "--includes", "--list", "-z"]);
            command.env_clear().envs(&env.vars).current_dir(&env.cwd).stdin(Stdio::null());
            let output = command.output().context("cannot run git")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            for entry in String::from_utf8_lossy(&output.stdout).split_terminator('\0') {
                let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
                settings.add(env, key, value);
            }
        }
        Ok(settings)
    }

    fn add(&mut self, env: &Environment, key: &str, value: &str) {
        if key == "core.excludesfile" {
            self.ignore_file = env.absolute(value);
        }
        // An alias that starts with `!` is a shell command, and may carry a token.
        let is_harmless = matches_any(&LISTS.git_settings, key) && !value.starts_with('!');
        if let Some((section, name)) =
            key.split_once('.').filter(|(_, name)| is_harmless && !name.contains('.'))
        {
            let quoted = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            self.text += &format!("[{section}]\n\t{name} = \"{quoted}\"\n");
        }
    }
}
