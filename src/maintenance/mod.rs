//! The commands that look after what agbox holds: `status`, `recover` and `gc`.

pub mod gc;
pub mod recover;
pub mod status;

use anyhow::Result;

use crate::state::{BoxHome, State};
use crate::sync::kept::Version;

/// Every box home that can be read. `failed` hears of the others.
fn box_homes(state: &State, mut failed: impl FnMut(anyhow::Error)) -> Result<Vec<BoxHome>> {
    Ok(state.box_homes()?.into_iter().filter_map(|home| home.map_err(&mut failed).ok()).collect())
}

/// The kept versions of every store, oldest first in each.
fn versions(state: &State) -> Result<Vec<Version>> {
    let of_stores =
        state.store_dirs()?.iter().map(|dir| Version::all(dir)).collect::<Result<Vec<_>>>()?;
    Ok(of_stores.concat())
}
