//! Where files are put together before they are renamed into place. They are all copies.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use camino::Utf8PathBuf;

use crate::files::{Tree, Unsynced, create_private_dir, entries, found};
use crate::manifest::Part;
use crate::store::{STAGING_PREFIX, database};

pub struct Staging {
    place: Place,
    handed_out: Mutex<Vec<Utf8PathBuf>>,
}

enum Place {
    /// Each top directory, as any of them may be on another disk. The files there start with this
    /// name; a directory for them would cost the disk several writes.
    InStore(String),
    /// A directory that no box can reach.
    Private(Utf8PathBuf),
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
        let mut handed_out = self.handed_out();
        let number = handed_out.len();
        let staged = match &self.place {
            Place::Private(dir) if number > 0 => dir.join(number.to_string()),
            Place::Private(dir) => create_private_dir(dir).map(|()| dir.join("0"))?,
            Place::InStore(name) => {
                let top = path.split('/').next().unwrap_or_default();
                tree.make_dir(top, unsynced)?;
                tree.path(&format!("{top}/{name}.{number}"))
            }
        };
        handed_out.push(staged.clone());
        Ok(staged)
    }

    /// Drops what this process has staged, and all of a private directory.
    pub fn clear(&self) -> io::Result<()> {
        let paths = std::mem::take(&mut *self.handed_out());
        if let Place::Private(dir) = &self.place {
            return found(std::fs::remove_dir_all(dir)).map(drop);
        }
        let mut files = paths.iter().flat_map(|path| database::with_sidecars(path.as_str()));
        files.try_for_each(|file| found(std::fs::remove_file(file)).map(drop))
    }

    /// Drops what a crash of this writer's left in a store, which takes a listing.
    pub fn sweep(&self, tree: &Tree, parts: &[Part]) -> io::Result<()> {
        let Some(prefix) = self.name_in_store().map(|name| format!("{name}.")) else {
            return Ok(());
        };
        for top in parts.iter().map(|part| part.path.top()).collect::<BTreeSet<_>>() {
            let Some(dir) = found(tree.dir(top))? else { continue };
            let mut left = entries(&dir)?.flatten().filter(|(name, _)| name.starts_with(&prefix));
            left.try_for_each(|(name, _)| dir.remove_file(name))?;
        }
        Ok(())
    }

    fn handed_out(&self) -> MutexGuard<'_, Vec<Utf8PathBuf>> {
        self.handed_out.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
