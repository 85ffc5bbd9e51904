//! The tables of a trace. They are a stored format: add fields with a default, and change none. A new
//! variant of an enum needs a new version, because older readers refuse it.

use std::fmt;

use serde::{Deserialize, Serialize};

fn is_default<T: Default + PartialEq>(field: &T) -> bool {
    *field == T::default()
}

/// The memory of one device over time. It prints as a summary.
///
/// ```
/// use tightrope::{Device, Tensor, trace::Trace};
///
/// let device = Device::cpu();
/// let plan = device.plan([&Tensor::randn(&device, [8, 8]).softmax(1)])?;
/// let mut json = Vec::new();
/// plan.trace().write(&mut json)?;
/// assert_eq!(&Trace::from_json(&json)?, plan.trace());
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trace {
    /// What made it.
    pub source: Source,
    /// The device's kind and name.
    pub device: String,
    /// The budget, if there was one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub budget_bytes: Option<u64>,
    /// How many events were left out to keep the recording bounded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub omitted_events: u64,
    /// The plans that it covers, in order.
    pub steps: Vec<StepRecord>,
    /// What happened, in order. The event at position `i` is moment `i + 1`.
    pub events: Vec<Event>,
    /// What was taken from the device or the offload tier.
    pub segments: Vec<Segment>,
    /// The parts of segments that were in use.
    pub buffers: Vec<Buffer>,
    /// What the buffers held.
    pub values: Vec<Value>,
    /// What the launches ran.
    pub kernels: Vec<Kernel>,
    /// The operators of the user's program.
    pub operators: Vec<Operator>,
    /// The places in the user's program.
    pub sites: Vec<Site>,
}

/// What made a [`Trace`].
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert_eq!(trace.source, Source::Plan);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    /// A dry run.
    #[default]
    Plan,
    /// Steps that really ran.
    Run,
    /// A snapshot of PyTorch's allocator.
    PyTorch,
}

/// One plan of a [`Trace`], and its cost.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert_eq!(trace.steps[0].planned_bytes, plan.peak_bytes());
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// Its first moment.
    pub start: usize,
    /// The moment after its last.
    pub end: usize,
    /// The line that ran it.
    pub site: usize,
    /// The peak that was planned.
    pub planned_bytes: u64,
    /// What the ledger counted while it ran, if it ran.
    #[serde(default, skip_serializing_if = "is_default")]
    pub measured_bytes: Option<u64>,
    /// All its floating-point operations.
    pub flops: u64,
    /// Those that computed a dropped value again.
    pub recomputed_flops: u64,
    /// The bytes that it copied to the device.
    pub uploaded_bytes: u64,
    /// The bytes that it copied to the offload tier.
    pub downloaded_bytes: u64,
}

/// One thing that happened.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// let first = trace.events.iter().find_map(|event| event.kernel).unwrap();
/// println!("it begins with {}", trace.kernels[first].name);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// What it was.
    pub kind: EventKind,
    /// The part of the step that it belongs to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub phase: Option<Phase>,
    /// For a launch, its kernel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kernel: Option<usize>,
    /// The buffer that it wrote, moved, allocated or freed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub buffer: Option<usize>,
    /// The bytes that it moved or asked for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes: Option<u64>,
    /// Where it came from, if no kernel or buffer says so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub site: Option<usize>,
    /// For a transfer, the moment before which it has finished.
    #[serde(default, skip_serializing_if = "is_default")]
    pub end: Option<usize>,
    /// How long the device took for it, where that was measured.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nanoseconds: Option<u64>,
}

/// What an [`Event`] was.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.events.iter().all(|event| event.kind != EventKind::Recompute));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// A kernel ran.
    Launch,
    /// A kernel ran again, to bring back what was dropped.
    Recompute,
    /// A copy from the offload tier began.
    Fetch,
    /// A copy to the offload tier began.
    Store,
    /// An allocator handed out a buffer.
    Allocate,
    /// An allocator got a buffer back.
    Free,
    /// A segment was taken from the device.
    Reserve,
    /// A segment was given back to the device.
    Release,
    /// A request for memory was refused.
    OutOfMemory,
    /// Something that changed no memory.
    #[default]
    Other,
}

