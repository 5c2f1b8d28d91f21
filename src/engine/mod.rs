//! Starts a box from a [`BoxSpec`] and connects it to the user's terminal. Knows nothing of history.
//!
//! A box that shares agbox's kernel runs agbox as its init, whatever the engine (`linux`). A box in
//! an engine's virtual machine cannot, and is driven through the engine alone (`container::attached`).

mod container;
mod etc;
mod host_rule;
mod layout;
#[cfg(target_os = "linux")]
mod linux;
mod network;
mod orphan;
mod signals;
mod spec;
mod terminal;

use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use camino::Utf8Path;

use self::container::{Client, Flavor};
pub use self::host_rule::HostRule;
pub use self::orphan::{Locator, stop_orphan};
pub use self::signals::Signals;
pub use self::spec::{BoxSpec, EngineChoice, Limits, Mount, Network, NetworkMode, Root};
use crate::environment::Environment;
use crate::error::{self, Hint, refusal};
use crate::ui::Ui;

pub struct Engine {
    /// `None` is the native engine.
    client: Option<Client>,
    fallback_reason: Option<String>,
}

impl Engine {
    pub fn connect(choice: EngineChoice, env: &Environment) -> Result<Self> {
        let client = match choice {
            EngineChoice::Auto => return Self::first_that_answers(env),
            EngineChoice::Docker => Some(container::discover(Flavor::Docker, env)?),
            EngineChoice::Podman => Some(container::discover(Flavor::Podman, env)?),
            EngineChoice::Native if cfg!(target_os = "linux") => None,
            EngineChoice::Native => {
                return Err(refusal("the native engine needs Linux", "use Docker or Podman"));
            }
        };
        Ok(Self { client, fallback_reason: None })
    }

    fn first_that_answers(env: &Environment) -> Result<Self> {
        // An engine that is set up but unusable is worth a word; one that is not there is not.
        let mut problems = Vec::new();
        let mut client = None;
        for flavor in [Flavor::Docker, Flavor::Podman] {
            match container::discover(flavor, env) {
                Ok(found) => {
                    client = Some(found);
                    break;
                }
                Err(error) if container::is_absent(&error) => {}
                Err(error) => problems.push(error),
            }
        }
        let mut reasons: Vec<String> = problems.iter().map(error::one_line).collect();
        if client.is_none() && reasons.is_empty() {
            reasons.push("neither Docker nor Podman is running".to_owned());
        }
        if client.is_none() && !cfg!(target_os = "linux") {
            let absent = || refusal(reasons.concat(), "install and start Docker or Podman");
            return Err(problems.into_iter().next().unwrap_or_else(absent));
        }
        Ok(Self { client, fallback_reason: (!reasons.is_empty()).then(|| reasons.join("; ")) })
    }

    /// Why `auto` chose native, or passed over a Docker that is set up but unusable.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    /// Never [`EngineChoice::Auto`].
    pub fn kind(&self) -> EngineChoice {
        self.client.as_ref().map_or(EngineChoice::Native, |client| client.facts.flavor.choice())
    }

    /// Name, version and modes. Asks the engine, which can take a tenth of a second.
    pub fn describe(&self) -> String {
        self.client
            .as_ref()
            .map_or_else(|| "native (Linux namespaces)".to_owned(), Client::describe)
    }

    /// False for an engine in a virtual machine, where [`Root::HostSystem`] cannot work.
    pub fn runs_host_system(&self) -> bool {
        self.client.as_ref().is_none_or(|client| client.facts.shares_kernel)
    }

    pub fn has_image(&self, name: &str) -> Result<bool> {
        self.client.as_ref().map_or(Ok(false), |client| client.has_image(name))
    }

    pub fn build_image(
        &self,
        tag: &str,
        dockerfile: &str,
        context: Option<&Utf8Path>,
        ui: Ui,
    ) -> Result<()> {
        let client = self.client.as_ref().ok_or_else(|| {
            refusal(
                "the native engine cannot build images",
                "it needs none; to build one anyway, use --engine docker or --engine podman",
            )
        })?;
        client.build_image(tag, dockerfile, context, ui)
    }

    pub fn locator(&self) -> Locator {
        Locator {
            kind: self.kind(),
            socket: self.client.as_ref().map(|client| client.socket.clone()),
            has_init: self.runs_host_system(),
        }
    }

