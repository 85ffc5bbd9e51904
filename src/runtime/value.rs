//! Values that outlive a plan, and where each one lives.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Handle, Origin};
use crate::device::{Buffer, Extent};
use crate::graph::DType;
use crate::lock;
use crate::{Error, ErrorKind, Result};

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A parameter of a model.
    Weight,
    /// An optimizer's state.
    Optimizer,
    /// Data that the step reads.
    Input,
    /// A value that the step returns.
    Output,
    /// An intermediate value of a forward pass.
    Activation,
    /// An intermediate value of a backward pass.
    Gradient,
    /// Alignment, and gaps in the arena.
    Padding,
    /// The buffers through which data reaches the device.
    Staging,
    /// Tensors that the program holds and the step does not use.
    Other,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weight => "weights",
            Self::Optimizer => "optimizer state",
            Self::Input => "inputs",
            Self::Output => "outputs",
            Self::Activation => "activations",
            Self::Gradient => "gradients",
            Self::Padding => "padding",
            Self::Staging => "staging",
            Self::Other => "other tensors",
        })
    }
}

/// What all the successive values of one parameter share.
pub(crate) struct Label {
    pub role: Role,
    pub name: OnceLock<String>,
    pub origin: Origin,
}

/// Data outside the device, which can be read a part at a time and more than once.
pub(crate) trait Loader: Send + Sync {
    /// Fills `words` with the elements from row-major position `start` on.
    fn load(&self, start: usize, words: &mut [u32]) -> Result<()>;
}

impl<F: Fn(usize, &mut [u32]) -> Result<()> + Send + Sync> Loader for F {
    fn load(&self, start: usize, words: &mut [u32]) -> Result<()> {
        self(start, words)
    }
}

#[derive(Clone)]
pub(crate) enum Residence {
    /// On the host or in a file, until a plan that needs it has been accepted.
    Outside(Arc<dyn Loader>),
    /// A parameter's initial value, which is likewise not computed before then.
    Unevaluated(Handle),
    /// In these pages on the device, and perhaps still in the tier from which it came.
    Pages(Vec<Arc<Buffer>>, Option<Arc<Extent>>),
    Tier(Arc<Extent>),
    /// The step at this line gave its pages to the parameter's next value.
    Overwritten(Origin),
    /// The step at this line began to overwrite it, and has not finished.
    Poisoned(Origin),
}

pub(crate) struct Value {
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// Present if a parameter owns the value, and so may overwrite it.
    pub label: Option<Arc<Label>>,
    residence: Mutex<Residence>,
    /// Initial values that are made from this one, and so are computed before it is overwritten.
    copies: Mutex<Vec<Weak<Value>>>,
}

impl Value {
    pub fn new(
        shape: &[usize],
        dtype: DType,
        label: Option<Arc<Label>>,
        at: Residence,
    ) -> Arc<Self> {
        Arc::new(Self {
            shape: shape.to_vec(),
            dtype,
            label,
            residence: Mutex::new(at),
            copies: Mutex::default(),
        })
    }

    pub fn residence(&self) -> Residence {
        lock(&self.residence).clone()
    }

    pub fn move_to(&self, residence: Residence) {
        // Dropped after the lock is released, because it may free a whole graph.
        let _previous = std::mem::replace(&mut *lock(&self.residence), residence);
    }

    pub fn add_copy(&self, copy: &Arc<Self>) {
        let mut copies = lock(&self.copies);
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(copy));
    }

    pub(super) fn copies(&self) -> Vec<Arc<Self>> {
        lock(&self.copies).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn resident_bytes(&self) -> u64 {
        match &*lock(&self.residence) {
            Residence::Pages(pages, _) => pages.iter().map(|page| page.bytes()).sum(),
            _ => 0,
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.label.as_ref()?.name.get().map(String::as_str)
    }

    /// Fails if the contents are gone. `reader` is the line that wants them.
    pub fn ensure_intact(&self, reader: Origin) -> Result<()> {
        let parameter = || self.name().map_or("a parameter".into(), |name| format!("`{name}`"));
        match *lock(&self.residence) {
            Residence::Overwritten(step) => Err(Error::new(
                ErrorKind::Overwritten,
                format!(
                    "the tensor made at {reader} needs the value that {} had before the update at \
                     {step}; return the tensor from the step, `eval` it first, or use `Param::snapshot`",
                    parameter()
                ),
            )),
            Residence::Poisoned(step) => Err(Error::new(
                ErrorKind::Poisoned,
                format!(
                    "{} was left half updated by the failed step at {step}; load it again with \
                     `Param::set`",
                    parameter()
                ),
            )),
            _ => Ok(()),
        }
    }
}
