//! Sorting, and the greatest few. The values are gathered at the positions, which gives their gradient.

use super::order::{MAX_LENGTH, first_positions};
use crate::graph::shape::with_axis;
use crate::runtime::Origin;
use crate::tensor::Tensor;

/// The options of [`Tensor::sort_with`] and [`Tensor::argsort_with`].
///
/// ```
/// use tightrope::{Device, Sort, Tensor};
///
/// let x = Tensor::from_vec(&Device::cpu(), vec![1, 3, 2, 3], [4]);
/// assert_eq!(x.argsort_with(0, Sort::new().descending(true)).to_vec::<i32>()?, [1, 3, 2, 0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sort {
    descending: bool,
}

impl Sort {
    /// The least element first.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the greatest comes first. Equal elements keep their order either way.
    pub fn descending(mut self, descending: bool) -> Self {
        self.descending = descending;
        self
    }
}

/// The options of [`Tensor::topk_with`].
///
/// ```
/// use tightrope::{Device, Tensor, TopK};
///
/// let distances = Tensor::from_vec(&Device::cpu(), vec![0.5, 0.1, 0.9, 0.3], [4]);
/// let (_, nearest) = distances.topk_with(2, 0, TopK::new().largest(false));
/// assert_eq!(nearest.to_vec::<i32>()?, [1, 3]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TopK {
    smallest: bool,
}

impl TopK {
    /// The greatest elements, from the greatest down.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to take the greatest elements, or else the least, from the least up.
    pub fn largest(mut self, largest: bool) -> Self {
        self.smallest = !largest;
        self
    }
}

impl Tensor {
    /// The elements along `axis` from the least up, and the positions that they came from.
    ///
    /// Equal elements keep their order, and NaN is greater than any number. An axis of length `n`
    /// takes `O(n log² n)` work.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let (values, indices) = Tensor::from_vec(&Device::cpu(), vec![7, 5, 7, 6], [4]).sort(0);
    /// assert_eq!(values.to_vec::<i32>()?, [5, 6, 7, 7]);
    /// assert_eq!(indices.to_vec::<i32>()?, [1, 3, 0, 2]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn sort(&self, axis: isize) -> (Self, Self) {
        self.sort_with(axis, Sort::new())
    }

    /// [`sort`](Self::sort), with options.
    #[track_caller]
    pub fn sort_with(&self, axis: isize, options: Sort) -> (Self, Self) {
        self.first_in_order("sort", axis, None, options.descending)
    }

    /// The positions that [`sort`](Self::sort) gives.
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Self {
        self.argsort_with(axis, Sort::new())
    }

    /// [`argsort`](Self::argsort), with options.
    #[track_caller]
    pub fn argsort_with(&self, axis: isize, options: Sort) -> Self {
        self.first_in_order("argsort", axis, None, options.descending).1
    }

    /// The `k` greatest elements along `axis` from the greatest down, and their positions.
    ///
    /// It equals the start of a descending [`sort`](Self::sort), for `O(n log² k)` work.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let scores = Tensor::from_vec(&Device::cpu(), vec![0.1, 0.4, 0.2, 0.3], [1, 4]);
    /// let (gates, experts) = scores.topk(2, -1);
    /// assert_eq!(gates.to_vec::<f32>()?, [0.4, 0.3]);
    /// assert_eq!(experts.to_vec::<i32>()?, [1, 3]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn topk(&self, k: usize, axis: isize) -> (Self, Self) {
        self.topk_with(k, axis, TopK::new())
    }

    /// [`topk`](Self::topk), with options.
    #[track_caller]
    pub fn topk_with(&self, k: usize, axis: isize, options: TopK) -> (Self, Self) {
        self.first_in_order("topk", axis, Some(k), !options.smallest)
    }

    /// The first `count` elements in order, or else all, and their positions.
    #[track_caller]
    fn first_in_order(
        &self,
        operator: &str,
        axis: isize,
        count: Option<usize>,
        descending: bool,
    ) -> (Self, Self) {
        let x = self.at_least_vector();
        let (axis, own) = (x.axis(operator, axis), self.shape());
        let length = x.shape()[axis];
        let count = count.unwrap_or(length);
        assert!(count <= length, "{operator}: axis {axis} of {own:?} has no {count} elements");
        assert!(count > 0 || self.rank() > 0, "{operator}: a scalar has one element, not none");
        assert!(length <= MAX_LENGTH, "{operator}: axis {axis} of {own:?} is longer than 2^29");

        let shape = with_axis(x.shape(), axis, count);
        let positions = Origin::caller().pin(|| {
            if shape.contains(&0) {
                return Self::full(self.device(), &shape, 0);
            }
            let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|n| n.iter().product());
            // Two kernels may round one expression differently, and then disagree on the order.
            let stored = x.detach().transient().reshape([outer, length, inner]);
            first_positions(&stored, count, descending).reshape(&shape)
        });
        let values = x.gather_aligned(axis, &positions, false);
        let shape = if self.rank() == 0 { own } else { &shape };
        (values.reshape(shape), positions.reshape(shape))
    }
}
