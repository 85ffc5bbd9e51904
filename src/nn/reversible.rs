//! The reversible residual block of Gomez et al., "The Reversible Residual Network" (2017).

use super::{Module, Visitor};
use crate::{Tensor, invertible};

/// `y1 = x1 + f(x2)` and `y2 = x2 + g(y1)`, whose inputs the backward pass gets by subtracting.
///
/// A stack of these takes the same activation memory at any depth. See [`invertible`].
///
/// ```
/// use tightrope::nn::{Linear, Reversible};
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let block = Reversible::new(Linear::new(&device, 4, 4), Linear::new(&device, 4, 4));
/// let x = Tensor::randn(&device, [2, 4]);
/// let [y1, y2] = block.forward([&x, &x], |layer, x| layer.forward(x).tanh());
/// assert_eq!(y1.shape(), y2.shape());
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reversible<M> {
    /// The first residual function's parameters.
    pub f: M,
    /// The second's.
    pub g: M,
}

impl<M: Module> Module for Reversible<M> {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("f", &self.f);
        visitor.child("g", &self.g);
    }
}

impl<M> Reversible<M> {
    /// A block of two modules.
    pub fn new(f: M, g: M) -> Self {
        Self { f, g }
    }

    /// Applies the block. `apply` runs either module, and must keep the shape and not be random.
    #[track_caller]
    pub fn forward(
        &self,
        inputs: [&Tensor; 2],
        apply: impl Fn(&M, &Tensor) -> Tensor,
    ) -> [Tensor; 2] {
        let forward = |[x1, x2]: [&Tensor; 2]| {
            let y1 = x1 + apply(&self.f, x2);
            let y2 = x2 + apply(&self.g, &y1);
            [y1, y2]
        };
        let inverse = |[y1, y2]: [&Tensor; 2]| {
            let x2 = y2 - apply(&self.g, y1);
            [y1 - apply(&self.f, &x2), x2]
        };
        invertible(inputs, forward, inverse)
    }
}
