//! Operators that replace the elements at positions from a tensor of integers.
//!
//! Of several writes to one place the last wins, and only it gets a gradient. Each place looks up its
//! writer, so no two threads ever write to it.

use crate::graph::shape::with_axis;
use crate::graph::{DType, Derivative, Op, ReduceOp};
use crate::tensor::{Operand, Tensor};

impl Tensor {
    /// This tensor with `source` written at `index` along `axis`: `out[index[i][j]][j] = source[i][j]`
    /// for axis 0. The source may be a number. Of duplicates the last wins.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let (x, index) = (Tensor::arange(&device, 0..4), Tensor::from_vec(&device, vec![2, 0, 2], [3]));
    /// assert_eq!(x.scatter(0, &index, Tensor::arange(&device, 7..10)).to_vec::<i32>()?, [8, 1, 9, 3]);
    /// assert_eq!(x.scatter(0, &index, -1).to_vec::<i32>()?, [-1, 1, -1, 3]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn scatter<T: Operand>(&self, axis: isize, index: &Self, source: T) -> Self {
        let source = self.written("scatter", source).at_least_vector();
        let (base, index) = (self.at_least_vector(), index.at_least_vector());
        let axis = base.axis("scatter", axis);
        if index.numel() == 0 {
            let nowhere = Self::full(self.device(), [], false);
            return self.replaced_where(&nowhere, &source.none_of_it().sum(0).cast(self.dtype()));
        }
        base.check_index("scatter", axis, &index);
        let shape = with_axis(index.shape(), axis, base.shape()[axis]);
        let (is_written, values) = if T::IS_NUMBER {
            (index.ones_like().scatter_aligned(axis, &index, &shape, true).gt(0), source)
        } else {
            source.check_covers("scatter", &index);
            let writers = last_writers(axis, &index, shape[axis]);
            let values = source.corner(index.shape()).gather_aligned(axis, &writers, false);
            (writers.ge(0), values.padded_to(base.shape()))
        };
        base.replaced_where(&is_written.padded_to(base.shape()), &values).reshape(self.shape())
    }

    /// This tensor with the slices of `source` along `axis` written at the positions in a vector. Of
    /// duplicates the last wins.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let (x, row) = (Tensor::zeros(&device, [2, 2]), Tensor::ones(&device, [1, 2]));
    /// let y = x.index_copy(0, &Tensor::from_vec(&device, vec![1], [1]), &row);
    /// assert_eq!(y.to_vec::<f32>()?, [0.0, 0.0, 1.0, 1.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn index_copy(&self, axis: isize, index: &Self, source: &Self) -> Self {
        let (base, source) = (self.at_least_vector(), self.written("index_copy", source));
        let (axis, source) = (base.axis("index_copy", axis), source.at_least_vector());
        base.check_slices("index_copy", axis, index, &source);
        let writers = last_writers(0, &index.at_least_vector(), base.shape()[axis]);
        let writers = writers.spread_along(axis, base.shape());
        let values = source.gather_aligned(axis, &writers, false);
        base.replaced_where(&writers.ge(0), &values).reshape(self.shape())
    }

    /// What is to be written into this tensor. A number becomes a scalar of this tensor's type.
    #[track_caller]
    pub(super) fn written<T: Operand>(&self, operator: &str, source: T) -> Self {
        if T::IS_NUMBER {
            return source.into_tensor(&Self::scalar(self.device(), 0)).cast(self.dtype());
        }
        let source = source.into_tensor(self);
        if !source.dtype().mixes_with(self.dtype()) {
            source.expect_dtype(operator, "source", self.dtype());
        }
        source
    }

    /// As [`masked_fill`](Self::masked_fill), but a 16-bit type that both sides have is kept.
    #[track_caller]
    pub(super) fn replaced_where(&self, mask: &Self, values: &Self) -> Self {
        let (chosen, dtype) = (mask.where_cond(values, self), self.dtype());
        if chosen.dtype() == dtype || values.dtype() != dtype {
            return chosen;
        }
        let op = Op::Alias(Derivative::Unrounded);
        chosen.derive(op, &[&chosen.cast(dtype), &chosen], chosen.shape(), dtype)
    }
}

/// For each of `length` places along `axis`, the last position at which `index` names it, or else
/// a negative number.
#[track_caller]
fn last_writers(axis: usize, index: &Tensor, length: usize) -> Tensor {
    let positions = index.positions_along(axis).broadcast_to(index.shape());
    let op = Op::Scatter { axis, checked: true, reduce: ReduceOp::Max };
    index.derive(op, &[index, &positions], &with_axis(index.shape(), axis, length), DType::I32)
}
