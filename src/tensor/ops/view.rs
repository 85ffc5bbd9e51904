//! Operators that rearrange elements. They take no memory: kernels read through them.

use std::ops::Bound;

use crate::graph::Op;
use crate::graph::shape::with_axis;
use crate::runtime::Origin;
use crate::tensor::arguments::{resolve, widen};
use crate::tensor::{Axes, Integer, Span, Tensor, assert_addressable};

impl Tensor {
    /// The same elements in another shape. One length may be -1, and is then inferred.
    #[track_caller]
    pub fn reshape<I: Integer>(&self, shape: impl AsRef<[I]>) -> Self {
        let wanted = widen(shape.as_ref());
        let length = |&n: &i64| if n < 0 { Some(1) } else { usize::try_from(n).ok() };
        let Some(mut shape) = wanted.iter().map(length).collect::<Option<Vec<usize>>>() else {
            panic!("shape {wanted:?} has too many elements");
        };
        assert_addressable(&shape);
        let known: usize = shape.iter().product();
        let open: Vec<usize> = (0..shape.len()).filter(|&axis| wanted[axis] < 0).collect();
        let valid = match open[..] {
            [] => known == self.numel(),
            [axis] if wanted[axis] == -1 && known > 0 => {
                shape[axis] = self.numel() / known;
                self.numel().is_multiple_of(known)
            }
            _ => false,
        };
        assert!(valid, "reshape: shape {:?} cannot become {wanted:?}", self.shape());
        self.apply(Op::Reshape, &shape)
    }

    /// Merges the axes from `first` to `last` into one.
    #[track_caller]
    pub fn flatten(&self, first: isize, last: isize) -> Self {
        if self.rank() == 0 {
            return self.reshape([1]);
        }
        let (first, last) = (self.axis("flatten", first), self.axis("flatten", last));
        assert!(first <= last, "flatten: axis {first} comes after axis {last}");
        let mut shape = self.shape().to_vec();
        shape.splice(first..=last, [self.shape()[first..=last].iter().product()]);
        self.reshape(shape)
    }