/// A part of a training step. Updates start as early as they can, so the last two alternate.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.events.iter().any(|event| event.phase == Some(Phase::Update)));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// Computing the loss.
    Forward,
    /// Computing gradients, and whatever they need again.
    Backward,
    /// Overwriting parameters.
    Update,
}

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

/// A tensor that takes memory.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.values.iter().any(|value| value.role == Some(Role::Weight)));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Value {
    /// What it is for, if that is known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Option<Role>,
    /// The name of its parameter.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// The type of its elements, such as `f32`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dtype: Option<String>,
    /// The length of each axis.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shape: Option<Vec<u64>>,
    /// The line that made it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub site: Option<usize>,
    /// Why it is in memory at all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// The operators that read it, in the order in which they finish.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uses: Vec<Use>,
}

/// An operator's need for a [`Value`].
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// for need in &trace.values[0].uses {
///     println!("{} until moment {}", trace.operators[need.operator].name, need.last);
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Use {
    /// The operator.
    pub operator: usize,
    /// The last moment at which it reads the value.
    pub last: usize,
}

/// What memory is for.
///
/// ```
/// use tightrope::{Device, Role, Tensor, nn::Linear, optim::AdamW};
///
/// let device = Device::cpu();
/// let (model, x) = (Linear::new(&device, 8, 8), Tensor::randn(&device, [4, 8]));
/// let mut optimizer = AdamW::new(&model);
/// let loss = optimizer.step(|| model.forward(&x).mean(..))?;
/// let memory = device.memory();
/// assert_eq!(memory.live_bytes_of(Role::Optimizer), 2 * memory.live_bytes_of(Role::Weight));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// A parameter of a model, or a copy of one in another type.
    Weight,
    /// A result of a backward pass.
    Gradient,
    /// An optimizer's state.
    Optimizer,
    /// A result of a forward pass.
    Activation,
    /// A kernel's workspace, partial results, and the results of checks.
    Scratch,
    /// Data from outside.
    Input,
}

impl Role {
    /// Every role.
    pub const ALL: &[Self] = &[
        Self::Weight,
        Self::Gradient,
        Self::Optimizer,
        Self::Activation,
        Self::Scratch,
        Self::Input,
    ];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weight => "weight",
            Self::Gradient => "gradient",
            Self::Optimizer => "optimizer",
            Self::Activation => "activation",
            Self::Scratch => "scratch",
            Self::Input => "input",
        })
    }
}

/// The code that computes one value, perhaps in several launches.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// for kernel in &trace.kernels {
///     println!("{} fuses {} operators", kernel.name, kernel.operators.len());
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Kernel {
    /// Its last operator and a number, such as `sum#3`.
    pub name: String,
    /// The operators that are fused into it, in the program's order.
    pub operators: Vec<usize>,
}

/// A primitive operator at one place in the program.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// assert!(trace.operators.iter().any(|operator| operator.name == "matmul"));
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Operator {
    /// Such as `matmul`. In a backward pass it names the forward operator.
    pub name: String,
    /// Where it is.
    pub site: usize,
}

/// A place in the user's program. It prints as `file:line`, with its scope.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// for site in trace.sites.iter().filter(|site| site.backward) {
///     println!("{site}");
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Site {
    /// The source file.
    pub file: String,
    /// The line, from 1.
    pub line: u32,
    /// The names of the scopes around it, joined by `/`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: String,
    /// Whether this stands for the gradient of that line.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backward: bool,
    /// The function, in a PyTorch snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub function: Option<String>,
    /// The frame that called it, in a PyTorch snapshot. It comes earlier in the table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub caller: Option<usize>,
}

impl Site {
    /// The line alone, by which reports group what a loop or a shared function makes.
    pub(crate) fn without_scope(self) -> Self {
        Self { scope: String::new(), ..self }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.backward { "backward of " } else { "" };
        write!(f, "{prefix}{}:{}", self.file, self.line)?;
        match self.function.as_deref().unwrap_or(&self.scope) {
            "" => Ok(()),
            name => write!(f, " in {name}"),
        }
    }
}
