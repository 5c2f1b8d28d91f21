//! `agbox manifest`.

use anyhow::Result;
use camino::Utf8Path;

use super::{print, print_table};
use crate::environment::Environment;
use crate::manifest::{Library, Manifest};
use crate::ui::Ui;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the harnesses, their stores and where each manifest comes from
    List,
    /// Print a manifest, as a start for your own
    Show {
        /// The harness [default: the one that `run` starts]
        harness: Option<String>,
    },
    /// Check manifests for mistakes
    Check {
        /// Harnesses or files [default: every harness]
        #[arg(value_name = "HARNESS|FILE")]
        targets: Vec<String>,
    },
}

impl Command {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let library = Library::open(env)?;
        match self {
            Self::List => list(&library, env, ui),
            Self::Show { harness } => {
                let text = library.find(harness.as_deref())?.source.text;
                print(text.replace("\r\n", "\n")).map(|()| 0)
            }
            Self::Check { targets } if targets.is_empty() => check(&library, library.names(), ui),
            Self::Check { targets } => check(&library, targets.iter().map(String::as_str), ui),
        }
    }
}

fn list(library: &Library, env: &Environment, ui: Ui) -> Result<u8> {
    let mut rows = vec![["NAME", "COMMAND", "STORE", "MANIFEST"].map(str::to_owned)];
    let mut status = 0;
    for name in library.names() {
        match library.harness(Some(name), env) {
            Ok(harness) => {
                let Manifest { program, source, .. } = &harness.manifest;
                let origin = match source.built_in {
                    true => "built in".to_owned(),
                    false => env.abbreviate(Utf8Path::new(&source.file)),
                };
                rows.push([
                    name.to_owned(),
                    program.command.clone(),
                    env.abbreviate(harness.store()),
                    origin,
                ]);
            }
            Err(error) => {
                ui.error(&error);
                status = 1;
            }
        }
    }
    print_table(&rows).map(|()| status)
}

fn check<'a>(library: &Library, targets: impl Iterator<Item = &'a str>, ui: Ui) -> Result<u8> {
    let mut status = 0;
    for target in targets {
        let is_file = target.contains('/') || target.ends_with(".toml");
        match if is_file { Manifest::read(target.into()) } else { library.find(Some(target)) } {
            Ok(manifest) => print(format!("{}: ok\n", manifest.name))?,
            Err(error) => {
                ui.error(&error);
                status = 1;
            }
        }
    }
    Ok(status)
}
