//! Gets a plan for a captured graph, and admits it to the budget or refuses it.

pub(super) mod admission;
pub(super) mod backoff;
pub(super) mod plans;
mod watcher;
