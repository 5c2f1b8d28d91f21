//! A scratch user: a home with the recipe's files in it, two workspaces, and agbox's settings.
//! It reads the real user's files and writes none.

mod furnish;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};

use self::furnish::Reach;
use super::mock::Mock;
use crate::engine::{Engine, EngineChoice};
use crate::environment::Environment;
use crate::error::refusal;
use crate::files::{create_private_dir, replace_file};
use crate::manifest::{Harness, Recipe};
use crate::plan::config::{HistoryMode, Settings};
use crate::plan::workspace::{Workspace, resolve};
use crate::plan::{Plan, Request, Subject};
use crate::profile::login;

/// Where the scratch user stands, and with which of agbox's state directories.
pub struct Seat {
    pub env: Environment,
}

pub struct Stage {
    pub agbox: std::path::PathBuf,
    /// Placed in the scratch home.
    pub harness: Harness,
    pub recipe: Recipe,
    pub live: bool,
    /// The boxes reach the mock model and nothing else.
    pub is_sealed: bool,
    pub history: HistoryMode,
    /// The harness's file, unless it is in an image.
    pub program: Option<Utf8PathBuf>,
    /// A file of the user's that a typed turn needs, and that they do not have.
    pub lacking: Option<String>,
    /// For a live run that has no login that agbox can see.
    pub login_advice: Option<String>,
    /// The values of the login variables that the boxes get.
    pub secrets: Vec<String>,
    pub first: Seat,
    /// The same workspace, with a box home that has never seen it.
    pub fresh: Seat,
    /// Another workspace, whose path starts like the first's.
    pub decoy: Seat,
    users_config: Utf8PathBuf,
    scratch: Scratch,
}

struct Scratch {
    dir: Utf8PathBuf,
    is_kept: bool,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.is_kept {
            let _ = crate::state::remove_all(&self.dir);
        }
    }
}

impl Stage {
    pub fn build(
        subject: Subject,
        recipe: Recipe,
        engine: &Engine,
        mock: Option<&Mock>,
        user: &Environment,
    ) -> Result<Self> {
        let temp = resolve(&user.absolute(user.var("TMPDIR").unwrap_or("/tmp")));
        let dir = tempfile::Builder::new().prefix("agbox-oracle-").tempdir_in(&temp);
        let dir = dir.with_context(|| format!("cannot make a directory in {temp}"))?;
        let scratch = Scratch { dir: dir.keep().try_into()?, is_kept: false };
        std::fs::set_permissions(
            &scratch.dir,
            std::os::unix::fs::PermissionsExt::from_mode(0o700),
        )?;
        let base = scratch_user(&scratch.dir, &subject.harness, engine, user)?;
        let seat = |workspace, state| Seat::new(&base, workspace, &scratch.dir.join(state));
        let (first, fresh) = (seat("shop", "first")?, seat("shop", "fresh")?);
        let decoy = seat("shop2", "decoy")?;

        let settings = borrowed_settings(subject.settings, user);
        let plan = users_plan(subject.harness, &settings, &first, user)?;
        let harness = Harness::place(plan.harness.manifest.clone(), &base)?;
        let manifest = &harness.manifest;
        ensure!(
            harness.roots.named.values().all(|root| root.starts_with(&base.user.home)),
            refusal(
                format!("{}: a root is outside the home", manifest.locate("[roots]")),
                "the oracle needs a scratch store: end each root's list with a path below `~`",
            )
        );
        let reach = Reach::of(mock, &settings, engine);
        let mut stage = Self {
            agbox: std::env::current_exe().context("cannot find agbox's own file")?,
            live: mock.is_none(),
            is_sealed: mock.is_some() && !reach.allow.is_empty(),
            history: settings.history.unwrap_or_default(),
            program: plan.program.as_ref().map(|program| program.path.clone()),
            lacking: None,
            login_advice: mock.is_none().then(|| login_advice(&plan)).flatten(),
            secrets: Vec::new(),
            users_config: user.config_dir(),
            harness,
            recipe,
            first,
            fresh,
            decoy,
            scratch,
        };
        stage.write_settings(&plan, &settings, engine, &reach)?;
        stage.write_files(&plan, &reach.url, user)?;
        stage.link_files(&plan, user).map(|()| stage)
    }

    pub fn home(&self) -> &Utf8Path {
        &self.harness.roots.home
    }

