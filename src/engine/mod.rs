//! Starts a box from a [`BoxSpec`] and connects it to the user's terminal. Knows nothing of history.

mod spec;

pub use spec::{BoxSpec, EngineChoice, Limits, Mount, Network, NetworkMode, Root};
