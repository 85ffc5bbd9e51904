//! The runtime: lazy nodes, the homes of values, the arena, the caches, and the executor.

mod cache;
mod capture;
mod device;
mod engine;
mod execute;
mod homes;
mod node;
mod origin;
mod planning;
mod report;
mod value;

pub(crate) use capture::Request;
pub use device::{Counters, Device, DeviceBuilder, Memory};
pub(crate) use node::{Handle, Node, Recipe};
pub(crate) use origin::Origin;
pub use report::{Holder, Plan};
pub use value::Role;
pub(crate) use value::{Label, Loader, Residence, Value};
