//! What a device holds and has done, for its user to look at.

pub(super) mod leaks;
pub(super) mod memory;
pub(super) mod recording;
pub(super) mod snapshot;
