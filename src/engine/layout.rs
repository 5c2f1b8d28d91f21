//! The box's file tree as a value: what is bound where, and the generated files of `/etc`.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};

use super::{BoxSpec, Mount};
use crate::environment::User;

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

/// Files for the box's `/etc`, by their path beneath it.
pub(super) struct EtcFiles(pub BTreeMap<&'static str, String>);

impl EtcFiles {
    /// `passwd` and `group`, in which the user has the ids that the box will see.
    pub fn accounts(user: &User, (uid, gid): (u32, u32), shell: &str) -> Self {
        let field = |text: &str| text.replace([':', '\n'], "_");
        let (name, home) = (field(&user.name), field(user.home.as_str()));
        let mut passwd = format!("{name}:x:{uid}:{gid}::{home}:{shell}\n");
        let mut group = format!("{name}:x:{gid}:\n");
        for (other, id) in [("root", 0), ("nobody", 65534)] {
            if other != name {
                passwd += &format!("{other}:x:{id}:{id}::/nonexistent:/bin/false\n");
                group += &format!("{other}:x:{id}:\n");
            }
        }
        Self(BTreeMap::from([("passwd", passwd), ("group", group)]))
    }

    pub fn write(&self, dir: &Utf8Path) -> Result<()> {
        for (name, content) in &self.0 {
            let path = dir.join(name);
            create_parent(&path)
                .and_then(|()| fs::write(&path, content))
                .with_context(|| format!("cannot write {path}"))?;
        }
        Ok(())
    }

    /// Lays the files over an image's own.
    pub fn mount_each(&self, scratch: &Utf8Path, layout: &mut Layout) -> Result<()> {
        let dir = scratch.join("etc");
        self.write(&dir)?;
        self.0.keys().for_each(|name| layout.add_read_only(dir.join(name), format!("/etc/{name}")));
        Ok(())
    }
}

pub(super) fn create_parent(path: &Utf8Path) -> std::io::Result<()> {
    path.parent().filter(|parent| !parent.exists()).map_or(Ok(()), fs::create_dir_all)
}

pub(super) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

#[cfg(test)]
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

    #[test]
    fn the_user_comes_first_even_as_uid_zero() {
        let user = User { home: "/a:b\nc".into(), ..BoxSpec::for_test().user };
        let files = EtcFiles::accounts(&user, (0, 0), "/bin/sh").0;
        assert_eq!(files["passwd"].lines().next(), Some("tester:x:0:0::/a_b_c:/bin/sh"));
    }
}
