//! What the bytes were for.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::is_default;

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
