//! A throwaway home for the targets that go through whole files.

use std::collections::BTreeSet;

use agbox::environment::{Environment, User};
use agbox::manifest::Library;
use agbox::plan::workspace::Workspace;
use agbox::state::{Identity, State};
use agbox::sync::Syncer;
use agbox::ui::Ui;
use camino::{Utf8Path, Utf8PathBuf};

pub struct Home {
    pub env: Environment,
    _dir: tempfile::TempDir,
}

impl Default for Home {
    fn default() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let home = Utf8PathBuf::try_from(dir.path().canonicalize().unwrap()).unwrap();
        let cwd = home.join("shop");
        std::fs::create_dir(&cwd).unwrap();
        let user = User { name: "fuzz".to_owned(), uid: 1, gid: 1, home };
        Self {
            env: Environment { vars: Default::default(), user, cwd, terminals: Default::default() },
            _dir: dir,
        }
    }
}

pub fn write(path: &Utf8Path, content: &[u8]) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Merges one of Antigravity's shared files. In `data`, `@@` parts the host's file from the box's
/// and `$W` is the workspace. Returns the host's file before and after, once a second merge has
/// been seen to change nothing.
pub fn merge(path: &str, data: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let home = Home::default();
    let mut sides = vec![Vec::new()];
    for &byte in data {
        let side = sides.last_mut().unwrap();
        side.push(byte);
        if side.ends_with(b"$W") {
            side.splice(side.len() - 2.., home.env.cwd.as_str().bytes());
        } else if side.ends_with(b"@@") {
            side.truncate(side.len() - 2);
            sides.push(Vec::new());
        }
    }
    let harness = Library::open(&home.env).unwrap().harness(None, &home.env).unwrap();
    let boxed = State::new(&home.env).box_home(Identity {
        workspace: Workspace::find(&home.env).unwrap(),
        harness: harness.name().to_owned(),
        profile: "default".to_owned(),
        history: Default::default(),
        roots: harness.roots.clone(),
        skipped_merges: Vec::new(),
    });
    boxed.create().unwrap();
    let on_host = harness.store().join(path);
    write(&on_host, &sides[0]);
    write(&boxed.tree(&on_host).unwrap().path(""), sides.last().unwrap());
    let merged = || {
        let mut syncer = Syncer::open(&boxed, &harness, true, Ui::default()).unwrap();
        syncer.publish(&BTreeSet::new()).unwrap();
        let reasons =
            syncer.ledger.held.values().map(|held| &held.reason).chain(&syncer.report.warnings);
        assert!(
            !reasons.into_iter().any(|reason| reason.contains("keeps rewriting")),
            "the merge does not settle"
        );
        std::fs::read(&on_host).unwrap()
    };
    let once = merged();
    assert!(merged() == once, "a second merge changed the host");
    (sides.swap_remove(0), once)
}
