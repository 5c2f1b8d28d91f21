//! Where files are put together before they are renamed into place.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use camino::Utf8PathBuf;
use cap_std::fs::OpenOptions;

use crate::files::{Tree, Unsynced, create_private_dir, entries, found};
use crate::manifest::Part;
use crate::store::{STAGING_PREFIX, database};

pub struct Staging {
    place: Place,
    handed_out: Mutex<HandedOut>,
}

enum Place {
    /// Each top directory, as any of them may be on another disk. The files there start with this
    /// name, and an empty one of just this name shows that a crash may have left some. A directory
    /// for them would cost the disk several writes.
    InStore(String),
    /// A directory that no box can reach.
    Private(Utf8PathBuf),
}

#[derive(Default)]
struct HandedOut {
    paths: Vec<Utf8PathBuf>,
    marked_tops: BTreeSet<String>,
}

impl Staging {
    /// `writer` tells this writer's unfinished files from those of others.
    pub fn in_store(writer: &str) -> Self {
        let place = Place::InStore(format!("{STAGING_PREFIX}{writer}"));
        Self { place, handed_out: Mutex::default() }
    }

    pub fn private(dir: Utf8PathBuf) -> Self {
        Self { place: Place::Private(dir), handed_out: Mutex::default() }
    }

    pub fn name_in_store(&self) -> Option<&str> {
        match &self.place {
            Place::InStore(name) => Some(name),
            Place::Private(_) => None,
        }
    }

    pub fn next_path(
        &self,
        tree: &Tree,
        path: &str,
        unsynced: &mut Unsynced,
    ) -> Result<Utf8PathBuf> {
        let mut handed_out = self.handed_out.lock().unwrap_or_else(PoisonError::into_inner);
        let number = handed_out.paths.len();
        let staged = match &self.place {
            Place::Private(dir) if number > 0 => dir.join(number.to_string()),
            Place::Private(dir) => create_private_dir(dir).map(|()| dir.join("0"))?,
            Place::InStore(name) => {
                let top = path.split('/').next().unwrap_or_default();
                let mark = format!("{top}/{name}");
                if !handed_out.marked_tops.contains(top) {
                    tree.make_dir(top, unsynced)?;
                    tree.open_with(&mark, OpenOptions::new().write(true).create(true))?;
                    handed_out.marked_tops.insert(top.to_owned());
                }
                tree.path(&format!("{mark}.{number}"))
            }
        };
        handed_out.paths.push(staged.clone());
        Ok(staged)
    }

    /// What cannot be removed now is tried again the next time.
    pub fn clear(&self, tree: &Tree, parts: &[Part]) {
        let mut handed_out = self.handed_out.lock().unwrap_or_else(PoisonError::into_inner);
        let HandedOut { paths, marked_tops } = std::mem::take(&mut *handed_out);
        let name = match &self.place {
            Place::Private(dir) => return drop(std::fs::remove_dir_all(dir)),
            Place::InStore(name) => name,
        };
        let files = paths.iter().flat_map(|path| database::with_sidecars(path.as_str()));
        let is_clean = files.map(std::fs::remove_file).all(|removed| found(removed).is_ok());
        for top in parts.iter().map(|part| part.path.top()).collect::<BTreeSet<_>>() {
            let mark = tree.path(top).join(name);
            let is_known = is_clean && marked_tops.contains(top);
            if is_known || (mark.exists() && sweep(tree, top, &format!("{name}.")).is_ok()) {
                let _ = std::fs::remove_file(mark);
            }
        }
    }
}

fn sweep(tree: &Tree, top: &str, prefix: &str) -> std::io::Result<()> {
    let dir = tree.dir(top)?;
    let mut left = entries(&dir)?.flatten().filter(|(name, _)| name.starts_with(prefix));
    left.try_for_each(|(name, _)| dir.remove_file(name))
}
