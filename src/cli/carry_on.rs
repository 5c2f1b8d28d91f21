//! What a box takes from earlier conversations: knowledge items, a hand-off, or with
//! `agbox resume` the conversation itself.

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use dialoguer::FuzzySelect;
use dialoguer::console::Term;
use nix::sys::signal::{SigSet, Signal};

use super::history::Table;
use crate::continuity::{Desk, Pending, handoff, knowledge};
use crate::engine::Mount;
use crate::environment::Environment;
use crate::error::{Hint, refusal};
use crate::history::{self, Archive, Overview, Scope};
use crate::manifest::fill;
use crate::plan::Subject;
use crate::plan::config::Settings;
use crate::plan::workspace::{Workspace, resolve};
use crate::run::Request;
use crate::run::settle::abandoned_boxes;
use crate::ui::Ui;

const CHOICES_SHOWN: usize = 15;
/// What a shell reports after Ctrl-C.
const CANCELLED: u8 = 130;

/// Runs a box with its knowledge items, and afterwards puts away a hand-off that it used.
pub fn launch(mut request: Request, take_over: bool, env: &Environment, ui: Ui) -> Result<u8> {
    crate::engine::read_ahead();
    let desk = Desk::find(env)?;
    let mount = |item: knowledge::Item| Mount {
        source: resolve(&item.directory),
        target: item.directory,
        writable: false,
    };
    request.extra_mounts.extend(knowledge::readable(&desk)?.into_iter().map(mount));
    if !take_over && Pending::find(&desk).is_none() {
        return Ok(super::run::launch(request, env, ui).status);
    }

    let subject = Subject::resolve(request.harness.as_deref(), request.settings.clone(), env)?;
    let (manifest, ui) =
        (&subject.harness.manifest, ui.quiet(subject.settings.quiet == Some(true)));
    if take_over {
        subject.check_workspace(env)?;
        let prompt = ("prompt", &*handoff::prompt(&desk)?);
        request.args.extend(arguments("prompt_args", &manifest.program.prompt_args, prompt)?);
        if !request.dry_run {
            // The latest conversation may be one that a crash left in its box.
            abandoned_boxes(None, env, ui);
            handoff::prepare(&desk, ui)?;
        }
    }
    let pending = Pending::find(&desk);
    let outcome = super::run::launch(request, env, ui);
    let settle = |one: Pending| one.settle(&desk, manifest, &outcome.conversations, take_over, ui);
    // The exit status stays the harness's.
    if let Some(Err(error)) = pending.map(settle) {
        ui.warn(format!("the hand-off is still in place: {}", crate::error::one_line(&error)));
    }
    Ok(outcome.status)
}

fn arguments(key: &str, templates: &[String], value: (&str, &str)) -> Result<Vec<String>> {
    if templates.is_empty() {
        let headline = format!("the harness's manifest has no `{key}`");
        return Err(refusal(headline, "add it to [program]; `agbox manifest list` names the file"));
    }
    Ok(templates.iter().map(|template| fill(template, &[value])).collect())
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  agbox resume                       choose among this workspace's conversations
  agbox resume 646a                  from anywhere: the right harness, the right directory
  agbox resume 646a -- -p 'go on'    with more arguments for the harness")]
pub struct Resume {
    /// A conversation's id, or the start of it [default: ask]
    id: Option<String>,
    /// Look only in this harness
    #[arg(long, value_name = "NAME")]
    harness: Option<String>,
    #[command(flatten)]
    settings: Settings,
    /// Print the plan and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Passed to the harness as they are
    #[arg(last = true, value_name = "HARNESS_ARGS")]
    args: Vec<String>,
}

impl Resume {
    pub fn execute(self, env: &Environment, ui: Ui) -> Result<u8> {
        let Self { id, harness, mut settings, dry_run, args } = self;
        if !dry_run {
            abandoned_boxes(None, env, ui);
        }
        let (id, harness) = match id {
            Some(id) => (id, harness),
            None => match choose(harness, env, ui)? {
                Some(chosen) => (chosen.id, Some(chosen.harness)),
                None => return Ok(CANCELLED),
            },
        };
        let (request, there) = {
            let archive = Archive::open(env, harness.as_deref(), ui)?;
            let conversation = archive.find(&id)?;
            let manifest = &conversation.store.harness.manifest;
            let resume =
                arguments("resume_args", &manifest.program.resume_args, ("id", conversation.id));
            let mut there = env.clone();
            if let Some(dir) = conversation.workspace() {
                there.cwd = directory(dir, env).with_context(|| format!("cannot resume {id}"))?;
                there.vars.insert("PWD".to_owned(), there.cwd.to_string());
            }
            // They were typed here, not there.
            settings.mount.iter_mut().for_each(|path| *path = env.absolute(path).into_string());
            let (harness, args) = (Some(manifest.name.clone()), [resume?, args].concat());
            (Request { harness, settings, args, dry_run, ..Request::default() }, there)
        };
        launch(request, false, &there, ui)
    }
}

/// The directory that a conversation was held in, if it is still the place that it was.
fn directory(dir: &Utf8Path, env: &Environment) -> Result<Utf8PathBuf> {
    let resolved = dir.canonicalize_utf8().ok().filter(|found| dir.is_absolute() && found.is_dir());
    let resolved = resolved
        .with_context(|| format!("its directory {dir} is gone"))
        .hint("if the project has moved, pass the id to the harness there: `agbox run -- --help` has its option")?;
    // A box could have put a link there, to have the next one started in another project.
    let below_home = dir.strip_prefix(&env.user.home);
    let as_written = below_home.map_or(dir.to_owned(), |rest| resolve(&env.user.home).join(rest));
    if resolved != as_written && !Workspace::find(env)?.owns(&resolved) {
        let headline = format!("its directory {dir} leads through a link to {resolved}");
        return Err(refusal(headline, "if that is as it should be, change there and try again"));
    }
    Ok(dir.to_owned())
}

fn choose(harness: Option<String>, env: &Environment, ui: Ui) -> Result<Option<Overview>> {
    if !env.terminals.stdin || !env.terminals.stderr {
        let hint = "give an id; `agbox history` lists them";
        return Err(refusal("there is no terminal to choose a conversation on", hint));
    }
    let scope = Scope { workspace: Some(Workspace::find(env)?), harness };
    let mut found = history::list(env, &scope, usize::MAX, ui)?;
    found.warn_of_damage(ui);
    if found.conversations.is_empty() {
        let hint = "`agbox history --all` lists those of every workspace";
        return Err(refusal("this workspace has no conversations", hint));
    }
    let table = Table::new(found.conversations.iter(), false, env);
    let rows = found.conversations.iter().map(|conversation| table.row(conversation));
    let picker = FuzzySelect::new().with_prompt("Resume").items(rows).max_length(CHOICES_SHOWN);
    // On Ctrl-C the picker raises the signal itself, with the cursor still hidden.
    let interrupt = SigSet::from(Signal::SIGINT);
    interrupt.thread_block()?;
    let choice = picker.default(0).highlight_matches(false).interact_opt();
    Term::stderr().show_cursor()?;
    interrupt.thread_unblock()?;
    match choice {
        // Where the signal is ignored, as it is in a script's background job.
        Err(dialoguer::Error::IO(error)) if error.kind() == std::io::ErrorKind::Interrupted => {
            Ok(None)
        }
        choice => Ok(choice?.map(|at| found.conversations.swap_remove(at))),
    }
}
