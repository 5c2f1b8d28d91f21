//! Turns flags, variables, config and a manifest into one plain plan, once, at the start.
//! Making a plan reads the host and changes nothing.

pub mod config;
mod describe;
pub mod guard;
pub mod lists;
mod mounts;
mod places;
pub mod program;
pub mod repository;
mod subject;
mod variables;
pub mod workspace;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use camino::Utf8PathBuf;

use self::config::Settings;
use self::guard::Guard;
use self::mounts::{Generated, Mounts};
pub use self::places::shared_directories;
use self::places::{mount_history, mount_spellings, mount_ssh_agent, mount_workspace};
use self::program::Program;
use self::repository::Repository;
pub use self::subject::Subject;
use self::workspace::resolve;
use crate::engine::{BoxSpec, Limits, Mount, Network, Root};
use crate::environment::Environment;
use crate::error::refusal;
use crate::manifest::{Harness, Library};
use crate::profile::Profile;
use crate::state::{BoxHome, Identity, State};

/// In the box home: links to the harness and its interpreter, first on the box's `PATH`.
pub const COMMAND_DIR: &str = ".agbox/bin";

/// What the user asked for.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub harness: Option<String>,
    pub settings: Settings,
    /// The harness's arguments, or for a shell the command to run instead.
    pub args: Vec<String>,
    pub shell: bool,
    pub dry_run: bool,
    /// The `allow` rules do not bring the harness's own hosts with them.
    pub allowed_only: bool,
    pub extra_mounts: Vec<Mount>,
}

pub struct Plan {
    pub harness: Harness,
    pub home: BoxHome,
    pub profile: Profile,
    /// Whether MCP servers and hooks are mirrored.
    pub extensions: bool,
    pub spec: BoxSpec,
    /// The names in `spec.env` whose values are never shown.
    pub secrets: BTreeSet<String>,
    pub run_dir: Utf8PathBuf,
    pub generated: Vec<Generated>,
    /// `None` in an image, and for a shell when the harness is not installed.
    pub program: Option<Program>,
    pub guard: Guard,
    /// The conversations that the harness's arguments name.
    pub asked: Vec<String>,
}

impl Plan {
    pub fn new(subject: Subject, request: &Request, env: &Environment) -> Result<Self> {
        let cwd = resolve(&env.cwd);
        let look_around = || {
            let repository = Repository::at(&subject.workspace.resolved);
            (Guard::new(&subject.workspace, &cwd, repository.as_ref()), repository)
        };
        let (private, (guard, repository)) =
            rayon::join(|| subject.check_workspace(env), look_around);
        let private = private?;
        if !request.shell {
            check_arguments(&subject.harness, &request.args)?;
        }
        let Subject { harness, workspace, settings } = subject;
        let profile = Profile::open(env, settings.profile.as_deref())?;
        let home = State::new(env).box_home(Identity {
            workspace: workspace.clone(),
            harness: harness.name().to_owned(),
            profile: profile.name.clone(),
            history: settings.history.unwrap_or_default(),
            roots: harness.roots.clone(),
            skipped_merges: skipped_merges(&settings, env)?,
        });
        let run_dir = home.new_run_dir();
        let on_host_system = settings.image.is_none();
        let program = match on_host_system.then(|| Program::find(&harness, env, &workspace)) {
            Some(Err(_)) if request.shell => None,
            program => program.transpose()?,
        };

        let mut mounts = Mounts::new(env, &workspace, &private, &run_dir, on_host_system);
        mount_history(&mut mounts, &home, &harness);
        mount_workspace(&mut mounts, &workspace, repository.as_ref());
        let mut public = variables::public(env, &harness, &mut mounts);
        if on_host_system {
            public.extend(mounts.add_toolchains());
            program
                .iter()
                .flat_map(|program| &program.needs)
                .for_each(|path| _ = mounts.show(path));
            public.insert(
                "PATH".to_owned(),
                variables::path(env, &mounts, &env.user.home.join(COMMAND_DIR)),
            );
        }
        public.insert("SHELL".to_owned(), variables::shell(env, &mounts));
        if settings.ssh_agent == Some(true) {
            mount_ssh_agent(&mut mounts, &mut public, env)?;
        }
        settings.mount.iter().try_for_each(|asked| mounts.add_asked(asked))?;
        request
            .extra_mounts
            .iter()
            .for_each(|mount| mounts.add(&mount.source, &mount.target, mount.writable));
        mounts.add_guarded(&guard);
        mount_spellings(&mut mounts, &mut public, &home, &harness, env);
        let (mounts, generated) = mounts.finish();

        let secret = variables::secret(env, &harness, &profile, &settings.env)?;
        let secrets = secret.keys().cloned().collect();
        let spec = BoxSpec {
            name: run_dir.file_name().unwrap_or_default().to_owned(),
            command: command(request, &harness, program.as_ref(), &public["SHELL"], env),
            root: settings.image.clone().map_or(Root::HostSystem, Root::Image),
            mounts,
            env: public.into_iter().chain(secret).collect(),
            user: env.user.clone(),
            workdir: cwd,
            network: network(&harness, &settings, request)?,
            limits: Limits {
                memory_bytes: settings.memory.map(|size| size.0),
                cpus: settings.cpus,
                processes: settings.processes,
            },
            grace: Duration::from_secs(
                settings.grace.unwrap_or(harness.manifest.program.grace_seconds),
            ),
            scratch: crate::state::scratch_of(&run_dir),
        };
        let asked =
            if request.shell { Vec::new() } else { asked_conversations(&harness, &request.args) };
        let extensions = settings.extensions == Some(true);
        Ok(Self {
            harness,
            home,
            profile,
            extensions,
            spec,
            secrets,
            run_dir,
            generated,
            program,
            guard,
            asked,
        })
    }
}

