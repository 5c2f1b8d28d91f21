//! `agbox run`, `agbox shell` and `agbox build`.

use anyhow::Result;
use camino::Utf8PathBuf;

use super::carry_on;
use crate::engine::{Engine, EngineChoice};
use crate::environment::Environment;
use crate::plan::Subject;
use crate::plan::config::Settings;
use crate::run::image::{self, Base};
use crate::run::{CANNOT_LAUNCH, Outcome, Request};
use crate::ui::Ui;

#[derive(clap::Args)]
pub struct BoxOptions {
    /// antigravity (or agy), claude, omp, codex, or one of your own [default: antigravity]
    harness: Option<String>,
    #[command(flatten)]
    settings: Settings,
    /// Print the plan and start nothing
    #[arg(long)]
    dry_run: bool,
    /// With --allow, leave out the harness's own hosts, as for a local model
    #[arg(long)]
    allowed_only: bool,
}

impl BoxOptions {
    fn request(self, args: Vec<String>) -> Request {
        Request {
            harness: self.harness,
            settings: self.settings,
            dry_run: self.dry_run,
            allowed_only: self.allowed_only,
            args,
            ..Request::default()
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  agbox run                          Start agy in this project
  agbox run -- -c                    Continue the latest conversation
  agbox run claude -- -p 'fix it'    Pass arguments to another harness
  agbox run claude --handoff         Let it take over from the latest conversation
  agbox run --allow '*.github.com'   Reach only GitHub and the harness's own hosts

Exit status: the harness's own; 125 if it could not be launched; 75 if it exited 0 and history is waiting.")]
pub struct Run {
    #[command(flatten)]
    options: BoxOptions,
    /// Take over from this workspace's latest conversation, of any harness
    #[arg(long)]
    handoff: bool,
    /// Passed to the harness as they are
    #[arg(last = true, value_name = "HARNESS_ARGS")]
    args: Vec<String>,
}

impl Run {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        carry_on::launch(self.options.request(self.args), self.handoff, env, ui)
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  agbox shell                        Look around in the box that agy gets
  agbox shell claude -- cargo test   Run one command in Claude Code's box")]
pub struct Shell {
    #[command(flatten)]
    options: BoxOptions,
    /// Run this instead of a shell
    #[arg(last = true)]
    command: Vec<String>,
}

impl Shell {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let request = Request { shell: true, ..self.options.request(self.command) };
        carry_on::launch(request, false, env, ui)
    }
}

/// Runs a box. A failure to launch has its own exit status, which no harness is likely to use.
pub fn launch(request: Request, env: &Environment, ui: Ui) -> Outcome {
    crate::run::run(request, env, ui).unwrap_or_else(|error| {
        if super::is_closed_pipe(&error) && error.chain().count() == 1 {
            return Outcome::default();
        }
        ui.error(&error);
        Outcome { status: CANNOT_LAUNCH, ..Outcome::default() }
    })
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  agbox build claude                        Make agbox-claude on the manifest's base
  agbox build --dockerfile dev/Dockerfile   Add agy to your own image
  agbox run --image agbox-antigravity       Use the result")]
pub struct Build {
    /// [default: the one that `run` starts]
    harness: Option<String>,
    /// Start from this image [default: the manifest's]
    #[arg(long, value_name = "IMAGE")]
    base: Option<String>,
    /// Start from this Dockerfile, whose directory is the context
    #[arg(long, value_name = "FILE", conflicts_with = "base")]
    dockerfile: Option<Utf8PathBuf>,
    /// Name the image [default: agbox-HARNESS]
    #[arg(long, short, value_name = "NAME")]
    tag: Option<String>,
    /// What builds it [default: auto]
    #[arg(long)]
    engine: Option<EngineChoice>,
}

impl Build {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let Subject { harness, settings, .. } =
            Subject::resolve(self.harness.as_deref(), Settings::default(), env)?;
        let engine = Engine::connect(self.engine.or(settings.engine).unwrap_or_default(), env)?;
        let dockerfile = self.dockerfile.map(|path| env.absolute(path.as_str()));
        let base =
            dockerfile.as_deref().map(Base::Dockerfile).or(self.base.as_deref().map(Base::Image));
        let tag = self.tag.unwrap_or_else(|| image::default_tag(&harness.manifest));
        image::build(&engine, &harness.manifest, base.unwrap_or(Base::Default), &tag, ui)?;
        ui.note(format!("built {tag}. Use it: agbox run {} --image {tag}", harness.name()));
        Ok(0)
    }
}
