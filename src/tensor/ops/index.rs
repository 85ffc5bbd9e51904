//! Operators that take positions from a tensor of integers.
//!
//! An index outside its axis, negative ones included, is an
//! [`IndexOutOfRange`](crate::ErrorKind::IndexOutOfRange) error when the step runs, before any update.

use crate::graph::shape::with_axis;
use crate::graph::{DType, Op, ReduceOp};
use crate::tensor::arguments::resolve;
use crate::tensor::{Integer, Operand, Tensor};

/// The options of [`Tensor::embedding_with`].
///
/// ```
/// use tightrope::{Device, Lookup, Tensor, grad};
///
/// let device = Device::cpu();
/// let (table, tokens) = (Tensor::ones(&device, [2, 1]), Tensor::arange(&device, 0..2));
/// let rows = table.embedding_with(&tokens, Lookup::new().padding_idx(0));
/// let [gradient] = grad(&rows.sum(..), [&table])?;
/// assert_eq!(gradient.to_vec::<f32>()?, [0.0, 1.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Lookup {
    padding_idx: Option<i64>,
}

impl Lookup {
    /// Every row gets its gradient.
    pub fn new() -> Self {
        Self::default()
    }

    /// A row that gets no gradient. A negative one counts from the end.
    pub fn padding_idx(mut self, row: impl Integer) -> Self {
        self.padding_idx = Some(row.widen());
        self
    }
}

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
        let positions = index.spread_along(axis, &with_axis(table.shape(), axis, index.numel()));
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

    /// [`embedding`](Self::embedding), with options.
    #[track_caller]
    pub fn embedding_with(&self, index: &Self, options: Lookup) -> Self {
        let rows = self.embedding(index);
        let Some(given) = options.padding_idx else { return rows };
        let Some(padding) = resolve(given, self.size(0)) else {
            panic!("embedding: table {:?} has no row {given} for padding", self.shape());
        };
        rows.replaced_where(&index.eq(padding as i32).unsqueeze(-1), &rows.detach())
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
        source.check_covers("scatter_add", &index);
        let shape = with_axis(index.shape(), axis, base.shape()[axis]);
        let added = source.corner(index.shape()).scatter_aligned(axis, &index, &shape, true);
        (&base + added.padded_to(base.shape())).reshape(self.shape())
    }

    /// This tensor plus the slices of `source` along `axis`, at the positions in a vector. Duplicates
    /// are summed in a fixed order.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let messages = Tensor::arange(&device, 0..6).reshape([3, 2]);
    /// let targets = Tensor::from_vec(&device, vec![1, 0, 1], [3]);
    /// let sums = Tensor::full(&device, [2, 2], 0).index_add(0, &targets, &messages);
    /// assert_eq!(sums.to_vec::<i32>()?, [2, 3, 4, 6]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn index_add(&self, axis: isize, index: &Self, source: &Self) -> Self {
        let (base, source) = (self.at_least_vector(), self.written("index_add", source));
        let (axis, source) = (base.axis("index_add", axis), source.at_least_vector());
        base.check_slices("index_add", axis, index, &source);
        let positions = index.spread_along(axis, source.shape());
        (&base + source.scatter_aligned(axis, &positions, base.shape(), true)).reshape(self.shape())
    }

    /// [`index_add`](Self::index_add) of `source` times `alpha`.
    #[track_caller]
    pub fn index_add_with(
        &self,
        axis: isize,
        index: &Self,
        source: &Self,
        alpha: impl Operand,
    ) -> Self {
        self.index_add(axis, index, &(source * alpha))
    }

    /// How often each integer below `length` occurs in this vector. Any other is out of range.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let labels = Tensor::from_vec(&Device::cpu(), vec![2, 0, 2], [3]);
    /// assert_eq!(labels.bincount(4).to_vec::<i32>()?, [1, 0, 2, 0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn bincount(&self, length: usize) -> Self {
        self.bincount_with(length, &self.ones_like())
    }

    /// As [`bincount`](Self::bincount), where each integer counts as much as its weight.
    #[track_caller]
    pub fn bincount_with(&self, length: usize, weights: &Self) -> Self {
        self.expect_dtype("bincount", "tensor", DType::I32);
        let (own, theirs) = (self.shape(), weights.shape());
        assert!(self.rank() == 1, "bincount: the tensor must be a vector, not {own:?}");
        assert!(own == theirs, "bincount: weights {theirs:?} do not fit {own:?}");
        weights.scatter_aligned(0, self, &[length], true)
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
    pub(in crate::tensor) fn check_index(&self, operator: &str, axis: usize, index: &Self) {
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

    /// Checks that this source has an element for each of `index`.
    #[track_caller]
    pub(super) fn check_covers(&self, operator: &str, index: &Self) {
        let (own, needed) = (self.shape(), index.shape());
        let covers = own.len() == needed.len() && own.iter().zip(needed).all(|(s, i)| s >= i);
        assert!(covers, "{operator}: source {own:?} does not cover index {needed:?}");
    }

    /// Checks that `source` has one of this tensor's slices for each position in a vector.
    #[track_caller]
    pub(super) fn check_slices(&self, operator: &str, axis: usize, index: &Self, source: &Self) {
        index.expect_dtype(operator, "index", DType::I32);
        let (own, positions) = (self.shape(), index.shape());
        assert!(index.rank() <= 1, "{operator}: the index must be a vector, not {positions:?}");
        assert!(
            source.shape() == with_axis(own, axis, index.numel()),
            "{operator}: source {:?} does not fit index {positions:?} along axis {axis} of {own:?}",
            source.shape()
        );
    }

    /// This vector along `axis` of `shape`, and repeated along the others.
    #[track_caller]
    pub(super) fn spread_along(&self, axis: usize, shape: &[usize]) -> Self {
        self.reshape(with_axis(&vec![1; shape.len()], axis, self.numel())).broadcast_to(shape)
    }

    /// The tensor of `shape` whose [`corner`](Self::corner) this is, with zeros elsewhere.
    #[track_caller]
    pub(super) fn padded_to(&self, shape: &[usize]) -> Self {
        let mut padded = self.clone();
        for (axis, (whole, part)) in shape.iter().zip(self.shape()).enumerate() {
            padded = padded.pad(axis as isize, 0, whole - part);
        }
        padded
    }

    /// What an empty index picks, whatever its shape. It still depends on this tensor.
    #[track_caller]
    pub(in crate::tensor) fn none_of_it(&self) -> Self {
        self.reshape([self.numel()]).narrow(0, 0, 0)
    }

    /// The first `shape` elements along each axis.
    #[track_caller]
    pub(in crate::tensor) fn corner(&self, shape: &[usize]) -> Self {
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
