//! The plain value that describes one box, the same for every engine.

use std::collections::BTreeMap;
use std::time::Duration;

use camino::Utf8PathBuf;
use serde::{Deserialize, Serialize};

use crate::environment::User;

#[derive(Clone, Debug)]
pub struct BoxSpec {
    /// Unique to the run, so that a later command can stop this box if agbox is killed.
    pub name: String,
    pub root: Root,
    /// In any order. Every source exists, and so does every mount point that lies in another mount.
    pub mounts: Vec<Mount>,
    /// Values can be secrets: they go on no command line and into no message.
    pub env: BTreeMap<String, String>,
    pub user: User,
    pub workdir: Utf8PathBuf,
    pub command: Vec<String>,
    pub network: Network,
    pub limits: Limits,
    /// How long the command has to exit after it was asked to, before it is killed.
    pub grace: Duration,
    /// An empty private directory for this run's generated files and sockets; the caller removes it.
    pub scratch: Utf8PathBuf,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EngineChoice {
    /// The first of Docker, Podman and native that answers
    #[default]
    Auto,
    Docker,
    Podman,
    /// Linux namespaces, with no daemon
    Native,
}

impl std::fmt::Display for EngineChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Root {
    /// The host's own `/usr`, `/opt` and a chosen part of `/etc`, read-only.
    HostSystem,
    Image(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: Utf8PathBuf,
    pub target: Utf8PathBuf,
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum NetworkMode {
    /// The outside through agbox's proxy, but nothing that listens on this machine
    #[default]
    Open,
    /// No network
    None,
    /// The host's network, loopback services included
    Host,
    /// Docker's or Podman's own network: any protocol, link-local addresses included
    Bridge,
}

#[derive(Clone, Debug, Default)]
pub struct Network {
    pub mode: NetworkMode,
    /// When not empty, the only hosts that the box may reach: `host`, `*.host` or `host:port`.
    pub allow: Vec<String>,
    /// Ports of the box that are served on the host's loopback.
    pub publish: Vec<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub cpus: Option<f64>,
    pub processes: Option<u32>,
}

#[cfg(test)]
impl BoxSpec {
    /// `true` on the host's system, as an ordinary user, with no mounts.
    pub(super) fn for_test() -> Self {
        Self {
            name: "agbox-test".to_owned(),
            root: Root::HostSystem,
            mounts: Vec::new(),
            env: BTreeMap::new(),
            user: crate::environment::Environment::for_test("/home/t".into(), "/".into()).user,
            workdir: "/".into(),
            command: vec!["true".to_owned()],
            network: Network::default(),
            limits: Limits::default(),
            grace: Duration::from_secs(1),
            scratch: "/nonexistent".into(),
        }
    }
}
