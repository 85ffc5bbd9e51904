//! The runtime: lazy nodes, the homes of values, the arena, the caches, and the executor.

mod admission;
mod builder;
mod cache;
mod capture;
mod census;
mod crossing;
mod device;
mod engine;
mod execute;
mod explain;
mod homes;
mod leaks;
mod memory;
mod node;
mod origin;
mod parts;
mod planning;
mod random;
mod recording;
mod registry;
mod retreat;
mod snapshot;
mod turns;
mod value;

pub use builder::DeviceBuilder;
pub(crate) use capture::Request;
pub use device::{Counters, Device};
pub use explain::{Effect, Line, Plan};
pub use leaks::LeakWatch;
pub use memory::{Memory, Peak};
pub(crate) use node::{Handle, Node, Recipe};
pub use origin::scope;
pub(crate) use origin::{AUTOCAST, Origin, with};
pub use recording::Recording;
pub use snapshot::{Growth, LiveValue, Snapshot};
pub(crate) use value::{Label, Residence, Value};
