//! The files that agbox makes for a box's `/etc`.

use std::collections::BTreeMap;
use std::{fs, io};

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};

use super::layout::Layout;
use crate::environment::User;

/// Entries by their path beneath `/etc`.
#[derive(Clone)]
pub(super) struct Etc(BTreeMap<Utf8PathBuf, Entry>);

#[derive(Clone)]
pub(super) enum Entry {
    File(bytes::Bytes),
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Link(Utf8PathBuf),
}

impl Etc {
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
        let mut etc = Self(BTreeMap::new());
        etc.add("passwd", Entry::File(passwd.into()));
        etc.add("group", Entry::File(group.into()));
        etc
    }

    /// The first entry for a name is the one that stays.
    pub fn add(&mut self, name: impl Into<Utf8PathBuf>, entry: Entry) {
        self.0.entry(name.into()).or_insert(entry);
    }

    /// Drops what a mount replaces, so that nothing is written into a mount or made through a link.
    #[cfg(target_os = "linux")]
    pub fn give_way_to(&mut self, layout: &Layout) {
        let targets = layout.binds().filter_map(|mount| mount.target.strip_prefix("/etc").ok());
        for target in targets {
            self.0.retain(|name, _| !name.starts_with(target) && !target.starts_with(name));
        }
    }

    pub fn write(&self, dir: &Utf8Path) -> Result<()> {
        for (name, entry) in &self.0 {
            let path = dir.join(name);
            let written = create_parent(&path).and_then(|()| match entry {
                Entry::File(content) => fs::write(&path, content),
                Entry::Link(target) => std::os::unix::fs::symlink(target, &path),
            });
            written.with_context(|| format!("cannot write {path}"))?;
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

pub(super) fn create_parent(path: &Utf8Path) -> io::Result<()> {
    path.parent().filter(|parent| !parent.exists()).map_or(Ok(()), fs::create_dir_all)
}

/// A box keeps the host's name: some harnesses derive the key of their login from it.
pub(super) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::BoxSpec;

    #[test]
    fn the_user_comes_first_even_as_uid_zero() {
        let user = User { home: "/a:b\nc".into(), ..BoxSpec::for_test().user };
        let etc = Etc::accounts(&user, (0, 0), "/bin/sh");
        let Entry::File(passwd) = &etc.0[Utf8Path::new("passwd")] else { panic!("not a file") };
        assert!(passwd.starts_with(b"tester:x:0:0::/a_b_c:/bin/sh\n"));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn nothing_is_generated_in_or_above_a_mount() {
        let mut etc = Etc::accounts(&BoxSpec::for_test().user, (1, 1), "/bin/sh");
        etc.add("ssh/ssh_config", Entry::File(Default::default()));
        etc.add("fonts", Entry::Link("/usr/share/fonts".into()));
        let mut layout = Layout::default();
        for target in ["/etc/group", "/etc/ssh", "/etc/fonts/mine", "/etc/pass"] {
            layout.add_read_only("/source", target);
        }
        etc.give_way_to(&layout);
        assert_eq!(etc.0.keys().collect::<Vec<_>>(), ["passwd"]);
    }
}
