//! Carries work from one conversation to the next: hand-offs and knowledge items.
//!
//! A box can write the whole workspace, so nothing in it is followed, obeyed or executed.

mod desk;
mod git;
pub mod handoff;
pub mod knowledge;
mod pending;
mod process;
mod pulse;
pub mod sources;
mod templates;

pub use desk::Desk;
pub use pending::Pending;

/// The one file that the next agent is pointed at.
pub const FRONT_DOOR: &str = "HANDOFF.md";
const DIRECTORY: &str = "continuity";