fn command(
    request: &Request,
    harness: &Harness,
    program: Option<&Program>,
    shell: &str,
    env: &Environment,
) -> Vec<String> {
    let name = &harness.manifest.program.command;
    let first = match program {
        _ if request.shell => request.args.is_empty().then(|| shell.to_owned()),
        Some(program) if program.commands.values().any(|real| *real == program.path) => {
            Some(program.path.to_string())
        }
        // Through a link of its own name, which a launcher shared by several programs goes by.
        Some(_) => {
            Some(env.user.home.join(COMMAND_DIR).join(crate::files::split(name).1).into_string())
        }
        None => Some(name.clone()),
    };
    first.into_iter().chain(request.args.iter().cloned()).collect()
}

fn network(harness: &Harness, settings: &Settings, request: &Request) -> Result<Network> {
    let has_rules = !settings.allow.is_empty();
    anyhow::ensure!(
        has_rules || !request.allowed_only,
        refusal("--allowed-only needs a host to allow", "add --allow HOST, or use --network none")
    );
    let own_hosts =
        harness.manifest.program.hosts.iter().filter(|_| has_rules && !request.allowed_only);
    let network = Network {
        mode: settings.network.unwrap_or_default(),
        allow: settings.allow.iter().chain(own_hosts).cloned().collect(),
        publish: settings.publish.clone(),
    };
    network.check().map(|()| network)
}

/// A config file serves every harness, so a name is a fault only if none of them merges it.
fn skipped_merges(settings: &Settings, env: &Environment) -> Result<Vec<String>> {
    for name in &settings.skip_merge {
        let library = Library::open(env)?;
        let mut merges = library
            .names()
            .filter_map(|harness| library.find(Some(harness)).ok())
            .flat_map(|manifest| manifest.merges);
        let hint = "`agbox run --dry-run` lists the merged files";
        anyhow::ensure!(
            merges.any(|merge| merge.path.as_str() == name),
            refusal(format!("no harness merges a file named `{name}`"), hint)
        );
    }
    Ok(settings.skip_merge.clone())
}

fn check_arguments(harness: &Harness, args: &[String]) -> Result<()> {
    let refused = &harness.manifest.program.refused_flags;
    let mut flags =
        args.iter().take_while(|arg| *arg != "--").filter_map(|arg| arg.split('=').next());
    match flags.find_map(|flag| refused.get_key_value(flag)) {
        Some((flag, hint)) => Err(refusal(
            format!(
                "with {flag}, {} keeps its history where agbox would not save it",
                harness.name()
            ),
            hint,
        )),
        None => Ok(()),
    }
}

/// A value that does not have the shape of an id is the harness's own business: a title, say.
fn asked_conversations(harness: &Harness, args: &[String]) -> Vec<String> {
    let manifest = &harness.manifest;
    let is_flag = |word: &str| manifest.program.resume_flags.iter().any(|flag| flag == word);
    let apart = args.windows(2).filter(|pair| is_flag(&pair[0])).map(|pair| pair[1].as_str());
    let joined = args
        .iter()
        .filter_map(|arg| arg.split_once('='))
        .filter(|(flag, _)| is_flag(flag))
        .map(|(_, id)| id);
    let is_id =
        |text: &&str| manifest.parts.iter().any(|part| part.main && part.path.accepts_id(text));
    apart.chain(joined).filter(is_id).map(str::to_owned).collect()
}
