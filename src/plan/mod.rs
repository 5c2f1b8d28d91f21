//! Turns flags, variables, config and a manifest into one plain plan, once, at the start.

pub mod config;
pub mod repository;
pub mod workspace;
