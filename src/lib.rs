//! agbox runs a coding-agent CLI in a container and leaves its history in the harness's own store.
//!
//! `docs/architecture.md` maps the modules and says what each must not know.

pub mod cli;
pub mod continuity;
pub mod doctor;
pub mod engine;
pub mod environment;
pub mod error;
pub mod files;
pub mod history;
pub mod maintenance;
pub mod manifest;
pub mod oracle;
pub mod plan;
pub mod profile;
pub mod run;
pub mod state;
pub mod store;
pub mod sync;
#[cfg(test)]
pub mod testing;
pub mod ui;
