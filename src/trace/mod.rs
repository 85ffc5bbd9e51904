//! Traces: what was in memory at each moment of a plan or a run, where, and why.
//!
//! [`Plan::trace`](crate::Plan::trace) and [`Device::record`](crate::Device::record) make them. A
//! [`Trace`] is plain tables that refer to each other by position, and its JSON form has the same
//! fields. Time is counted in *moments*: moment 0 is before the first event, and moment `n` is the
//! n-th event.
//!
//! Read files with [`Trace::open`] or [`Trace::from_json`], which check those positions. A method may
//! panic on tables that were edited, or deserialized some other way.
//!
//! ```
//! use tightrope::trace::{EventKind, Phase, Purpose, Source};
//! use tightrope::{Device, Tensor, nn::Linear, optim::AdamW};
//!
//! let device = Device::cpu();
//! let (model, x) = (Linear::new(&device, 8, 8), Tensor::randn(&device, [32, 8]));
//! let plan = AdamW::new(&model).plan(|| model.forward(&x).tanh().mean(..))?;
//! let trace = plan.trace();
//! assert_eq!((trace.source, trace.steps[0].planned_bytes), (Source::Plan, plan.peak_bytes()));
//!
//! // The operators of the backward pass, from events through kernels to their lines.
//! let launches = trace.events.iter().filter(|event| event.kind == EventKind::Launch);
//! let backward = launches.filter(|event| event.phase == Some(Phase::Backward));
//! for kernel in backward.filter_map(|event| event.kernel) {
//!     for operator in trace.kernels[kernel].operators.iter().map(|&at| &trace.operators[at]) {
//!         println!("{} at {}", operator.name, trace.sites[operator.site]);
//!     }
//! }
//!
//! // The arena's tenants, from buffers to their segments and values.
//! for buffer in &trace.buffers {
//!     if trace.segments[buffer.segment].purpose == Purpose::Arena {
//!         let value = &trace.values[buffer.value];
//!         println!("{:?}: {:?}, then {:?}", value.shape, buffer.arrival, buffer.departure);
//!     }
//! }
//! # Ok::<(), tightrope::Error>(())
//! ```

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
