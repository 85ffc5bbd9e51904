//! Running products, maxima and log-sums, by combining neighbours in a tree.
//!
//! The work and the memory are linear in the length. The gradient is that of the combinations, so
//! nothing is divided by an element or subtracted from an infinity.

use crate::graph::shape::with_axis;
use crate::graph::{DType, Hint};
use crate::runtime::Origin;
use crate::tensor::Tensor;

/// An associative operator, given the earlier operand first.
type Combine = fn(&Tensor, &Tensor) -> Tensor;

impl Tensor {
    /// The product of each element and all before it along `axis`. Zeros get their true gradient.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// assert_eq!(Tensor::arange(&Device::cpu(), 1..5).cumprod(0).to_vec::<i32>()?, [1, 2, 6, 24]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Self {
        let x = self.at_least_vector().cast(self.dtype().promote(DType::I32));
        let axis = x.axis("cumprod", axis);
        Origin::caller().pin(|| prefixes(&x, axis, |a, b| a * b).reshape(self.shape()))
    }

    /// `log(cumsum(exp(x)))` along `axis`, without overflow. A result of -∞ passes no gradient.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::from_vec(&Device::cpu(), vec![f32::NEG_INFINITY, -900.0, 900.0], [3]);
    /// assert_eq!(x.logcumsumexp(0).to_vec::<f32>()?, [f32::NEG_INFINITY, -900.0, 900.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn logcumsumexp(&self, axis: isize) -> Self {
        let x = self.at_least_vector().cast(DType::F32);
        let axis = x.axis("logcumsumexp", axis);
        Origin::caller().pin(|| {
            let nothing = x.literal(f64::NEG_INFINITY);
            let terms = x.eq(&nothing).where_cond(&nothing, &x);
            prefixes(&terms, axis, log_of_sum).reshape(self.shape())
        })
    }

    /// The greatest of each element and all before it along `axis`, and the last position that has it.
    /// NaN is greater than any number.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let (values, indices) = Tensor::from_vec(&Device::cpu(), vec![2, 1, 2, 3], [4]).cummax(0);
    /// assert_eq!(values.to_vec::<i32>()?, [2, 2, 2, 3]);
    /// assert_eq!(indices.to_vec::<i32>()?, [0, 0, 2, 3]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn cummax(&self, axis: isize) -> (Self, Self) {
        self.running_extreme("cummax", axis, |a, b| a.maximum(b))
    }

    /// As [`cummax`](Self::cummax), for the least. NaN is less than any number.
    #[track_caller]
    pub fn cummin(&self, axis: isize) -> (Self, Self) {
        self.running_extreme("cummin", axis, |a, b| a.minimum(b))
    }

    #[track_caller]
    fn running_extreme(&self, operator: &str, axis: isize, extreme: Combine) -> (Self, Self) {
        let x = self.at_least_vector();
        let axis = x.axis(operator, axis);
        Origin::caller().pin(|| {
            // Two kernels may round one expression differently, and then no element would be equal.
            let stored = x.detach().transient().cast(x.dtype().promote(DType::I32));
            let is_record = stored.eq(prefixes(&stored, axis, extreme)) | stored.isnan();
            let records = is_record.where_cond(x.positions_along(axis), 0).hint(Hint::Store);
            let positions = prefixes(&records, axis, |a, b| a.maximum(b));
            let values = x.gather_aligned(axis, &positions, false);
            (values.reshape(self.shape()), positions.reshape(self.shape()))
        })
    }
}

/// Combines each element with all before it. Recurses once for each factor of two in the length.
fn prefixes(x: &Tensor, axis: usize, combine: Combine) -> Tensor {
    let (length, along) = (x.shape()[axis], axis as isize);
    if length <= 1 {
        return x.clone();
    }
    let count = length.div_ceil(2);
    let mut shape = with_axis(x.shape(), axis, 2);
    shape.insert(axis, count);
    let pairs = x.pad(along, 0, length % 2).reshape(shape);
    let [first, second] = pairs.chunk(along + 1);
    // Fused into the next level, each level would be computed twice.
    let totals = combine(&first, &second).hint(Hint::Store);
    let running = prefixes(&totals.squeeze(axis + 1), axis, combine).hint(Hint::Store);
    let running = running.unsqueeze(along + 1);
    let before = running.pad(along, 1, 0).narrow(along, 0, count);
    let is_start = |axis: usize| pairs.positions_along(axis).eq(0);
    let at_first = is_start(axis).where_cond(&first, combine(&before, &first));
    let both = is_start(axis + 1).where_cond(at_first, running);
    both.flatten(along, along + 1).narrow(along, 0, length)
}

/// `log(exp(a) + exp(b))`.
fn log_of_sum(a: &Tensor, b: &Tensor) -> Tensor {
    let is_rising = a.lt(b);
    let (high, low) = (is_rising.where_cond(b, a), is_rising.where_cond(a, b));
    // The difference of equal infinities would be NaN.
    let gap = (a.eq(b) & a.isinf()).where_cond(a.literal(f64::NEG_INFINITY), low - &high);
    high + gap.exp().log1p()
}
