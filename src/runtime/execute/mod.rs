//! Runs plans, one at a time on each device.

pub(super) mod async_lock;
pub(super) mod engine;
pub(super) mod run;
