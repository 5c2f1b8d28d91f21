//! Which installation of a harness last passed the oracle.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

use super::{State, read_record, write_record};
use crate::files::{Digest, Stamp};

#[derive(Serialize, Deserialize)]
struct Passed {
    version: Option<String>,
    /// The program that passed, or a later one that the user has been told of.
    program: Option<Digest>,
}

impl State {
    pub fn remember_pass(
        &self,
        harness: &str,
        version: Option<String>,
        program: &Utf8Path,
    ) -> Result<()> {
        write_record(&self.passed_file(harness), &Passed { version, program: identity(program) })
    }

    /// Words for what last passed, the first time that `program` is found to be something else.
    /// A note is not worth failing a run for, so errors count as no change.
    pub fn notice_upgrade(&self, harness: &str, program: &Utf8Path) -> Option<String> {
        let path = self.passed_file(harness);
        let passed: Passed = read_record(&path).ok()??;
        let program = identity(program);
        if program == passed.program {
            return None;
        }
        let noted = Passed { program, ..passed };
        write_record(&path, &noted).ok()?;
        Some(noted.version.unwrap_or_else(|| "it".to_owned()))
    }

    fn passed_file(&self, harness: &str) -> Utf8PathBuf {
        self.root.join(format!("oracle/{harness}.json"))
    }
}

/// Package managers can give every version one time, but not one inode as well.
fn identity(program: &Utf8Path) -> Option<Digest> {
    let file = program.metadata().ok()?;
    Some(Digest::of(format!("{} {:?}", file.ino(), Stamp::of(&file)).as_bytes()))
}
