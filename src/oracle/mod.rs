//! Checks a harness against its manifest by holding a throwaway conversation with it.

pub mod mock;
