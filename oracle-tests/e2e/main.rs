//! The end-to-end suite: the real binary on real engines, each test in a throwaway home.
//!
//! `oracle-tests/run.sh` sets everything up, and `docs/testing.md` explains how to add a test.
#![cfg(target_os = "linux")]

#[macro_use]
mod support;
#[allow(unused, reason = "the stand-in uses the rest")]
#[path = "../stand-in/store/mod.rs"]
mod store;

mod commands;
mod conflicts;
mod continuity;
mod continuity_knowledge;
mod crashes;
mod engine_races;
mod git;
mod history;
mod history_search;
mod images;
mod isolation;
mod launch;
mod login;
mod network;
mod oracle;
mod overlap;
mod paths;
mod profiles;
mod real_writer;
mod siblings;
mod siblings_stores;
mod signals;
mod terminal;
mod toolchains;
