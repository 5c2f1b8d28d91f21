//! Everything of the host that a box can see.

use std::collections::BTreeMap;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};

use super::guard::Guard;
use super::lists::{LISTS, expand};
use super::workspace::{Workspace, resolve};
use crate::engine::{Mount, host_system_covers};
use crate::environment::Environment;
use crate::error::refusal;
use crate::files::Tree;

const MAX_GUARDED_BYTES: u64 = 4 << 20;

/// A file that is written in the run's directory at launch, and mounted from there.
#[derive(Clone, Debug)]
pub struct Generated {
    pub path: Utf8PathBuf,
    pub content: Vec<u8>,
    pub mode: u32,
}

pub struct Mounts<'a> {
    env: &'a Environment,
    workspace: &'a Workspace,
    /// Stores and agbox's own directories, with what each is.
    private: Vec<(Utf8PathBuf, &'a str)>,
    run_dir: &'a Utf8Path,
    on_host_system: bool,
    by_target: BTreeMap<Utf8PathBuf, Mount>,
    generated: Vec<Generated>,
}

impl<'a> Mounts<'a> {
    pub fn new(
        env: &'a Environment,
        workspace: &'a Workspace,
        private: &'a [(Utf8PathBuf, String)],
        run_dir: &'a Utf8Path,
        on_host_system: bool,
    ) -> Self {
        let private = private.iter().map(|(dir, what)| (resolve(dir), what.as_str()));
        let private =
            [(resolve(&env.user.home), "your home directory")].into_iter().chain(private).collect();
        Self {
            env,
            workspace,
            private,
            run_dir,
            on_host_system,
            by_target: BTreeMap::new(),
            generated: Vec::new(),
        }
    }

    pub fn run_dir(&self) -> &Utf8Path {
        self.run_dir
    }

    pub fn add(
        &mut self,
        source: impl Into<Utf8PathBuf>,
        target: impl Into<Utf8PathBuf>,
        writable: bool,
    ) {
        let mount = Mount { source: source.into(), target: target.into(), writable };
        self.by_target.insert(mount.target.clone(), mount);
    }

    pub fn add_generated(&mut self, target: &Utf8Path, content: Vec<u8>, mode: u32) {
        let path = self.run_dir.join(format!("file{}", self.generated.len()));
        self.add(&path, target, false);
        self.generated.push(Generated { path, content, mode });
    }

    /// Whether the box has the host's own `path`.
    pub fn shows(&self, path: &Utf8Path) -> bool {
        match path.ancestors().find_map(|dir| self.by_target.get(dir)) {
            Some(mount) => mount.source == mount.target || mount.source == resolve(&mount.target),
            None => self.on_host_system && host_system_covers(path),
        }
    }

    /// Shows a path read-only, unless it is there already, is missing, or would expose the home.
    pub fn show(&mut self, path: &Utf8Path) -> bool {
        let Some(source) =
            self.workspace.resolve_trusted(path).filter(|source| self.exposed_by(source).is_none())
        else {
            return false;
        };
        match (self.shows(path), self.shows(&source)) {
            (true, true) => {}
            // A link that is shown already cannot be mounted over, so its target is shown instead.
            (true, false) => self.add(&source, &source, false),
            (false, _) => self.add(source, path, false),
        }
        true
    }

    fn exposed_by(&self, source: &Utf8Path) -> Option<&str> {
        self.private.iter().find(|(dir, _)| dir.starts_with(source)).map(|(_, what)| *what)
    }

    /// `PATH`, `PATH:ro` or `PATH:rw`, as the user wrote it.
    pub fn add_asked(&mut self, asked: &str) -> Result<()> {
        let (path, writable) = match asked.strip_suffix(":rw") {
            Some(path) => (path, true),
            None => (asked.strip_suffix(":ro").unwrap_or(asked), false),
        };
        let target = self.env.absolute(path);
        let refuse =
            |reason: &str, hint| Err(refusal(format!("cannot mount {target}: {reason}"), hint));
        let Some(source) = self.workspace.resolve_trusted(&target) else {
            return match target.exists() {
                true => refuse(
                    "a link in the workspace leads out of it",
                    "name the link's target instead",
                ),
                false => refuse(
                    "it does not exist",
                    "create it, or correct the setting: PATH or PATH:rw, mounted at the same path",
                ),
            };
        };
        let is_agboxs = [self.env.state_dir(), self.env.config_dir()]
            .iter()
            .any(|dir| source.starts_with(resolve(dir)));
        match self.exposed_by(&source).or((is_agboxs && writable).then_some("agbox's own files")) {
            Some(what) => {
                return refuse(
                    &format!("it would expose {what}"),
                    "mount only the directories that the box needs",
                );
            }
            None => self.add(source, &target, writable),
        }
        Ok(())
    }

    /// Returns the variables that tell a toolchain where it is.
    pub fn add_toolchains(&mut self) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for toolchain in &LISTS.toolchains {
            let moved =
                toolchain.variable.as_ref().and_then(|name| Some((name, self.env.var(name)?)));
            let root = self.env.absolute(moved.map_or(&toolchain.root, |(_, root)| root));
            if !root.exists() {
                continue;
            }
            expand(&root, &toolchain.paths).iter().for_each(|path| _ = self.show(path));
            let hidden = expand(&root, &toolchain.hide).into_iter().map(|path| resolve(&path));
            let real_root = resolve(&root);
            for path in
                hidden.filter_map(|path| Some(root.join(path.strip_prefix(&real_root).ok()?)))
            {
                self.add_generated(&path, Vec::new(), 0o600);
            }
            // A root that is only partly there keeps its default, so that its caches can be written.
            variables.extend(
                moved
                    .filter(|_| self.shows(&root))
                    .map(|(name, _)| (name.clone(), root.to_string())),
            );
        }
        variables
    }

    /// Files are mounted from a copy, which no running box can swap for a link.
    pub fn add_guarded(&mut self, guard: &Guard) {
        for path in guard.paths().map(resolve) {
            let outer = path.ancestors().skip(1).find_map(|dir| self.by_target.get(dir));
            let Some(outer) = outer.filter(|outer| outer.writable && outer.source == outer.target)
            else {
                continue;
            };
            let tree = Tree::untrusted(&outer.source, "");
            let below = path.strip_prefix(&outer.source).map_or("", Utf8Path::as_str);
            match (tree.metadata(below), tree.read(below, MAX_GUARDED_BYTES)) {
                (Ok(Some(file)), Ok(Some(content))) => self.add_generated(
                    &path,
                    content,
                    cap_std::fs::MetadataExt::mode(&file) & 0o777,
                ),
                (Ok(Some(dir)), _) if dir.is_dir() => self.add(&path, &path, false),
                _ => {}
            }
        }
    }

    /// Repeats what is at or below `from` under a second spelling, as a link on the host does.
    pub fn add_spelling(&mut self, from: &Utf8Path, to: &Utf8Path) {
        if to.starts_with(from) {
            return;
        }
        let twin = |mount: &Mount| {
            let target = to.iter().chain(mount.target.strip_prefix(from).ok()?).collect();
            Some(Mount { target, ..mount.clone() })
        };
        for mount in self.by_target.values().filter_map(twin).collect::<Vec<_>>() {
            self.by_target.entry(mount.target.clone()).or_insert(mount);
        }
    }

    pub fn finish(self) -> (Vec<Mount>, Vec<Generated>) {
        (self.by_target.into_values().collect(), self.generated)
    }
}
