//! Versions of history that agbox keeps out of every box's reach: what a publish replaced on the
//! host, and what a box wrote that could not be published.

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::transfer::copy_consistently;
use crate::files::{Tree, Unsynced, found, private_file, split, write_step};
use crate::manifest::{Harness, PartKind, Roots};
use crate::state::{children, read_record, remove_all, to_record, write_record};

use crate::store::database;

const RETENTION: SignedDuration = SignedDuration::from_hours(14 * 24);
const RECORD_FILE: &str = "version.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Why {
    /// The host had it before a publish.
    Replaced,
    /// A box has it, and it is waiting.
    Held,
    /// A box had it, and it was never published.
    SetAside,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct About {
    /// The conversation's id, or a path in the store.
    pub key: String,
    pub harness: String,
    pub roots: Roots,
    pub why: Why,
    pub time: Timestamp,
    /// It may hold something that exists nowhere else, so only `gc --force` drops it.
    pub precious: bool,
    /// It passed the checks that keep other workspaces' history out.
    pub restorable: bool,
    pub files: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Version {
    pub dir: Utf8PathBuf,
    pub about: About,
}

impl About {
    pub fn new(harness: &Harness, key: &str, why: Why) -> Self {
        Self {
            key: key.to_owned(),
            harness: harness.name().to_owned(),
            roots: harness.roots.clone(),
            why,
            time: Timestamp::now(),
            precious: true,
            restorable: true,
            files: Vec::new(),
        }
    }
}

impl Version {
    /// Copies `files` out of a tree. The copy is safe once `unsynced` has been synced.
    pub fn keep<'a>(
        store_dir: &Utf8Path,
        mut about: About,
        from: &Tree,
        files: impl IntoIterator<Item = (&'a str, PartKind)>,
        unsynced: &mut Unsynced,
    ) -> Result<Self> {
        let dir = new_dir(store_dir, &about);
        let tree = Tree::user_store(&dir.join("files"));
        let copy = || {
            for (path, kind) in files {
                let parent = tree.make_dir(split(path).0, unsynced)?;
                unsynced.add(copy_consistently(from, path, kind, &tree.path(path))?.1)?;
                unsynced.add_dir(&parent)?;
                about.files.push(path.to_owned());
            }
            let mut record = private_file().open(dir.join(RECORD_FILE))?;
            std::io::Write::write_all(&mut record, &to_record(&about)?)?;
            unsynced.add(record)?;
            write_step();
            anyhow::Ok(Self { dir: dir.clone(), about })
        };
        let kept = copy().with_context(|| format!("cannot keep a copy in {dir}"));
        kept.inspect_err(|_| drop(remove_all(&dir)))
    }

    /// Moves paths out of a box home as they are, which works for what is too large to copy.
    pub fn take(store_dir: &Utf8Path, about: About, from: &Tree, paths: &[String]) -> Result<Self> {
        let version = Self { dir: new_dir(store_dir, &about), about };
        write_record(&version.dir.join(RECORD_FILE), &version.about)?;
        for (parent, name) in paths.iter().map(|path| split(path)) {
            let to = version.tree().make_dir(parent, &mut Unsynced::default())?;
            for name in database::with_sidecars(name) {
                let moved = found(from.dir(parent).and_then(|dir| dir.rename(&name, &to, &name)));
                moved.with_context(|| format!("cannot move {name} to {}", version.dir))?;
            }
        }
        Ok(version)
    }

    pub fn open(store_dir: &Utf8Path, id: &str) -> Result<Option<Self>> {
        let dir = store_dir.join("kept").join(id);
        Ok(read_record(&dir.join(RECORD_FILE))?.map(|about| Self { dir, about }))
    }

    /// Oldest first.
    pub fn all(store_dir: &Utf8Path) -> Result<Vec<Self>> {
        let dirs = children(&store_dir.join("kept"))?;
        let open = |dir: &Utf8PathBuf| Self::open(store_dir, dir.file_name()?).transpose();
        let mut versions = dirs.iter().filter_map(open).collect::<Result<Vec<_>>>()?;
        versions.sort_by_key(|version| version.about.time);
        Ok(versions)
    }

    /// Drops the versions that have had their time. Names start with the date, so the recent ones
    /// are not opened.
    pub fn drop_expired(store_dir: &Utf8Path) -> Result<()> {
        let cutoff = (Timestamp::now() - RETENTION).strftime("%Y%m%d").to_string();
        let dirs = children(&store_dir.join("kept"))?;
        for id in dirs.iter().filter_map(|dir| dir.file_name()).take_while(|id| **id < *cutoff) {
            if Self::open(store_dir, id)?.is_none_or(|version| version.is_expired()) {
                remove_all(&store_dir.join("kept").join(id))?;
            }
        }
        Ok(())
    }

    pub fn id(&self) -> &str {
        self.dir.file_name().unwrap_or_default()
    }

    pub fn tree(&self) -> Tree {
        Tree::untrusted(&self.dir, "files")
    }

    pub fn is_expired(&self) -> bool {
        !self.about.precious && Timestamp::now().duration_since(self.about.time) > RETENTION
    }

    /// Ends a hold whose copy was not what got published.
    pub fn set_aside(mut self, precious: bool) -> Result<Self> {
        self.about = About { why: Why::SetAside, precious, time: Timestamp::now(), ..self.about };
        write_record(&self.dir.join(RECORD_FILE), &self.about).map(|()| self)
    }
}

fn new_dir(store_dir: &Utf8Path, about: &About) -> Utf8PathBuf {
    store_dir.join(format!(
        "kept/{}-{:06x}",
        about.time.strftime("%Y%m%d-%H%M%S"),
        fastrand::u32(..1 << 24)
    ))
}
