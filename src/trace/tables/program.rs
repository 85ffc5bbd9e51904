//! The parts of the user's program that a trace refers to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::is_default;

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
