//! Traces: what was in memory at each moment of a plan or a run, where, and why.
//!
//! [`Plan::trace`](crate::Plan::trace) and [`Device::record`](crate::Device::record) make them. A
//! [`Trace`] is plain tables that refer to each other by position, and its JSON form has the same
//! fields. Time is counted in *moments*: moment 0 is before the first event, and moment `n` is the
//! n-th event.

mod file;
mod perfetto;
mod query;
#[cfg(feature = "report")]
mod report;
mod snapshot;
mod summary;
mod tables;
mod validate;

pub use query::{Holder, Need};
#[cfg(feature = "report")]
pub use report::write_report;
pub use tables::{
    Arrival, Buffer, Departure, Event, EventKind, Kernel, Operator, Phase, Purpose, Role, Segment,
    Site, Source, StepRecord, Trace, Use, Value,
};
