//! Turns flags, variables, config and a manifest into one plain plan, once, at the start.
//! Making a plan reads the host and changes nothing.

pub mod config;
mod describe;
pub mod guard;
pub mod lists;
mod mounts;
pub mod program;
pub mod repository;
mod variables;
pub mod workspace;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use self::config::{HistoryMode, Settings};
use self::guard::Guard;
use self::mounts::{Generated, Mounts};
use self::program::Program;
use self::repository::Repository;
use self::variables::Variables;
use self::workspace::{Workspace, resolve};
use crate::engine::{BoxSpec, Limits, Mount, Network, Root};
use crate::environment::Environment;
use crate::error::refusal;
use crate::manifest::{Harness, Library, SlugEncoding};
use crate::profile::Profile;
use crate::state::{BoxHome, Identity, State};

/// In the box home: links to the harness and its interpreter, first on the box's `PATH`.
pub const COMMAND_DIR: &str = ".agbox/bin";
const LINKABLE_CONFIG: [&str; 4] = ["*", "manifests/*", "profiles/*", "profiles/*/profile.toml"];
const SSH_AGENT_SOCKET: &str = ".agbox/ssh-agent.sock";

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

/// The harness, workspace and settings that a command is about.
pub struct Subject {
    pub harness: Harness,
    pub workspace: Workspace,
    pub settings: Settings,
}

impl Subject {
    pub fn resolve(harness: Option<&str>, flags: Settings, env: &Environment) -> Result<Self> {
        let workspace = Workspace::find(env)?;
        let settings = flags.resolve(env, &workspace)?;
        let harness = Library::open(env)?.harness(harness.or(settings.harness.as_deref()), env)?;
        Ok(Self { harness, workspace, settings })
    }

    /// The directories that no box may have, with what each is. Fails if the workspace is one.
    pub fn check_workspace(&self, env: &Environment) -> Result<Vec<(Utf8PathBuf, String)>> {
        let own = [
            (env.state_dir(), "agbox's state"),
            (env.config_dir(), "agbox's config"),
            (env.cache_dir(), "agbox's cache"),
        ];
        let mut private: Vec<_> = own.map(|(dir, what)| (dir, what.to_owned())).into();
        // A box that could edit what a link here leads to could widen what the next box gets.
        let linked = lists::expand(&env.config_dir(), &LINKABLE_CONFIG.map(str::to_owned));
        private.extend(
            linked
                .into_iter()
                .filter(|path| path.is_symlink())
                .map(|path| (path, "agbox's config".to_owned())),
        );
        let library = Library::open(env)?;
        let others = library
            .names()
            .filter(|name| *name != self.harness.name())
            .filter_map(|name| library.harness(Some(name), env).ok());
        let store = |harness: &Harness| {
            (harness.store().to_owned(), format!("the store of {}", harness.name()))
        };
        private.push(store(&self.harness));
        private.extend(others.map(|harness| store(&harness)));
        self.workspace.check(env, &private).map(|()| private)
    }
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
        let private = subject.check_workspace(env)?;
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

        let cwd = resolve(&env.cwd);
        let mut mounts = Mounts::new(env, &workspace, &private, &run_dir, on_host_system);
        mount_history(&mut mounts, &home, &harness);
        let guard = mount_workspace(&mut mounts, &workspace, &cwd);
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

/// The host's directories that a `shared` box gets whole.
pub fn shared_directories(harness: &Harness) -> BTreeSet<Utf8PathBuf> {
    let manifest = &harness.manifest;
    let patterns = manifest.parts.iter().filter(|part| part.is_shareable()).map(|part| &part.path);
    patterns
        .chain(&manifest.conversation.lock)
        .map(|pattern| harness.store().join(pattern.top()))
        .collect()
}

fn mount_history(mounts: &mut Mounts<'_>, home: &BoxHome, harness: &Harness) {
    home.areas().into_iter().for_each(|(target, source)| mounts.add(source, target, true));
    if home.identity.history == HistoryMode::Shared {
        shared_directories(harness)
            .into_iter()
            .for_each(|dir| mounts.add(resolve(&dir), dir, true));
    }
    for seed in harness.manifest.seeds.iter().filter(|seed| seed.is_system_file()) {
        mounts.add_generated(Utf8Path::new(&seed.path), seed.content.clone().into_bytes(), 0o644);
    }
}

fn mount_workspace(mounts: &mut Mounts<'_>, workspace: &Workspace, cwd: &Utf8Path) -> Guard {
    mounts.add(&workspace.resolved, &workspace.resolved, true);
    let repository = Repository::at(&workspace.resolved);
    // Also when it is inside the workspace: as a mount point it cannot be swapped for a copy.
    repository
        .iter()
        .for_each(|repository| mounts.add(&repository.common_dir, &repository.common_dir, true));
    Guard::new(workspace, cwd, repository.as_ref())
}

fn mount_ssh_agent(
    mounts: &mut Mounts<'_>,
    public: &mut Variables,
    env: &Environment,
) -> Result<()> {
    let socket =
        env.var("SSH_AUTH_SOCK").and_then(|socket| Utf8Path::new(socket).canonicalize_utf8().ok());
    let socket = socket.ok_or_else(|| {
        refusal("SSH_AUTH_SOCK names no SSH agent", "start one, or drop --ssh-agent")
    })?;
    let target = env.user.home.join(SSH_AGENT_SOCKET);
    public.insert("SSH_AUTH_SOCK".to_owned(), target.to_string());
    mounts.add(socket, target, true);
    mounts.show(&env.user.home.join(".ssh/known_hosts"));
    Ok(())
}

/// Harnesses key history by `PWD`, by the resolved directory, or by its place below `HOME` or
/// `TMPDIR`. A box has none of the host's links, so each spelling is a mount of its own.
fn mount_spellings(
    mounts: &mut Mounts<'_>,
    public: &mut Variables,
    home: &BoxHome,
    harness: &Harness,
    env: &Environment,
) {
    let (workspace, slugs) = (&home.identity.workspace, &harness.roots.slugs);
    mounts.add_spelling(&workspace.resolved, &workspace.logical);
    if let Some((link, target)) = &workspace.shortcut {
        mounts.add_spelling(target, link);
        mounts.add(target, link, true);
    }
    mounts.add_spelling(&env.user.home, &slugs.home);
    mounts.add_spelling(&slugs.home, &env.user.home);
    public.insert("PWD".to_owned(), env.cwd.to_string());
    public.insert("HOME".to_owned(), env.user.home.to_string());
    if harness.manifest.conversation.slug == Some(SlugEncoding::HomeRelative) {
        public.insert("HOME".to_owned(), slugs.home.to_string());
        public.insert("TMPDIR".to_owned(), slugs.temp.to_string());
        if slugs.temp != "/tmp" && slugs.temp != slugs.home && !workspace.contains(&slugs.temp) {
            mounts.add(crate::state::temp_of(mounts.run_dir()), &slugs.temp, true);
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{scratch, write};

    #[test]
    fn a_workspace_that_holds_the_linked_config_file_is_refused() {
        let home = scratch();
        let env = Environment::for_test(&home.path, &home.path.join("dotfiles"));
        write(&env.cwd.join("agbox.toml"), "");
        let check = || Subject::resolve(None, Settings::default(), &env)?.check_workspace(&env);
        assert!(check().is_ok());
        std::fs::create_dir_all(env.config_dir()).unwrap();
        std::os::unix::fs::symlink(env.cwd.join("agbox.toml"), config::config_file(&env)).unwrap();
        assert!(check().is_err());
    }
}
