//! One box's persistent directory: the home that it sees, and beside it what only agbox sees.

use anyhow::{Context, Result, ensure};
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::{Lock, State, children, read_record, write_record};
use crate::environment::Environment;
use crate::files::{Digest, create_private_dir, found};
use crate::manifest::{Harness, Library, Roots};
use crate::plan::config::HistoryMode;
use crate::plan::workspace::{Workspace, resolve};

const IDENTITY_FILE: &str = "box.json";
const UNSETTLED_DIR: &str = "unsettled";

/// What a box home is for. With this, recovery needs nothing from the run that crashed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub workspace: Workspace,
    pub harness: String,
    pub profile: String,
    /// A `shared` run leaves indexes of every workspace behind, so each mode has its own home.
    pub history: HistoryMode,
    pub roots: Roots,
    /// The shared files that the last run was told not to merge.
    pub skipped_merges: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct BoxHome {
    pub dir: Utf8PathBuf,
    pub identity: Identity,
    pub state: State,
}

impl Identity {
    fn key(&self) -> Vec<String> {
        let Workspace { logical, resolved, shortcut, .. } = &self.workspace;
        let roots = self.roots.named.values().flat_map(|root| [root.clone(), resolve(root)]);
        let paths = [logical.clone(), resolved.clone(), self.roots.home.clone()]
            .into_iter()
            .chain(roots)
            .chain(shortcut.iter().map(|(link, _)| link.clone()));
        let names = [self.harness.clone(), self.profile.clone(), format!("{:?}", self.history)];
        paths.map(Utf8PathBuf::into_string).chain(names).collect()
    }
}

impl State {
    /// Touches nothing: the directory is made by [`BoxHome::create`].
    pub fn box_home(&self, identity: Identity) -> BoxHome {
        let base = identity.workspace.resolved.file_name().unwrap_or_default();
        let label: String = base.chars().filter(char::is_ascii_alphanumeric).take(20).collect();
        let dir = self.root.join(format!("boxes/{label}-{}", Digest::of_all(identity.key())));
        BoxHome { dir, identity, state: self.clone() }
    }

    /// Every box home. One that cannot be read does not hide the others.
    pub fn box_homes(&self) -> Result<Vec<Result<BoxHome>>> {
        Ok(children(&self.root.join("boxes"))?
            .into_iter()
            .filter_map(|dir| self.open_box(dir))
            .collect())
    }

    /// The few box homes that may hold unpublished history, found without opening the others.
    pub fn unsettled_box_homes(&self) -> impl Iterator<Item = BoxHome> {
        let markers = self.root.join(UNSETTLED_DIR).read_dir_utf8().into_iter().flatten().flatten();
        markers.filter_map(|marker| {
            self.open_box(self.root.join("boxes").join(marker.file_name()))?.ok()
        })
    }

    fn open_box(&self, dir: Utf8PathBuf) -> Option<Result<BoxHome>> {
        let identity = read_record(&dir.join(IDENTITY_FILE)).transpose()?;
        Some(identity.map(|identity| BoxHome { dir, identity, state: self.clone() }))
    }
}

impl BoxHome {
    pub fn name(&self) -> &str {
        self.dir.file_name().unwrap_or_default()
    }

    /// Held while agbox works on the box home, and not while a harness runs. The file is outside
    /// the directory, so that `gc` can remove that under the lock.
    pub fn lock(&self) -> Result<Lock> {
        super::lock(&self.state.root.join("locks").join(self.name()))
    }

    pub fn create(&self) -> Result<()> {
        let path = self.dir.join(IDENTITY_FILE);
        let stored: Option<Identity> = read_record(&path)?;
        if stored.as_ref() != Some(&self.identity) {
            let is_ours = stored.is_none_or(|stored| stored.key() == self.identity.key());
            ensure!(is_ours, "{} is the box home of another workspace", self.dir);
            write_record(&path, &self.identity)?;
        }
        create_private_dir(&self.state.root.join(UNSETTLED_DIR))?;
        self.areas().iter().try_for_each(|(_, dir)| create_private_dir(dir))
    }

    /// The harness as it was placed when this box last ran, with today's manifest.
    pub fn harness(&self, env: &Environment) -> Result<Harness> {
        let manifest = Library::open(env)?.find(Some(&self.identity.harness))?;
        let mut roots = self.identity.roots.clone();
        let mut harness = Harness::place(manifest, env)?;
        harness.roots.named.append(&mut roots.named);
        harness.roots = Roots { named: harness.roots.named, ..roots };
        Ok(harness)
    }

    /// The directories that stand in for the user's, each with the path that it is mounted at: the
    /// home, and any root of the harness that lies outside it.
    pub fn areas(&self) -> Vec<(Utf8PathBuf, Utf8PathBuf)> {
        let roots = &self.identity.roots;
        let mut areas = vec![(roots.home.clone(), self.dir.join("home"))];
        let mut named: Vec<_> = roots.named.iter().collect();
        named.sort_by_key(|(_, root)| *root);
        for (name, root) in named {
            if !areas.iter().any(|(target, _)| root.starts_with(target)) {
                areas.push((root.clone(), self.dir.join("roots").join(name)));
            }
        }
        areas
    }

    /// Where the box keeps what it sees at `path`: a directory of agbox's, and the rest below it.
    pub fn locate<'a>(&self, path: &'a Utf8Path) -> Option<(Utf8PathBuf, &'a str)> {
        let inside =
            |(target, dir): (Utf8PathBuf, _)| Some((dir, path.strip_prefix(target).ok()?.as_str()));
        self.areas().into_iter().find_map(inside)
    }

    /// Renamed first, so that a crash leaves no half of a box home to be taken for a whole one.
    pub fn remove_whole(&self) -> Result<()> {
        let doomed = self.state.root.join("removing");
        super::remove_all(&doomed)?;
        std::fs::rename(&self.dir, &doomed)
            .with_context(|| format!("cannot remove {}", self.dir))?;
        super::remove_all(&doomed)
    }

    /// Whether a run may have left history here that is not on the host yet.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled_marker().exists()
    }

    pub fn set_unsettled(&self, unsettled: bool) -> Result<()> {
        let marker = self.unsettled_marker();
        let done = match unsettled {
            true => crate::files::private_file().open(&marker).map(drop),
            false => found(std::fs::remove_file(&marker)).map(drop),
        };
        done.with_context(|| format!("cannot write {marker}"))
    }

    fn unsettled_marker(&self) -> Utf8PathBuf {
        self.state.root.join(UNSETTLED_DIR).join(self.name())
    }
}
