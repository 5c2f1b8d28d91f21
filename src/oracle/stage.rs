//! A scratch user: a home with the recipe's files in it, two workspaces, and agbox's settings.
//! It reads the real user's files and writes none.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use serde_json::Value;

use super::mock::Mock;
use crate::engine::{Engine, EngineChoice, NetworkMode};
use crate::environment::Environment;
use crate::error::refusal;
use crate::files::{create_private_dir, found, replace_file};
use crate::manifest::{Harness, Recipe, Setup, fill};
use crate::plan::config::{HistoryMode, Settings, config_file};
use crate::plan::lists::{LISTS, expand};
use crate::plan::workspace::{Workspace, resolve};
use crate::plan::{Plan, Request, Subject};
use crate::profile::{documents, login};

/// Twenty characters, which is as much of a key as a harness keeps to recognise it by.
const MOCK_KEY: &str = "agbox-oracle-mockkey";
/// Shorter values turn up in any text by chance.
const SHORTEST_SECRET: usize = 12;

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

    fn setups(&self) -> impl Iterator<Item = &Setup> {
        [&self.recipe.setup].into_iter().chain((!self.live).then_some(&self.recipe.mock))
    }

    /// Through a file, because the variables can be secrets and arguments are public.
    fn write_settings(
        &mut self,
        plan: &Plan,
        settings: &Settings,
        engine: &Engine,
        reach: &Reach,
    ) -> Result<()> {
        let logins = &self.harness.manifest.auth.variables;
        let is_asked =
            |name: &str| settings.env.iter().any(|one| one.split('=').next() == Some(name));
        let is_passed = |name: &&String| self.live || (is_asked(name) && !logins.contains(name));
        let passed = plan.secrets.iter().filter(is_passed);
        let mut variables: BTreeMap<_, _> =
            passed.map(|name| (name, plan.spec.env[name].clone())).collect();
        for (name, value) in self.setups().flat_map(|setup| &setup.env) {
            variables.insert(name, filled(value, &reach.url, &self.first));
        }
        let secrets = logins.iter().filter_map(|name| variables.get(name).cloned());
        let secrets = secrets.chain([MOCK_KEY.to_owned()]);
        let secrets = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET).collect();
        let mut table = serde_json::json!({
            "engine": engine.kind(),
            "image": settings.image,
            "history": settings.history,
            "network": reach.mode,
            "allow": reach.allow,
            "mount": settings.mount,
            "env": Vec::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}"))),
            "extensions": settings.extensions,
            "memory": settings.memory.map(|size| format!("{}k", size.0 >> 10)),
            "cpus": settings.cpus,
            "processes": settings.processes,
            "grace": settings.grace,
            "quiet": true,
        });
        table.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        self.secrets = secrets;
        replace_file(&config_file(&self.first.env), toml::to_string(&table)?.as_bytes())
    }

    fn write_files(&mut self, plan: &Plan, url: &str, user: &Environment) -> Result<()> {
        let configs = &self.harness.manifest.configs;
        let users_file =
            |place: &str| plan.profile.source(&plan.home, &plan.harness.resolve(place));
        let mut documents = BTreeMap::new();
        for (place, template) in self.setups().flat_map(|setup| &setup.files) {
            let path = self.harness.resolve(place);
            let config = configs.iter().find(|config| config.paths.contains(place));
            let Some(format) = config.and_then(|config| config.format) else {
                replace_file(&path, filled(template, url, &self.first).as_bytes())?;
                continue;
            };
            if !documents.contains_key(place) {
                let own = if self.live { found(std::fs::read(users_file(place)?))? } else { None };
                let own = documents::parse(format, &own.unwrap_or_default());
                documents.insert(place, own.with_context(|| format!("cannot read {place}"))?);
            }
            let document = documents.get_mut(place).context("it was just added")?;
            for seat in [&self.first, &self.decoy] {
                let layer = documents::parse(format, filled(template, url, seat).as_bytes())
                    .with_context(|| self.harness.manifest.locate_key("oracle", place))?;
                documents::carry_over(&Value::Null, &layer, document);
            }
            replace_file(&path, documents::print(format, document)?.as_bytes())?;
        }
        for place in self.recipe.terminal.iter().flat_map(|terminal| &terminal.needs) {
            let source = users_file(place)?;
            match found(std::fs::read(&source)).with_context(|| format!("cannot read {source}"))? {
                Some(content) => replace_file(&self.harness.resolve(place), &content)?,
                None => self.lacking = Some(user.abbreviate(&source)),
            }
        }
        // These are only the logins whose copies refresh independently.
        for (source, place) in login::sources(plan).filter(|_| self.live) {
            let mut files = self.harness.manifest.auth.files.iter();
            let file = files.find(|file| plan.harness.resolve(file) == place);
            if let Some((file, token)) = file.zip(found(std::fs::read(source))?) {
                replace_file(&self.harness.resolve(file), &token)?;
            }
        }
        Ok(())
    }

    /// Links what is only read: manifests, a live run's settings, and programs under the home.
    /// This comes last, so that nothing is written through a link.
    fn link_files(&self, plan: &Plan, user: &Environment) -> Result<()> {
        self.harness.roots.named.values().try_for_each(|root| create_private_dir(root))?;
        let mut links = BTreeMap::new();
        links.insert(
            self.first.env.config_dir().join("manifests"),
            self.users_config.join("manifests"),
        );
        let configs = self.harness.manifest.configs.iter().filter(|_| self.live);
        for place in configs.flat_map(|config| &config.paths) {
            let source = plan.profile.source(&plan.home, &plan.harness.resolve(place))?;
            links.insert(self.harness.resolve(place), source);
        }
        let toolchains = LISTS.toolchains.iter();
        let tools = toolchains.flat_map(|tool| expand(&user.absolute(&tool.root), &tool.paths));
        for path in plan.program.iter().flat_map(|program| program.needs.clone()).chain(tools) {
            if let Ok(below) = path.strip_prefix(&user.user.home) {
                links.insert(self.home().join(below), path.clone());
            }
        }
        let mut made = BTreeSet::<&Utf8Path>::new();
        for (link, target) in links.iter().filter(|(_, target)| target.exists()) {
            if !link.exists() && !link.ancestors().any(|above| made.contains(above)) {
                create_private_dir(link.parent().unwrap_or(link))?;
                std::os::unix::fs::symlink(target, link)?;
                made.insert(link);
            }
        }
        Ok(())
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

/// How the boxes get to the model.
struct Reach {
    mode: Option<NetworkMode>,
    allow: Vec<String>,
    url: String,
}

impl Reach {
    fn of(mock: Option<&Mock>, settings: &Settings, engine: &Engine) -> Self {
        let mode = settings.network;
        let Some(mock) = mock else {
            return Self { mode, allow: settings.allow.clone(), url: String::new() };
        };
        let (port, url) = (mock.port(), mock.url());
        match mode {
            _ if !engine.runs_host_system() => {
                let url = format!("http://host.docker.internal:{port}");
                Self { mode: None, allow: Vec::new(), url }
            }
            Some(NetworkMode::Host) => Self { mode, allow: Vec::new(), url },
            // No other mode can reach the host's loopback.
            _ => Self { mode: None, allow: vec![format!("localhost:{port}")], url },
        }
    }
}

fn filled(template: &str, url: &str, seat: &Seat) -> String {
    fill(template, &[("url", url), ("key", MOCK_KEY), ("workspace", seat.env.cwd.as_str())])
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
