//! `agbox profile`.

use anyhow::Result;

use super::print;
use crate::environment::Environment;
use crate::profile::Profile;
use crate::ui::Ui;

#[derive(clap::Subcommand)]
#[command(after_help = "\
Examples:
  agbox profile create work
  $EDITOR \"$(agbox profile path work)/profile.toml\"
  agbox run --profile work")]
pub enum Command {
    /// List the profiles
    List,
    /// Print a profile's directory
    Path {
        /// [default: default]
        name: Option<String>,
    },
    /// Make a profile with its own files, variables and login
    Create {
        /// Letters, digits, `-` and `_`
        name: String,
    },
}

impl Command {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        match self {
            Self::List => print(Profile::names(env)?.join("\n") + "\n")?,
            Self::Path { name } => {
                print(format!("{}\n", Profile::open(env, name.as_deref())?.dir))?
            }
            Self::Create { name } => {
                let profile = Profile::create(env, &name)?;
                ui.note(format!("variables go in {}", env.abbreviate(&profile.file())));
                if !profile.is_default() {
                    ui.note(format!(
                        "rules, skills and settings go in {}, laid out as in your home",
                        env.abbreviate(&profile.dir.join("home"))
                    ));
                }
            }
        }
        Ok(0)
    }
}
