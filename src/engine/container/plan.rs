//! The request that creates a container, as a pure function of the spec and the engine's facts.

use std::collections::BTreeMap;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    PortBinding,
};
use serde_json::{Value, json};

use super::{Facts, Flavor};
use crate::engine::etc;
use crate::engine::layout::Layout;
use crate::engine::{BoxSpec, NetworkMode, Root};
use crate::environment::User;

const TEMPORARY_OPTIONS: [&str; 5] = ["rw", "exec", "nosuid", "nodev", "mode=1777"];
/// Browsers crash with the default 64 MB. Only what is used takes memory.
const SHARED_MEMORY_BYTES: i64 = 1 << 30;
const CPU_PERIOD_MICROSECONDS: f64 = 100_000.0;
const LABEL: &str = "agbox.box";

/// What the container runs first.
pub enum Process {
    /// agbox's init, which is told the command and its variables later, over its socket.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Init(Vec<String>),
    /// The spec's command, under the engine's own init.
    Command { variables: BTreeMap<String, String>, terminal: Option<[usize; 2]> },
}

pub struct Plan<'a> {
    pub facts: Facts,
    pub spec: &'a BoxSpec,
    pub layout: &'a Layout,
    pub process: Process,
    /// The user's supplementary groups.
    pub groups: Vec<u32>,
}

impl Facts {
    /// The uid and gid in the box whose files belong to `user` on the host.
    pub fn ids(&self, user: &User) -> (u32, u32) {
        match (self.flavor, self.rootless) {
            // Rootless Docker maps the user to root and has no way to change that.
            (Flavor::Docker, true) => (0, 0),
            _ => (user.uid, user.gid),
        }
    }
}