    /// A private directory for copies of databases.
    pub fn work_dir(&self) -> Utf8PathBuf {
        self.scratch.dir.join("work")
    }

    pub fn keep(&mut self) -> &Utf8Path {
        self.scratch.is_kept = true;
        &self.scratch.dir
    }

    /// Spells scratch paths as the user knows their real counterparts.
    pub fn in_users_words(&self, text: &str) -> String {
        let config = self.first.env.config_dir();
        text.replace(config.as_str(), self.users_config.as_str()).replace(self.home().as_str(), "~")
    }
}

impl Seat {
    /// Harnesses expect a repository, and these three paths are one.
    fn new(base: &Environment, workspace: &str, state: &Utf8Path) -> Result<Self> {
        let mut env = base.clone();
        env.cwd = base.user.home.join(workspace);
        replace_file(&env.cwd.join(".git/HEAD"), b"ref: refs/heads/main\n")?;
        create_private_dir(&env.cwd.join(".git/objects"))?;
        create_private_dir(&env.cwd.join(".git/refs"))?;
        env.vars.insert("PWD".to_owned(), env.cwd.to_string());
        env.vars.insert("XDG_STATE_HOME".to_owned(), state.to_string());
        Ok(Self { env })
    }
}

/// The user's variables, but for all that name their files, their settings or their login.
fn scratch_user(
    dir: &Utf8Path,
    harness: &Harness,
    engine: &Engine,
    user: &Environment,
) -> Result<Environment> {
    let (manifest, mut env) = (&harness.manifest, user.clone());
    let own = manifest.auth.variables.iter().chain(&manifest.program.forward).map(String::as_str);
    let own: BTreeSet<&str> = own.chain(manifest.root_variables()).collect();
    env.vars.retain(|name, _| {
        !own.contains(name.as_str()) && !name.starts_with("AGBOX_") && !name.starts_with("XDG_")
    });
    env.user.home = dir.join("home");
    let mut set = |name: &str, value: &str| env.vars.insert(name.to_owned(), value.to_owned());
    for (name, below) in [("HOME", "home"), ("TMPDIR", "tmp"), ("XDG_CONFIG_HOME", "config")] {
        create_private_dir(&dir.join(below))?;
        set(name, dir.join(below).as_str());
    }
    set("TERM", "xterm-256color");
    if let Some(socket) = engine.locator().socket {
        let is_docker = engine.kind() == EngineChoice::Docker;
        set(if is_docker { "DOCKER_HOST" } else { "CONTAINER_HOST" }, &format!("unix://{socket}"));
    }
    // A box has the home's programs at both paths, where the plan mounts them at all.
    let mut path = Vec::new();
    for entry in user.var("PATH").unwrap_or_default().split(':').map(|entry| user.absolute(entry)) {
        let twin = entry.strip_prefix(&user.user.home).map(|below| dir.join("home").join(below));
        path.extend([entry.clone()].into_iter().chain(twin).map(Utf8PathBuf::into_string));
    }
    set("PATH", &path.join(":"));
    Ok(env)
}

/// The user's settings, to be used from another directory and without writing to their files.
fn borrowed_settings(mut settings: Settings, user: &Environment) -> Settings {
    for mount in &mut settings.mount {
        *mount = user.absolute(mount.strip_suffix(":rw").unwrap_or(mount)).into_string();
    }
    settings.ssh_agent = None;
    settings
}

/// What a run of the real user's would be made of, in the scratch workspace.
fn users_plan(
    harness: Harness,
    settings: &Settings,
    seat: &Seat,
    user: &Environment,
) -> Result<Plan> {
    let env = Environment { cwd: seat.env.cwd.clone(), ..user.clone() };
    let subject =
        Subject { harness, workspace: Workspace::find(&env)?, settings: settings.clone() };
    // As for a shell: a harness that is missing is for the first run to report.
    Plan::new(subject, &Request { shell: true, ..Request::default() }, &env)
}

fn login_advice(plan: &Plan) -> Option<String> {
    let auth = &plan.harness.manifest.auth;
    login::describe(plan).is_none().then(|| match &auth.advice {
        Some(advice) if !auth.copy => format!("a copy of your login would sign you out; {advice}"),
        _ => format!("sign in first with `agbox run {}`", plan.harness.name()),
    })
}
