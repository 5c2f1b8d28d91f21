//! The user's git identity and harmless settings, as a config file for the box.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};

use crate::environment::Environment;
use crate::files::{Digest, read_text};
use crate::plan::lists::{LISTS, matches_any};
use crate::plan::workspace::Workspace;

/// The settings of use that git found in a file, by the digest of that file. Starting git is a
/// good part of a launch.
pub type Answers = BTreeMap<String, Vec<(String, String)>>;

const IGNORE_FILE_KEY: &str = "core.excludesfile";

pub struct Settings {
    pub text: String,
    pub ignore_file: Utf8PathBuf,
    /// What the next launch need not ask again.
    pub answers: Answers,
}

impl Settings {
    /// Asks git, which knows about includes that depend on the directory. `file` takes the place of
    /// the user's global config.
    pub fn read(
        env: &Environment,
        workspace: &Workspace,
        file: Option<&Utf8Path>,
        known: &Answers,
    ) -> Result<Self> {
        let xdg_dir = env.config_dir().with_file_name("git");
        let mut settings = Self {
            text: String::new(),
            ignore_file: xdg_dir.join("ignore"),
            answers: Answers::new(),
        };
        let chosen = file
            .map(Utf8Path::to_owned)
            .or_else(|| env.var("GIT_CONFIG_GLOBAL").map(|path| env.absolute(path)));
        let files = chosen.map_or_else(
            || vec![xdg_dir.join("config"), env.user.home.join(".gitconfig")],
            |file| vec![file],
        );
        for file in files.iter().filter(|file| file.is_file()) {
            let name = name_by_content(file);
            let answer = match name.as_ref().and_then(|name| known.get(name)) {
                Some(answer) => Some(answer.clone()),
                None => ask_git(env, workspace, file)?,
            };
            answer.iter().flatten().for_each(|(key, value)| settings.add(env, key, value));
            settings.answers.extend(name.zip(answer));
        }
        Ok(settings)
    }

    fn add(&mut self, env: &Environment, key: &str, value: &str) {
        if key == IGNORE_FILE_KEY {
            self.ignore_file = env.absolute(value);
        }
        if let Some((section, name)) =
            key.split_once('.').filter(|(_, name)| is_harmless(key, value) && !name.contains('.'))
        {
            let quoted = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            self.text += &format!("[{section}]\n\t{name} = \"{quoted}\"\n");
        }
    }
}

/// An alias that starts with `!` is a shell command, and may carry a token.
fn is_harmless(key: &str, value: &str) -> bool {
    matches_any(&LISTS.git_settings, key) && !value.starts_with('!')
}

/// `None` for a file that may include others, as its content does not settle the answer.
fn name_by_content(file: &Utf8Path) -> Option<String> {
    let text = read_text(file).ok().filter(|text| !text.to_lowercase().contains("[include"))?;
    Some(Digest::of_all([&text].into_iter().chain(&LISTS.git_settings)).to_string())
}

/// `None` when there is no git to ask.
fn ask_git(
    env: &Environment,
    workspace: &Workspace,
    file: &Utf8Path,
) -> Result<Option<Vec<(String, String)>>> {
    let Some(git) = env.find_program("git").filter(|git| !workspace.can_write(git)) else {
        return Ok(None);
    };
    let mut command = Command::new(git);
    command.args(["config", "--file", file.as_str(), "--includes", "--list", "-z"]);
    command.env_clear().envs(&env.vars).current_dir(&env.cwd).stdin(Stdio::null());
    let output = command.output().context("cannot run git")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    let listing = String::from_utf8_lossy(&output.stdout);
    let entries = listing
        .split_terminator('\0')
        .map(|entry| entry.split_once('\n').unwrap_or((entry, "true")));
    let of_use = entries.filter(|(key, value)| *key == IGNORE_FILE_KEY || is_harmless(key, value));
    Ok(Some(of_use.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{scratch, write};

    #[test]
    fn an_edit_is_seen_also_in_an_included_file_and_no_secret_is_remembered() {
        let home = scratch();
        write(&home.path.join("shop/a"), "");
        let mut env = Environment::for_test(&home.path, &home.path.join("shop"));
        env.vars.insert("PATH".to_owned(), "/usr/bin:/bin".to_owned());
        let (workspace, mut known) = (Workspace::find(&env).unwrap(), Answers::new());
        for (file, content, name) in [
            (".gitconfig", "[user]\nname = Ann\n[github]\ntoken = secret\n", "Ann"),
            ("more", "[user]\nname = Cy\n", "Ann"),
            (".gitconfig", "[user]\nname = Bo\n", "Bo"),
            (".gitconfig", "[Include]\npath = more\n", "Cy"),
            ("more", "[user]\nname = Di\n", "Di"),
        ] {
            write(&home.path.join(file), content);
            let settings = Settings::read(&env, &workspace, None, &known).unwrap();
            assert_eq!(settings.text, format!("[user]\n\tname = \"{name}\"\n"));
            known = settings.answers;
            assert!(!format!("{known:?}").contains("secret"));
        }
    }
}
