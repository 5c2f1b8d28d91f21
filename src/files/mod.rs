//! File primitives: trees that are walked without following links, stamps, lines and syncing.

mod content;
mod directory;
mod durable;
mod lines;
mod parallel;
mod processors;
mod text;
mod tree;

pub use content::{Digest, Stamp, copy, digest};
pub use directory::{Entries, Revision, Sight, entries, stamp_in};
pub use durable::{
    Unsynced, create_private_dir, fresh_private_file, private_file, replace_file, write_step,
};
pub use lines::{Line, Lines, MAX_LINE_BYTES, json_lines, push_json_line};
pub use parallel::{Pending, apart_from_helpers, start_waiters, start_workers};
#[cfg(target_os = "linux")]
pub use processors::Share;
pub use text::{parse_toml, read_text, without_bom};
pub use tree::{SET_ASIDE, Tree, split, stamp_of};

/// Turns "not found" into `None`.
pub fn found<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
