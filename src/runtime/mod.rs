//! The runtime: lazy nodes, the homes of values, the arena, the caches, and the executor.

mod cache;
mod capture;
mod device;
mod execute;
mod node;
mod origin;
mod planning;
mod report;
mod value;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use capture::Request;
pub use device::{Counters, Device, DeviceBuilder, Memory};
pub(crate) use node::{Handle, Node, Recipe};
pub(crate) use origin::Origin;
pub use report::{Holder, Plan};
pub use value::Role;
pub(crate) use value::{Label, Loader, Residence, Value};

/// Locks state that is valid at every point where a panic can happen, so poisoning means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
