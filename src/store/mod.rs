//! Reads a harness's store: which conversations it holds, and whose they are. Never writes to it.

mod catalog;
pub mod database;
pub mod fields;
mod listing;
mod owner;
pub mod records;
mod shape;
mod walk;

pub use catalog::{Catalog, Owner};
pub use listing::{Item, Listing, STAGING_PREFIX, Unit};
pub use owner::{Claim, claim_in_database, read_claim};
pub use shape::Shape;
pub use walk::{FileEntry, MAX_FILE_BYTES, UnitFiles, Walker};
