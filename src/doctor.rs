//! The health check: everything that a run needs, with the fix for each thing that is wrong.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use wait_timeout::ChildExt;

use crate::engine::{BoxSpec, Engine, EngineChoice, Network, NetworkMode, Root};
use crate::environment::Environment;
use crate::error::{Hint, hints, one_line};
use crate::files::Tree;
use crate::maintenance::status::Status;
use crate::manifest::{Harness, Library};
use crate::plan::config::Settings;
use crate::plan::program::Program;
use crate::plan::{Plan, Request, Subject};
use crate::profile::login;

use crate::store::{Listing, Unit};
use crate::ui::{Ui, count};

const VERSION_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    /// Worth knowing, and no obstacle to a run.
    Note,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub status: Health,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    fn of(name: &str, outcome: Result<String>) -> Self {
        let (status, detail, fix) = match outcome {
            Ok(detail) => (Health::Ok, detail, None),
            Err(error) => (Health::Fail, one_line(&error), hints(&error).next().map(str::to_owned)),
        };
        Self { name: name.to_owned(), status, detail, fix }
    }

    fn tolerated(self, is_tolerated: bool) -> Self {
        let is_note = is_tolerated && self.status == Health::Fail;
        Self { status: if is_note { Health::Note } else { self.status }, ..self }
    }
}

pub fn examine(env: &Environment, harness: Option<&str>, flags: Settings) -> Vec<Check> {
    let mut checks = vec![Check::of("manifests", manifests(env))];
    match Subject::resolve(harness, flags, env) {
        Err(error) => checks.push(Check::of("settings", Err(error))),
        Ok(subject) => {
            checks.extend(engines(env, subject.settings.engine.unwrap_or_default()));
            checks.push(Check::of("harness", version(env, &subject)));
            checks.push(Check::of("store", store(env, &subject.harness)));
            let workspace =
                subject.check_workspace(env).map(|_| env.abbreviate(&subject.workspace.logical));
            let is_usable = workspace.is_ok();
            checks.push(Check::of("workspace", workspace).tolerated(true));
            if is_usable {
                checks.push(
                    match Plan::new(subject, &Request { shell: true, ..Request::default() }, env) {
                        Ok(plan) => Check::of("login", signed_in(&plan)).tolerated(true),
                        Err(error) => Check::of("settings", Err(error)),
                    },
                );
            }
        }
    }
    checks.push(Check::of("history", nothing_held(env)));
    checks
}

fn manifests(env: &Environment) -> Result<String> {
    let library = Library::open(env)?;
    library.names().try_for_each(|name| library.harness(Some(name), env).map(drop))?;
    Ok(library.names().collect::<Vec<_>>().join(", "))
}

/// An engine that does not work is a failure only if a run would need it.
fn engines(env: &Environment, chosen: EngineChoice) -> Vec<Check> {
    let kinds = [EngineChoice::Docker, EngineChoice::Podman, EngineChoice::Native];
    let outcomes =
        kinds.map(|kind| Engine::connect(kind, env).and_then(|engine| try_engine(&engine, env)));
    let has_one = outcomes.iter().any(Result::is_ok);
    let is_needed = |kind| chosen == kind || (chosen == EngineChoice::Auto && !has_one);
    kinds
        .into_iter()
        .zip(outcomes)
        .map(|(kind, outcome)| Check::of(&kind.to_string(), outcome).tolerated(!is_needed(kind)))
        .collect()
}

/// Only starting a box shows whether user namespaces are allowed.
fn try_engine(engine: &Engine, env: &Environment) -> Result<String> {
    if engine.kind() == EngineChoice::Native {
        let scratch = tempfile::tempdir()?;
        let spec = BoxSpec {
            name: "agbox-doctor".to_owned(),
            root: Root::HostSystem,
            mounts: Vec::new(),
            env: Default::default(),
            user: env.user.clone(),
            workdir: "/".into(),
            command: vec!["/bin/true".to_owned()],
            network: Network { mode: NetworkMode::None, ..Network::default() },
            limits: Default::default(),
            grace: Duration::ZERO,
            scratch: scratch.path().to_owned().try_into()?,
        };
        engine.prepare(&spec, env, Ui::default())?;
    }
    Ok(engine.describe())
}

fn version(
    env: &Environment,
    Subject { harness, workspace, settings }: &Subject,
) -> Result<String> {
    if let Some(image) = &settings.image {
        return Ok(format!("{}, from the image {image}", harness.name()));
    }
    let path = Program::find(harness, env, workspace)?.path;
    let (shown, args) = (env.abbreviate(&path), &harness.manifest.program.version_args);
    if args.is_empty() || workspace.can_write(&path) {
        return Ok(shown);
    }
    let ask = || {
        let mut command = Command::new(&path);
        command
            .args(args)
            .env_clear()
            .envs(&env.vars)
            .envs(&harness.manifest.program.env)
            .current_dir("/");
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let status = child.wait_timeout(VERSION_PATIENCE)?;
        let _ = child.kill();
        ensure!(status.context("it did not answer")?.success(), "it failed");
        Ok(String::from_utf8_lossy(&child.wait_with_output()?.stdout)
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned())
    };
    let version = ask()
        .with_context(|| format!("cannot get the version of {shown}"))
        .hint("install the harness again")?;
    Ok(format!("{shown}, version {version}"))
}

fn store(env: &Environment, harness: &Harness) -> Result<String> {
    let (store, shown) = (harness.store(), env.abbreviate(harness.store()));
    let tops = harness.manifest.parts.iter().map(|part| store.join(part.path.top()));
    for dir in tops.chain([store.to_owned(), env.state_dir().join("boxes"), env.state_dir()]) {
        let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(&dir);
        let writable = rustix::fs::access(existing.as_std_path(), rustix::fs::Access::WRITE_OK);
        writable.with_context(|| format!("cannot write to {existing}")).hint("make it writable")?;
    }
    let listing =
        Listing::read(&Tree::user_store(store), &harness.manifest.parts, |part| part.main)
            .hint("make it readable")?;
    Ok(match store.exists() {
        true => format!(
            "{shown}, {}",
            count(
                listing.units.keys().filter(|key| Unit::is_conversation(key)).count(),
                "conversation"
            )
        ),
        false => format!("{shown}, which the first run makes"),
    })
}

fn signed_in(plan: &Plan) -> Result<String> {
    let fix = login::advice(plan).unwrap_or_else(|| {
        "sign in once inside a box; every workspace of the profile then has it".to_owned()
    });
    login::describe(plan).context("none that a box can use yet").hint(fix)
}

fn nothing_held(env: &Environment) -> Result<String> {
    let status = Status::read(env)?;
    let problems = status.held.len() + status.waiting.len() + status.errors.len();
    let check = || {
        ensure!(problems == 0, "{} not on the host yet", count(problems, "item"));
        Ok("nothing is held or waiting".to_owned())
    };
    check().hint("`agbox status` says why, and `agbox recover` publishes")
}
