//! What agbox keeps under `$XDG_STATE_HOME/agbox`. `docs/state.md` describes the layout.

use camino::Utf8PathBuf;

use crate::environment::Environment;
use crate::files::Digest;
use crate::manifest::Harness;
use crate::plan::workspace::resolve;

#[derive(Clone, Debug)]
pub struct State {
    pub root: Utf8PathBuf,
}

impl State {
    pub fn new(env: &Environment) -> Self {
        Self { root: env.state_dir() }
    }

    /// What agbox remembers about one host store, whichever workspace it was learnt in.
    pub fn store_dir(&self, harness: &Harness) -> Utf8PathBuf {
        let key = Digest::of(resolve(harness.store()).as_str().as_bytes());
        self.root.join(format!("stores/{}-{key}", harness.name()))
    }
}
