//! Softmax and its logarithm.

use super::Upstream;
use crate::Result;
use crate::graph::{Composite, DType};
use crate::tensor::Tensor;

impl Tensor {
    /// Exponentials that sum to one along `axis`.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Self {
        let (x, axes) = (self.cast(DType::F32), self.axes("softmax", axis));
        let exponentials = (&x - x.exponent_shift(&axes)).exp();
        let y = &exponentials / exponentials.sum_keepdim(&axes);
        let [axis] = axes[..] else { return y };
        let [y] = Self::composite(Composite::Softmax { axis }, &[&x], [&y]);
        y
    }

    /// The logarithm of [`softmax`](Self::softmax), without overflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Self {
        let (x, axes) = (self.cast(DType::F32), self.axes("log_softmax", axis));
        let shifted = &x - x.exponent_shift(&axes);
        let y = &shifted - shifted.exp().sum_keepdim(&axes).log();
        let [axis] = axes[..] else { return y };
        let [y] = Self::composite(Composite::LogSoftmax { axis }, &[&x], [&y]);
        y
    }
}

/// It needs only the result.
pub(super) fn gradients(softmax: &Composite, upstream: &Upstream) -> Result<Vec<Option<Tensor>>> {
    let &Composite::Softmax { axis } = softmax else { unreachable!("it is a softmax") };
    let (y, g) = (upstream.result(0), upstream.gradient(0));
    Ok(vec![Some(&y * (&g - (&g * &y).sum_keepdim(axis)))])
}
