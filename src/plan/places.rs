//! Where a box gets its home, its workspace and its SSH agent, under each of their spellings.

use std::collections::BTreeSet;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use super::config::HistoryMode;
use super::mounts::Mounts;
use super::repository::Repository;
use super::variables::Variables;
use super::workspace::{Workspace, resolve};
use crate::environment::Environment;
use crate::error::refusal;
use crate::manifest::{Harness, SlugEncoding};
use crate::state::BoxHome;

const SSH_AGENT_SOCKET: &str = ".agbox/ssh-agent.sock";

/// The host's directories that a `shared` box gets whole.
pub fn shared_directories(harness: &Harness) -> BTreeSet<Utf8PathBuf> {
    let manifest = &harness.manifest;
    let patterns = manifest.parts.iter().filter(|part| part.is_shareable()).map(|part| &part.path);
    patterns
        .chain(&manifest.conversation.lock)
        .map(|pattern| harness.store().join(pattern.top()))
        .collect()
}

pub fn mount_history(mounts: &mut Mounts<'_>, home: &BoxHome, harness: &Harness) {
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

pub fn mount_workspace(
    mounts: &mut Mounts<'_>,
    workspace: &Workspace,
    repository: Option<&Repository>,
) {
    mounts.add(&workspace.resolved, &workspace.resolved, true);
    // Also when it is inside the workspace: as a mount point it cannot be swapped for a copy.
    if let Some(Repository { common_dir, .. }) = repository {
        mounts.add(common_dir, common_dir, true);
    }
}

pub fn mount_ssh_agent(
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
pub fn mount_spellings(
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
