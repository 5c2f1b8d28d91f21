//! Finds what a box wrote that the manifest does not class. agbox names it and never drops it.

use camino::{Utf8Path, Utf8PathBuf};
use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use crate::files::entries;
use crate::manifest::Harness;
use crate::plan::lists::LISTS;
use crate::state::BoxHome;
use crate::store::database::with_sidecars;

const MAX_NAMED: usize = 50;
const MAX_DEPTH: usize = 40;

/// What may be history or work that the user will look for: anything unclassed in the store, and
/// whatever was made in the home under a name that is not hidden, such as a worktree beside the
/// workspace.
pub fn unknown_paths(home: &BoxHome, harness: &Harness) -> Vec<Utf8PathBuf> {
    let mut classes = Classes::all(harness);
    let mut paths = classes.outside(home, harness.store());
    let user_home = &harness.roots.home;
    LISTS
        .disposable
        .iter()
        .map(String::as_str)
        .chain([".*"])
        .for_each(|glob| classes.add_glob(user_home, glob));
    classes.add_path(harness.store());
    classes.add_path(&home.identity.workspace.logical);
    paths.extend(classes.outside(home, user_home));
    paths
}

/// Paths and globs that need no mention. A class covers everything below it.
#[derive(Default)]
pub struct Classes(Vec<Class>);

/// One step for each name of a path.
type Class = Vec<Step>;

enum Step {
    Name(String),
    Glob(String),
}

impl Step {
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Name(wanted) => wanted == name,
            Self::Glob(glob) => fast_glob::glob_match(glob, name),
        }
    }
}

fn steps(path: &Utf8Path) -> impl Iterator<Item = Step> {
    path.iter().map(|name| Step::Name(name.to_owned()))
}

impl Classes {
    /// The manifest's history, and what the harness can make again.
    pub fn disposable(harness: &Harness) -> Self {
        let manifest = &harness.manifest;
        let mut classes = Self::default();
        let tops = manifest.parts.iter().map(|part| &part.path).chain(&manifest.conversation.lock);
        tops.for_each(|pattern| classes.add_path(&harness.store().join(pattern.top())));
        for merge in &manifest.merges {
            let sidecars = with_sidecars(merge.path.as_str());
            let lock = merge.lock.iter().map(|lock| lock.path.to_string());
            sidecars.chain(lock).for_each(|path| classes.add_path(&harness.store().join(path)));
        }
        let seeds =
            manifest.seeds.iter().filter(|seed| !seed.is_system_file()).map(|seed| &seed.path);
        classes.add_places(
            harness,
            manifest.local.ignore.iter().chain(&manifest.local.derived).chain(seeds),
        );
        classes
    }

    /// Everything that the manifest names.
    pub fn all(harness: &Harness) -> Self {
        let manifest = &harness.manifest;
        let mut classes = Self::disposable(harness);
        let configs = manifest.configs.iter().flat_map(|config| &config.paths);
        classes
            .add_places(harness, configs.chain(&manifest.auth.files).chain(&manifest.local.keep));
        classes
    }

    pub fn add_places<'a>(
        &mut self,
        harness: &Harness,
        places: impl IntoIterator<Item = &'a String>,
    ) {
        for (root, glob) in places.into_iter().map(|place| harness.root_and_rest(place)) {
            self.add_glob(root, glob);
        }
    }

    pub fn add_glob(&mut self, root: &Utf8Path, glob: &str) {
        let globs = glob.split('/').map(|glob| Step::Glob(glob.to_owned()));
        self.0.push(steps(root).chain(globs).collect());
    }

    pub fn add_path(&mut self, path: &Utf8Path) {
        self.0.push(steps(path).collect());
    }

    /// The topmost paths below `place` in the box home that have content and no class.
    pub fn outside(&self, home: &BoxHome, place: &Utf8Path) -> Vec<Utf8PathBuf> {
        let mut found = Vec::new();
        if let Some(dir) = home.tree(place).ok().and_then(|tree| tree.dir("").ok()) {
            let below = |class: &'_ Class| class.len().min(place.iter().count());
            let classes = self
                .0
                .iter()
                .filter(|class| class.iter().zip(place).all(|(step, name)| step.matches(name)));
            search(
                &dir,
                place,
                &classes.map(|class| &class[below(class)..]).collect::<Vec<_>>(),
                &mut found,
            );
        }
        found.sort();
        found
    }
}

/// `classes` are what is left of each below `at`. Nothing is left of one that covers it.
fn search(dir: &Dir, at: &Utf8Path, classes: &[&[Step]], found: &mut Vec<Utf8PathBuf>) {
    for (name, _) in entries(dir).into_iter().flatten().flatten() {
        let leads_here = |class: &&&[Step]| class.first().is_none_or(|step| step.matches(&name));
        let near = classes.iter().filter(leads_here);
        let near: Vec<_> = near.map(|class| class.get(1..).unwrap_or_default()).collect();
        if found.len() >= MAX_NAMED {
            return;
        } else if near.iter().any(|rest| rest.is_empty()) {
            continue;
        }
        match dir.open_dir_nofollow(&name) {
            Ok(child) if !near.is_empty() => search(&child, &at.join(&name), &near, found),
            _ => found.extend(has_content(dir, &name, MAX_DEPTH).then(|| at.join(&name))),
        }
    }
}

/// Mount points are empty files and directories, and hold nothing worth a word.
fn has_content(dir: &Dir, name: &str, depth: usize) -> bool {
    match dir.symlink_metadata(name) {
        Ok(metadata) if metadata.is_dir() && depth > 0 => {
            dir.open_dir_nofollow(name).map_or(true, |child| {
                entries(&child)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .any(|(name, _)| has_content(&child, &name, depth - 1))
            })
        }
        Ok(metadata) => metadata.is_dir() || metadata.len() > 0,
        Err(_) => true,
    }
}
