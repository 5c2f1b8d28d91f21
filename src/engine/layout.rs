//! The box's file tree as a value: what is mounted where.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
#[cfg(target_os = "linux")]
use camino::Utf8Path;
use camino::Utf8PathBuf;

use super::{BoxSpec, Mount};

#[derive(Debug, Default)]
pub(super) struct Layout {
    /// By target, which puts every mount after the one that it lies in.
    binds: BTreeMap<Utf8PathBuf, Mount>,
    /// Empty, writable and gone with the box.
    pub temporary: Vec<&'static str>,
    /// Links in `/`, from name to relative target.
    pub links: BTreeMap<String, Utf8PathBuf>,
}

impl Layout {
    /// Adds a mount, in place of any other at its target.
    pub fn add(&mut self, mount: Mount) {
        self.temporary.retain(|dir| mount.target != *dir);
        self.binds.insert(mount.target.clone(), mount);
    }

    pub fn add_read_only(
        &mut self,
        source: impl Into<Utf8PathBuf>,
        target: impl Into<Utf8PathBuf>,
    ) {
        self.add(Mount { source: source.into(), target: target.into(), writable: false });
    }

    /// Adds the spec's own mounts. Podman would create a missing source, as root.
    pub fn add_spec(&mut self, spec: &BoxSpec) -> Result<()> {
        for mount in &spec.mounts {
            mount.source.metadata().with_context(|| format!("cannot mount {}", mount.source))?;
            self.add(mount.clone());
        }
        Ok(())
    }

    pub fn binds(&self) -> impl Iterator<Item = &Mount> {
        self.binds.values()
    }
}

#[cfg(target_os = "linux")]
impl Layout {
    pub fn has(&self, target: impl AsRef<Utf8Path>) -> bool {
        self.binds.contains_key(target.as_ref())
    }

    /// The innermost mount strictly above `target`, and the host path that it shows there.
    pub fn beneath(&self, target: &Utf8Path) -> Option<(&Mount, Utf8PathBuf)> {
        let mut above = target.ancestors().skip(1).take_while(|dir| !self.is_temporary(dir));
        let outer = above.find_map(|dir| self.binds.get(dir))?;
        Some((outer, outer.source.join(target.strip_prefix(&outer.target).ok()?)))
    }

    fn is_temporary(&self, dir: &Utf8Path) -> bool {
        self.temporary.contains(&dir.as_str())
    }

    /// Drops each mount that shows what would be there without it.
    pub fn prune(&mut self) {
        let redundant = |mount: &&Mount| {
            let outer = self.beneath(&mount.target);
            // A writable one is not redundant: being a mount point keeps it from being renamed.
            outer.is_some_and(|(outer, shown)| {
                !outer.writable && !mount.writable && shown == mount.source
            })
        };
        let targets: Vec<_> = self.binds().filter(redundant).map(|m| m.target.clone()).collect();
        self.binds.retain(|target, _| !targets.contains(target));
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_mounts_that_change_nothing_are_pruned() {
        let mut layout = Layout::default();
        layout.add(Mount { source: "/opt/w".into(), target: "/opt/w".into(), writable: true });
        for path in ["/opt", "/opt/tool", "/opt/w/.git/config", "/optional"] {
            layout.add_read_only(path, path);
        }
        layout.add_read_only("/elsewhere", "/opt/other");
        layout.prune();
        let targets: Vec<_> = layout.binds().map(|mount| mount.target.as_str()).collect();
        assert_eq!(targets, ["/opt", "/opt/other", "/opt/w", "/opt/w/.git/config", "/optional"]);
    }
}