    /// Adds an axis of length one, which becomes the result's `axis`.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Self {
        let Some(position) = resolve(axis as i64, self.rank() + 1) else {
            panic!("unsqueeze: shape {:?} cannot get an axis at {axis}", self.shape());
        };
        let mut shape = self.shape().to_vec();
        shape.insert(position, 1);
        self.reshape(shape)
    }

    /// Removes those of `axes` that have length one.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Self {
        let axes = self.axes("squeeze", axes);
        let kept = (0..self.rank()).filter(|axis| self.shape()[*axis] != 1 || !axes.contains(axis));
        self.reshape(kept.map(|axis| self.shape()[axis]).collect::<Vec<_>>())
    }

    /// Reorders the axes: axis `i` of the result is `order[i]`.
    #[track_caller]
    pub fn permute<I: Integer>(&self, order: impl AsRef<[I]>) -> Self {
        let order = self.axes("permute", order.as_ref());
        let complete = order.len() == self.rank();
        assert!(complete, "permute: {order:?} is not an order of the axes of {:?}", self.shape());
        let shape: Vec<usize> = order.iter().map(|&axis| self.shape()[axis]).collect();
        self.apply(Op::Permute(order), &shape)
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Self {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(self.axis("transpose", a), self.axis("transpose", b));
        self.permute(order)
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(&self) -> Self {
        self.transpose(-2, -1)
    }

    /// Repeats axes of length one, and adds axes at the front. A length of -1 keeps an axis as it is.
    #[track_caller]
    pub fn expand<I: Integer>(&self, shape: impl AsRef<[I]>) -> Self {
        let wanted = widen(shape.as_ref());
        let length = |axis: usize| {
            let own = (axis + self.rank()).checked_sub(wanted.len()).map(|own| self.shape()[own]);
            match wanted[axis] {
                -1 => own,
                n => {
                    usize::try_from(n).ok().filter(|&n| own.is_none_or(|own| own == n || own == 1))
                }
            }
        };
        let shape: Option<Vec<usize>> = (0..wanted.len()).map(length).collect();
        match shape.filter(|shape| shape.len() >= self.rank()) {
            Some(shape) if shape == self.shape() => self.apply(Op::Expand, &shape),
            Some(shape) => self.broadcast_to(&shape),
            None => panic!("expand: shape {:?} cannot become {wanted:?}", self.shape()),
        }
    }

    /// `length` elements along `axis`, from `start` on. A negative start counts from the end.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: impl Integer, length: usize) -> Self {
        let (axis, given) = (self.axis("narrow", axis), start.widen());
        let size = self.shape()[axis];
        let start = usize::try_from(if given < 0 { given + size as i64 } else { given });
        let Some(start) = start.ok().filter(|&start| start <= size && length <= size - start)
        else {
            panic!(
                "narrow: axis {axis} of {:?} has no {length} elements from {given}",
                self.shape()
            );
        };
        self.strided(axis, start, 1, length)
    }

    /// A range along `axis`, such as `1..` or `..-1`. As in Python, negative ends count from the
    /// end, and ends beyond the axis stop there.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..5);
    /// assert_eq!(x.slice(0, 3..).to_vec::<i32>()?, [3, 4]);
    /// assert_eq!(x.slice(0, ..-3).to_vec::<i32>()?, [0, 1]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl Span) -> Self {
        self.slice_step(axis, range, 1)
    }

    /// Every `step`-th element of a [`slice`](Self::slice).
    #[track_caller]
    pub fn slice_step(&self, axis: isize, range: impl Span, step: usize) -> Self {
        assert!(step > 0, "slice: the step must not be zero");
        let axis = self.axis("slice", axis);
        let size = self.shape()[axis];
        let at = |position: i64, past: i64| {
            let from_start = position + if position < 0 { size as i64 } else { 0 };
            from_start.saturating_add(past).clamp(0, size as i64) as usize
        };
        let [start, end] = range.bounds();
        let start = match start {
            Bound::Included(start) => at(start, 0),
            Bound::Excluded(before) => at(before, 1),
            Bound::Unbounded => 0,
        };
        let end = match end {
            Bound::Included(last) => at(last, 1),
            Bound::Excluded(end) => at(end, 0),
            Bound::Unbounded => size,
        };
        let length = end.saturating_sub(start).div_ceil(step);
        self.strided(axis, start, if length > 1 { step as isize } else { 1 }, length)
    }

    /// The elements at one position along `axis`, without that axis.
    #[track_caller]
    pub fn select(&self, axis: isize, position: impl Integer) -> Self {
        self.narrow(axis, position, 1).squeeze(axis)
    }

    /// Cuts `axis` into `N` equal parts.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let [q, k, v] = Tensor::zeros(&Device::cpu(), [5, 24]).chunk(-1);
    /// assert_eq!(v.shape(), [5, 8]);
    /// ```
    ///
    /// # Panics
    /// If the axis's length is not a multiple of `N`. [`split`](Self::split) allows a remainder.
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: isize) -> [Self; N] {
        let size = self.size(axis);
        let divides = N > 0 && size.is_multiple_of(N);
        assert!(divides, "chunk: axis {axis} of {:?} does not have {N} equal parts", self.shape());
        let part = size / N;
        Origin::caller().pin(|| std::array::from_fn(|n| self.narrow(axis, n * part, part)))
    }

    /// Cuts `axis` into parts of `length`. The last may be shorter, and an empty axis has one part.
    #[track_caller]
    pub fn split(&self, length: usize, axis: isize) -> Vec<Self> {
        assert!(length > 0, "split: the length must not be zero");
        let size = self.size(axis);
        let mut parts = Vec::new();
        for start in (0..size.max(1)).step_by(length) {
            parts.push(self.narrow(axis, start, length.min(size - start)));
        }
        parts
    }

    /// The elements at each position along `axis`, without that axis. It undoes
    /// [`stack`](Self::stack).
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let columns = Tensor::arange(&Device::cpu(), 0..6).reshape([2, 3]).unbind(1);
    /// assert_eq!(columns[2].to_vec::<i32>()?, [2, 5]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn unbind(&self, axis: isize) -> Vec<Self> {
        let size = self.shape()[self.axis("unbind", axis)];
        Origin::caller().pin(|| (0..size).map(|position| self.select(axis, position)).collect())
    }

    /// Reverses `axes`.
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Self {
        let mut flipped = self.clone();
        for axis in self.axes("flip", axes) {
            let size = self.shape()[axis];
            flipped = flipped.strided(axis, size.saturating_sub(1), -1, size);
        }
        flipped
    }

    /// Broadcasts to a shape that is known to fit.
    #[track_caller]
    pub(in crate::tensor) fn broadcast_to(&self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self.clone();
        }
        let ones = vec![1; shape.len() - self.rank()];
        self.view(Op::Reshape, &[&ones, self.shape()].concat()).view(Op::Expand, shape)
    }

    #[track_caller]
    fn strided(&self, axis: usize, start: usize, step: isize, length: usize) -> Self {
        self.apply(Op::Slice { axis, start, step }, &with_axis(self.shape(), axis, length))
    }

    /// Applies an operator that changes nothing unless it changes the shape. Public operators make a
    /// node even then, because a gradient can be taken with respect to their result alone.
    #[track_caller]
    fn view(&self, op: Op, shape: &[usize]) -> Self {
        if shape == self.shape() { self.clone() } else { self.apply(op, shape) }
    }
}
