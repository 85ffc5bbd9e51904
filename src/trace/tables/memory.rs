//! Where bytes lay, and for how long.

use serde::{Deserialize, Serialize};

use super::is_default;

/// One allocation from the device or the offload tier.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.segments.iter().all(|segment| segment.bytes <= plan.peak_bytes()));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Segment {
    /// What it is for.
    pub purpose: Purpose,
    /// Its size.
    pub bytes: u64,
    /// Its first moment.
    pub start: usize,
    /// The moment after its last.
    pub end: usize,
}

/// What a [`Segment`] is for.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.segments.iter().any(|segment| segment.purpose == Purpose::Arena));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Purpose {
    /// Device memory that buffers take turns in.
    #[default]
    Arena,
    /// Device memory for one value that outlives the step.
    Home,
    /// Device memory through which data arrives and leaves. It has no buffers.
    Staging,
    /// Space in the offload tier, which is no part of the budget.
    Tier,
}

/// One stay of a value, or of a piece of it, at one address.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// for buffer in &trace.buffers {
///     assert!(buffer.offset + buffer.bytes <= trace.segments[buffer.segment].bytes);
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// What it holds.
    pub value: usize,
    /// Which piece of the value. Stays of one piece have the same number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub piece: usize,
    /// The segment that it lies in.
    pub segment: usize,
    /// Where it starts in the segment.
    pub offset: u64,
    /// The bytes that were asked for, without padding.
    pub bytes: u64,
    /// Its first moment.
    pub start: usize,
    /// The moment after its last.
    pub end: usize,
    /// How it came to be there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub arrival: Arrival,
    /// Why it went.
    #[serde(default, skip_serializing_if = "is_default")]
    pub departure: Departure,
}

/// How a [`Buffer`] got its contents.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.buffers.iter().any(|buffer| buffer.arrival == Arrival::Existing));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Arrival {
    /// It was made for the first time.
    #[default]
    Computed,
    /// It was made again, after it had been dropped.
    Recomputed,
    /// It was copied between the device and the offload tier.
    Moved,
    /// It was there before the step, or before the trace began.
    Existing,
}

/// What became of a [`Buffer`].
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.buffers.iter().all(|buffer| buffer.departure != Departure::Offloaded));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Departure {
    /// Nothing needed it any more.
    #[default]
    Freed,
    /// It was dropped, to be computed again.
    Dropped,
    /// It lived on in the offload tier.
    Offloaded,
    /// It outlived the step, or the trace.
    Kept,
}
