//! Operators that take positions from a tensor of integers.
//!
//! An index outside its axis, negative ones included, is an
//! [`IndexOutOfRange`](crate::ErrorKind::IndexOutOfRange) error when the step runs, before any update.

use crate::graph::shape::with_axis;
use crate::graph::{DType, Op, ReduceOp};
use crate::tensor::Tensor;

impl Tensor {
    /// Picks an element along `axis` for each of `index`: `out[i][j] = self[index[i][j]][j]` for axis 0.
    ///
    /// The index has this tensor's rank, and is no longer on the other axes.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let x = Tensor::arange(&device, 10..16).reshape([2, 3]);
    /// let index = Tensor::from_vec(&device, vec![2, 0], [2, 1]);
    /// assert_eq!(x.gather(1, &index).to_vec::<i32>()?, [12, 13]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn gather(&self, axis: isize, index: &Self) -> Self {
        if index.numel() == 0 {
            return self.none_of_it().reshape(index.shape());
        }
        let (table, positions) = (self.at_least_vector(), index.at_least_vector());
        let axis = table.axis("gather", axis);
        table.check_index("gather", axis, &positions);
        let table = table.corner(&with_axis(positions.shape(), axis, table.shape()[axis]));
        table.gather_aligned(axis, &positions, true).reshape(index.shape())
    }

    /// The slices along `axis` at the positions in a vector.
    #[track_caller]
    pub fn index_select(&self, axis: isize, index: &Self) -> Self {
        index.expect_dtype("index_select", "index", DType::I32);
        assert!(
            index.rank() <= 1,
            "index_select: the index must be a vector, not {:?}",
            index.shape()
        );
        let table = self.at_least_vector();
        let axis = table.axis("index_select", axis);
        let along = index.reshape(with_axis(&vec![1; table.rank()], axis, index.numel()));
        let positions = along.broadcast_to(&with_axis(table.shape(), axis, index.numel()));
        let selected = table.gather_aligned(axis, &positions, true);
        if self.rank() == 0 { selected.squeeze(0) } else { selected }
    }

    /// The rows of this table at `index`, in the index's shape plus the axis of a row.
    #[track_caller]
    pub fn embedding(&self, index: &Self) -> Self {
        assert!(self.rank() == 2, "embedding: the table must be a matrix, not {:?}", self.shape());
        index.expect_dtype("embedding", "index", DType::I32);
        let rows = self.index_select(0, &index.reshape([index.numel()]));
        rows.reshape([index.shape(), &self.shape()[1..]].concat())
    }

    /// This tensor plus `source` at `index` along `axis`: `out[index[i][j]][j] += source[i][j]` for
    /// axis 0. Duplicates are summed in a fixed order.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let index = Tensor::from_vec(&device, vec![2, 0, 2], [3]);
    /// let counts = Tensor::zeros(&device, [3]).scatter_add(0, &index, &Tensor::ones(&device, [3]));
    /// assert_eq!(counts.to_vec::<f32>()?, [1.0, 0.0, 2.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_add(&self, axis: isize, index: &Self, source: &Self) -> Self {
        if !source.dtype().mixes_with(self.dtype()) {
            source.expect_dtype("scatter_add", "source", self.dtype());
        }
        if index.numel() == 0 {
            return self + source.none_of_it().sum(0);
        }
        let (base, index, source) =
            (self.at_least_vector(), index.at_least_vector(), source.at_least_vector());
        let axis = base.axis("scatter_add", axis);
        base.check_index("scatter_add", axis, &index);
        let covered = source.rank() == index.rank()
            && source.shape().iter().zip(index.shape()).all(|(s, i)| s >= i);
        assert!(
            covered,
            "scatter_add: source {:?} does not cover index {:?}",
            source.shape(),
            index.shape()
        );

        let shape = with_axis(index.shape(), axis, base.shape()[axis]);
        let mut added = source.corner(index.shape()).scatter_aligned(axis, &index, &shape, true);
        for (axis, (whole, part)) in base.shape().iter().zip(shape).enumerate() {
            added = added.pad(axis as isize, 0, whole - part);
        }
        (base + added).reshape(self.shape())
    }

    /// Floats with one more axis, of length `classes`, that are 1 at each of these integers.
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Self {
        self.expect_dtype("one_hot", "index", DType::I32);
        let index = self.unsqueeze(-1);
        let shape = [self.shape(), &[classes]].concat();
        Self::ones(self.device(), index.shape()).scatter_aligned(self.rank(), &index, &shape, true)
    }

    /// See [`Op::Gather`].
    #[track_caller]
    pub(in crate::tensor) fn gather_aligned(
        &self,
        axis: usize,
        index: &Self,
        checked: bool,
    ) -> Self {
        self.derive(Op::Gather { axis, checked }, &[self, index], index.shape(), self.dtype())
    }

    /// See [`Op::Scatter`].
    #[track_caller]
    pub(in crate::tensor) fn scatter_aligned(
        &self,
        axis: usize,
        index: &Self,
        shape: &[usize],
        checked: bool,
    ) -> Self {
        let values = self.cast(self.dtype().promote(DType::I32));
        self.derive(
            Op::Scatter { axis, checked, reduce: ReduceOp::Sum },
            &[index, &values],
            shape,
            values.dtype(),
        )
    }

    #[track_caller]
    fn check_index(&self, operator: &str, axis: usize, index: &Self) {
        index.expect_dtype(operator, "index", DType::I32);
        let fits = index.rank() == self.rank()
            && (0..self.rank())
                .all(|other| other == axis || index.shape()[other] <= self.shape()[other]);
        assert!(
            fits,
            "{operator}: index {:?} does not fit {:?} off axis {axis}",
            index.shape(),
            self.shape()
        );
    }

    /// What an empty index picks, whatever its shape. It still depends on this tensor.
    #[track_caller]
    fn none_of_it(&self) -> Self {
        self.reshape([self.numel()]).narrow(0, 0, 0)
    }

    /// The first `shape` elements along each axis.
    #[track_caller]
    fn corner(&self, shape: &[usize]) -> Self {
        let mut corner = self.clone();
        for (axis, &length) in
            shape.iter().enumerate().filter(|&(axis, &n)| n != self.shape()[axis])
        {
            corner = corner.narrow(axis as isize, 0, length);
        }
        corner
    }

    #[track_caller]
    pub(in crate::tensor) fn at_least_vector(&self) -> Self {
        if self.rank() == 0 { self.reshape([1]) } else { self.clone() }
    }
}