impl Plan<'_> {
    pub(super) fn image(&self) -> String {
        match &self.spec.root {
            Root::HostSystem => super::images::root_image_name(self.layout),
            Root::Image(name) => name.clone(),
        }
    }

    /// An engine's network set-up is much of a start even with no network. Without it there is no
    /// `/etc/hosts`, which agbox makes only for a box that has its init.
    fn skips_network(&self) -> bool {
        self.network() == "none" && !self.is_attached()
    }

    fn is_attached(&self) -> bool {
        matches!(self.process, Process::Command { .. })
    }

    /// All of it goes in the entry point, so that neither of the image's own settings is used.
    fn entrypoint(&self) -> Vec<String> {
        match &self.process {
            Process::Init(command) => command.clone(),
            Process::Command { .. } => self.spec.command.clone(),
        }
    }

    fn variables(&self) -> BTreeMap<String, String> {
        match &self.process {
            Process::Init(_) => BTreeMap::new(),
            Process::Command { variables, .. } => variables.clone(),
        }
    }

    fn terminal(&self) -> Option<[usize; 2]> {
        match self.process {
            Process::Init(_) => None,
            Process::Command { terminal, .. } => terminal,
        }
    }

    fn workdir(&self) -> String {
        if self.is_attached() { self.spec.workdir.to_string() } else { "/".to_owned() }
    }

    fn user(&self) -> String {
        let (uid, gid) = self.facts.ids(&self.spec.user);
        format!("{uid}:{gid}")
    }

    /// A rootless engine cannot map them.
    fn groups(&self) -> Vec<String> {
        self.groups.iter().filter(|_| !self.facts.rootless).map(u32::to_string).collect()
    }

    fn network(&self) -> &'static str {
        match self.spec.network.mode {
            NetworkMode::Open if self.is_attached() => "bridge",
            NetworkMode::Open | NetworkMode::None => "none",
            NetworkMode::Host => "host",
            NetworkMode::Bridge => "bridge",
        }
    }

    /// Ports for the engine to publish; with an init, agbox serves them itself.
    fn ports(&self) -> Vec<u16> {
        if self.is_attached() { self.spec.network.published_ports() } else { Vec::new() }
    }

    /// The box's own loopback has no privileged ports, so `--allow localhost:80` can listen there.
    fn sysctls(&self) -> BTreeMap<String, String> {
        let setting = ("net.ipv4.ip_unprivileged_port_start".to_owned(), "0".to_owned());
        (self.network() == "none").then_some(setting).into_iter().collect()
    }

    fn memory(&self) -> Option<i64> {
        self.spec.limits.memory_bytes.map(|bytes| bytes.try_into().unwrap_or(i64::MAX))
    }

    fn cpu_quota(&self) -> Option<i64> {
        self.spec.limits.cpus.map(|cpus| (cpus * CPU_PERIOD_MICROSECONDS).ceil() as i64)
    }

    pub(super) fn docker_body(&self) -> ContainerCreateBody {
        let attached = Some(self.is_attached());
        let variables = self.variables().into_iter().map(|(name, value)| format!("{name}={value}"));
        ContainerCreateBody {
            image: Some(self.image()),
            entrypoint: Some(self.entrypoint()),
            env: Some(variables.collect()),
            working_dir: Some(self.workdir()),
            user: Some(self.user()),
            hostname: Some(etc::hostname()),
            labels: Some([(LABEL.to_owned(), self.spec.name.clone())].into()),
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            network_disabled: Some(self.skips_network()),
            exposed_ports: Some(self.ports().iter().map(|port| format!("{port}/tcp")).collect()),
            tty: Some(self.terminal().is_some()),
            attach_stdin: attached,
            attach_stdout: attached,
            attach_stderr: attached,
            open_stdin: attached,
            // Without it, Docker drops the output that follows the end of input.
            stdin_once: attached,
            host_config: Some(self.docker_host_config()),
            ..Default::default()
        }
    }

    fn docker_host_config(&self) -> HostConfig {
        let mounts = self.layout.binds().map(|mount| Mount {
            typ: Some(MountType::BIND),
            source: Some(mount.source.to_string()),
            target: Some(mount.target.to_string()),
            read_only: Some(!mount.writable),
            ..Default::default()
        });
        let temporary = self.layout.temporary.iter();
        let ports = self.ports().into_iter().map(|port| {
            let host_ip = Some("127.0.0.1".to_owned());
            (
                format!("{port}/tcp"),
                Some(vec![PortBinding { host_ip, host_port: Some(port.to_string()) }]),
            )
        });
        HostConfig {
            mounts: Some(mounts.collect()),
            tmpfs: Some(temporary.map(|&dir| (dir.into(), TEMPORARY_OPTIONS.join(","))).collect()),
            readonly_rootfs: Some(self.spec.root == Root::HostSystem),
            shm_size: Some(SHARED_MEMORY_BYTES),
            network_mode: Some(self.network().to_owned()),
            port_bindings: Some(ports.collect()),
            sysctls: Some(self.sysctls().into_iter().collect()),
            cap_drop: Some(vec!["ALL".to_owned()]),
            // Under SELinux the alternative is to relabel the user's files. Elsewhere it does nothing.
            security_opt: Some(vec!["no-new-privileges".to_owned(), "label=disable".to_owned()]),
            // A daemon that remaps users would make the workspace someone else's.
            userns_mode: Some("host".to_owned()),
            group_add: Some(self.groups()),
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            init: Some(self.is_attached()),
            // An attached container has to stay until its exit status is read.
            auto_remove: Some(!self.is_attached()),
            console_size: self.terminal().map(Vec::from),
            memory: self.memory(),
            memory_swap: self.memory(),
            cpu_quota: self.cpu_quota(),
            cpu_period: self.cpu_quota().map(|_| CPU_PERIOD_MICROSECONDS as i64),
            pids_limit: self.spec.limits.processes.map(i64::from),
            ..Default::default()
        }
    }

    /// The same container in the words of Podman's own API.
    pub(super) fn podman_body(&self) -> Value {
        let binds = self.layout.binds().map(|mount| {
            let options = ["rbind", if mount.writable { "rw" } else { "ro" }];
            json!({"type": "bind", "source": mount.source, "destination": mount.target, "options": options})
        });
        let temporary = self.layout.temporary.iter().map(|dir| {
            json!({"type": "tmpfs", "source": "tmpfs", "destination": dir, "options": TEMPORARY_OPTIONS})
        });
        let ports = self.ports().into_iter();
        let ports = ports
            .map(|port| json!({"host_ip": "127.0.0.1", "host_port": port, "container_port": port}));
        let limits = [
            ("memory", self.memory().map(|bytes| json!({"limit": bytes, "swap": bytes}))),
            (
                "cpu",
                self.cpu_quota()
                    .map(|quota| json!({"quota": quota, "period": CPU_PERIOD_MICROSECONDS as u64})),
            ),
            ("pids", self.spec.limits.processes.map(|count| json!({"limit": count}))),
        ];
        let limits: BTreeMap<_, _> =
            limits.into_iter().filter_map(|(name, limit)| Some((name, limit?))).collect();
        // Rootless Podman has its own default in place of a bridge.
        let network = if self.network() == "bridge" { "default" } else { self.network() };
        json!({
            "name": self.spec.name,
            "image": self.image(),
            "entrypoint": self.entrypoint(),
            "env": self.variables(),
            "httpproxy": false,
            "work_dir": self.workdir(),
            "user": self.user(),
            "groups": self.groups(),
            "userns": {"nsmode": if self.facts.rootless { "keep-id" } else { "host" }},
            // Podman fills in the mapping for `keep-id` only if there is one to fill.
            "idmappings": self.facts.rootless.then(|| json!({})),
            "manage_password": false,
            "use_image_hosts": self.skips_network(),
            "hostname": etc::hostname(),
            "labels": {LABEL: self.spec.name},
            "healthconfig": {"Test": ["NONE"]},
            "systemd": "false",
            "terminal": self.terminal().is_some(),
            "stdin": self.is_attached(),
            "init": self.is_attached(),
            "remove": !self.is_attached(),
            "mounts": binds.chain(temporary).collect::<Vec<_>>(),
            "read_only_filesystem": self.spec.root == Root::HostSystem,
            "shm_size": SHARED_MEMORY_BYTES,
            "netns": {"nsmode": network},
            "portmappings": ports.collect::<Vec<_>>(),
            "sysctl": self.sysctls(),
            "cap_drop": ["ALL"],
            "no_new_privileges": true,
            "selinux_opts": ["disable"],
            "log_configuration": {"driver": "none"},
            "resource_limits": (!limits.is_empty()).then_some(limits),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AWKWARD: &str = "/w/a,b:c \"d\"=é";

    /// The request for a box with one awkward mount and one secret.
    fn request(flavor: Flavor, rootless: bool) -> Value {
        let mut layout = Layout::default();
        layout.add_read_only(AWKWARD, AWKWARD);
        let spec = BoxSpec { env: [("KEY".into(), "secret".into())].into(), ..BoxSpec::for_test() };
        let plan = Plan {
            facts: Facts { flavor, rootless, shares_kernel: true },
            spec: &spec,
            layout: &layout,
            process: Process::Init(vec!["/init".to_owned()]),
            groups: vec![44],
        };
        match flavor {
            Flavor::Docker => serde_json::to_value(plan.docker_body()).unwrap(),
            Flavor::Podman => plan.podman_body(),
        }
    }

    #[test]
    fn files_belong_to_the_user_on_rootless_engines_too() {
        assert_eq!(request(Flavor::Docker, false)["User"], "1234:1234");
        assert_eq!(request(Flavor::Docker, true)["User"], "0:0");
        for (rootless, mode, groups) in
            [(false, "host", json!(["44"])), (true, "keep-id", json!([]))]
        {
            let podman = request(Flavor::Podman, rootless);
            assert_eq!(podman["user"], "1234:1234");
            assert_eq!(podman["userns"]["nsmode"], mode);
            assert_eq!(podman["idmappings"].is_object(), rootless);
            assert_eq!(podman["groups"], groups);
        }
    }

    #[test]
    fn selinux_is_suited_without_relabelling() {
        let docker = &request(Flavor::Docker, false)["HostConfig"];
        assert_eq!(docker["SecurityOpt"], json!(["no-new-privileges", "label=disable"]));
        assert_eq!(docker["Binds"], Value::Null);
        let mount = json!({"Type": "bind", "Source": AWKWARD, "Target": AWKWARD, "ReadOnly": true});
        assert_eq!(docker["Mounts"], json!([mount]));

        let podman = request(Flavor::Podman, false);
        assert_eq!(podman["selinux_opts"], json!(["disable"]));
        assert_eq!(podman["mounts"][0]["options"], json!(["rbind", "ro"]));
        assert_eq!(podman["mounts"][0]["destination"], AWKWARD);
    }

    #[test]
    fn the_engine_is_never_told_the_variables() {
        for flavor in [Flavor::Docker, Flavor::Podman] {
            assert!(!request(flavor, false).to_string().contains("secret"));
        }
    }
}
