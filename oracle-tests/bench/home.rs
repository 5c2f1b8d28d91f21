//! A throwaway home, furnished as real ones are, and commands that run in it.

use std::fs;
use std::io::ErrorKind;
use std::process::{Command, Stdio};

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use crate::measure::run;
use crate::store::{Store, append};

pub const AGBOX: &str = env!("CARGO_BIN_EXE_agbox");
const SKILLS: usize = 12;
const GIT_CONFIG: &str = "[user]\n\tname = Bench\n\temail = bench@example.com\n\
                          [init]\n\tdefaultBranch = main\n[alias]\n\tst = status\n";

#[derive(Clone)]
pub struct Home {
    pub dir: Utf8PathBuf,
    /// Where commands start.
    pub workspace: Utf8PathBuf,
    pub temp: Utf8PathBuf,
    pub store: Store,
}

impl Home {
    pub fn create(top: &Utf8Path, agy: &Utf8Path) -> Result<Self> {
        let dir = top.join("home");
        let store = Store::in_home(&dir);
        let home = Self { workspace: dir.clone(), temp: top.join("tmp"), store, dir };
        fs::create_dir_all(&home.temp)?;
        fs::create_dir_all(home.dir.join(".local/bin"))?;
        fs::copy(agy, home.agy())?;
        let advice = "Read the code first, and run the tests after each change.\n".repeat(60);
        for (path, content) in [
            (".gitconfig", GIT_CONFIG),
            (".gemini/GEMINI.md", &advice),
            (".gemini/antigravity-cli/settings.json", r#"{"colorScheme": "dark"}"#),
            (".gemini/antigravity-cli/antigravity-oauth-token", "dummy"),
        ] {
            append(&home.dir.join(path), content.as_bytes())?;
        }
        for skill in 0..SKILLS {
            for file in ["SKILL.md", "references/notes.md"] {
                let path = format!(".gemini/config/skills/skill-{skill}/{file}");
                append(&home.dir.join(path), advice.as_bytes())?;
            }
        }
        home.with_workspace("shop")
    }

    /// The same home, with commands starting in another Git repository.
    pub fn with_workspace(&self, name: &str) -> Result<Self> {
        let workspace = self.dir.join("code").join(name);
        run(self.command("git").args(["init", "--quiet", workspace.as_str()]))?;
        Ok(Self { workspace, ..self.clone() })
    }

    pub fn agy(&self) -> Utf8PathBuf {
        self.dir.join(".local/bin/agy")
    }

    pub fn state(&self) -> Utf8PathBuf {
        self.dir.join(".local/state/agbox")
    }

    /// It gets nothing of the real environment but the engines' addresses.
    pub fn command(&self, program: &str) -> Command {
        let engines = ["DOCKER_HOST", "CONTAINER_HOST"].into_iter();
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(engines.filter_map(|name| Some((name, std::env::var_os(name)?))))
            .env("HOME", &self.dir)
            .env("TMPDIR", &self.temp)
            .env("PATH", format!("{}/.local/bin:/usr/local/bin:/usr/bin:/bin", self.dir))
            .current_dir(&self.workspace)
            .stdin(Stdio::null());
        command
    }

    /// `arguments` are split at spaces.
    pub fn agbox(&self, arguments: &str) -> Command {
        let mut command = self.command(AGBOX);
        command.args(arguments.split(' '));
        command
    }
}

pub fn remove_if_there(dir: &Utf8Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removal => Ok(removal?),
    }
}
