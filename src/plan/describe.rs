//! A plan as text, for `--dry-run`.

use std::fmt::Write;

use super::Plan;
use crate::engine::Root;

impl Plan {
    pub fn describe(&self, engine: &str) -> String {
        let (spec, identity) = (&self.spec, &self.home.identity);
        let mut text = String::new();
        let mut line =
            |label: &str, value: &dyn std::fmt::Display| _ = writeln!(text, "{label:<10} {value}");
        line(
            "harness",
            &format!("{} ({})", self.harness.name(), self.harness.manifest.source.file),
        );
        line("engine", &engine);
        line(
            "root",
            &if let Root::Image(image) = &spec.root {
                image
            } else {
                "the host's system, read-only"
            },
        );
        line("workspace", &identity.workspace.logical);
        line("directory", &spec.workdir);
        line("user", &format!("{} ({}:{})", spec.user.name, spec.user.uid, spec.user.gid));
        line("profile", &identity.profile);
        line("store", &self.harness.store());
        line("history", &format!("{:?}", identity.history).to_lowercase());
        let merges = self.harness.manifest.enabled_merges().map(|merge| merge.path.to_string());
        merges
            .filter(|path| !identity.skipped_merges.contains(path))
            .for_each(|path| line("merge", &path));
        line("network", &format!("{:?}", spec.network.mode).to_lowercase());
        spec.network.allow.iter().for_each(|host| line("allow", host));
        spec.network.publish.iter().for_each(|port| line("publish", port));
        spec.limits.memory_bytes.iter().for_each(|bytes| line("memory", &format!("{bytes} bytes")));
        spec.limits.cpus.iter().for_each(|cpus| line("cpus", cpus));
        spec.limits.processes.iter().for_each(|processes| line("processes", processes));
        for mount in &spec.mounts {
            let from = if mount.source == mount.target {
                String::new()
            } else {
                format!(" from {}", mount.source)
            };
            line(
                "mount",
                &format!("{} {}{from}", if mount.writable { "rw" } else { "ro" }, mount.target),
            );
        }
        for (name, value) in &spec.env {
            line(
                "env",
                &format!("{name}={}", if self.secrets.contains(name) { "(hidden)" } else { value }),
            );
        }
        line(
            "command",
            &shlex::try_join(spec.command.iter().map(String::as_str)).unwrap_or_default(),
        );
        text
    }
}