    /// Does everything that can fail before the command starts. Mounts are bound from here on, so
    /// their sources may be filled but not replaced.
    pub fn prepare(&self, spec: &BoxSpec, env: &Environment, ui: Ui) -> Result<PreparedBox> {
        spec.network.check()?;
        anyhow::ensure!(!spec.command.is_empty(), "the box has no command to run");
        Ok(PreparedBox(match &self.client {
            Some(client) if !client.facts.shares_kernel => {
                Prepared::Attached(container::AttachedBox::prepare(client, spec, env, ui)?)
            }
            #[cfg(target_os = "linux")]
            client => Prepared::WithInit(linux::prepare(client.as_ref(), spec, env, ui)?),
            #[cfg(not(target_os = "linux"))]
            _ => unreachable!("only Linux has engines that share its kernel"),
        }))
    }
}

/// A box whose command has not started. Dropping it removes the box.
pub struct PreparedBox(Prepared);

enum Prepared {
    Attached(container::AttachedBox),
    #[cfg(target_os = "linux")]
    WithInit(Box<linux::Session>),
}

impl PreparedBox {
    /// Runs the command on this process's streams, and returns once nothing in the box runs and the
    /// terminal is restored. After an error the command never started, unless it is [`EngineLost`].
    pub fn run(self, signals: &Signals) -> Result<Finished> {
        match self.0 {
            Prepared::Attached(attached) => attached.run(signals),
            #[cfg(target_os = "linux")]
            Prepared::WithInit(session) => session.run(signals),
        }
    }
}

/// A box in which nothing runs any more. Dropping it waits until the engine has removed it.
pub struct Finished {
    /// The command's exit status; 128 + n if signal n ended it, or kept it from starting.
    pub status: u8,
    /// What the proxy refused, each as the `--allow` value that would admit it.
    pub refused_hosts: Vec<String>,
    /// Something tried to connect, or to look a name up, without the proxy that is the only way out.
    pub tried_directly: bool,
    _remains: Box<dyn std::any::Any>,
}

impl Finished {
    fn new(status: u8, remains: impl std::any::Any) -> Self {
        Self {
            status,
            refused_hosts: Vec::new(),
            tried_directly: false,
            _remains: Box::new(remains),
        }
    }
}

/// The command started and the engine went away, so the box may still be writing.
#[derive(Debug)]
pub struct EngineLost(anyhow::Error);

impl EngineLost {
    /// Whether this is anywhere in `error`, beneath hints and context too.
    pub fn caused(error: &anyhow::Error) -> bool {
        error.chain().any(|link| link.is::<Self>())
    }

    fn error<T>(cause: anyhow::Error) -> Result<T> {
        Err(Self(cause)).hint("check that the engine is running")
    }
}

impl fmt::Display for EngineLost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lost the box while it was running")
    }
}

impl std::error::Error for EngineLost {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.as_ref())
    }
}

/// Whether a box on [`Root::HostSystem`] has this path with no mount of its own. A link at the path
/// is not followed: ask about its target too.
pub fn host_system_covers(path: &Utf8Path) -> bool {
    #[cfg(target_os = "linux")]
    return linux::host_system_covers(path);
    #[cfg(not(target_os = "linux"))]
    return {
        let _ = path;
        false
    };
}

/// Starts to read what a box on [`Root::HostSystem`] will need, which depends on no plan.
pub fn read_ahead() {
    #[cfg(target_os = "linux")]
    linux::read_ahead();
}

/// Does agbox's job inside a box, if that is why this process was started.
pub fn in_box_main() -> Option<ExitCode> {
    #[cfg(target_os = "linux")]
    return linux::in_box_main();
    #[cfg(not(target_os = "linux"))]
    return None;
}

/// The runtime for one engine client or one run; async code goes no further than this module.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn a_box_can_be_prepared_on_another_thread() {
        fn crosses_threads<Shared: Sync, Moved: Send>() {}
        crosses_threads::<Engine, PreparedBox>();
    }

    #[test]
    fn a_lost_engine_is_told_apart_from_a_failed_start() {
        let lost = EngineLost::error::<()>(anyhow::anyhow!("reset")).context("cannot run");
        assert!(EngineLost::caused(&lost.unwrap_err()));
        assert!(!EngineLost::caused(&refusal("no such program", "install it")));
    }
}
