//! Operators that repeat or rotate elements. Kernels read through them, as through views.

use crate::graph::shape::with_axis;
use crate::tensor::{Integer, Tensor};

impl Tensor {
    /// Moves each element `shift` places along `axis`. Those that pass an end come in at the other.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..4);
    /// assert_eq!(x.roll(1, 0).to_vec::<i32>()?, [3, 0, 1, 2]);
    /// assert_eq!(x.roll(-1, 0).to_vec::<i32>()?, [1, 2, 3, 0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn roll(&self, shift: impl Integer, axis: isize) -> Self {
        let x = self.at_least_vector();
        let length = x.shape()[x.axis("roll", axis)];
        let moved = shift.widen().rem_euclid(length.max(1) as i64) as usize;
        if moved == 0 {
            return self.reshape(self.shape());
        }
        let stays = length - moved;
        Self::cat([&x.narrow(axis, stays, moved), &x.narrow(axis, 0, stays)], axis)
    }

    /// Copies of this tensor side by side, `counts[i]` along axis `i`. More counts than axes add axes
    /// at the front.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..2);
    /// assert_eq!(x.repeat([2]).to_vec::<i32>()?, [0, 1, 0, 1]);
    /// assert_eq!(x.repeat([3, 2]).shape(), [3, 4]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn repeat(&self, counts: impl AsRef<[usize]>) -> Self {
        let counts = counts.as_ref();
        let Some(added) = counts.len().checked_sub(self.rank()) else {
            panic!("repeat: {counts:?} has no count for each axis of {:?}", self.shape());
        };
        let mut repeated = self.reshape([&vec![1; added], self.shape()].concat());
        for (axis, &count) in counts.iter().enumerate().filter(|&(_, &count)| count != 1) {
            repeated = repeated.merged_with_copies(axis, axis, count);
        }
        repeated
    }

    /// As [`repeat`](Self::repeat), but too few counts apply to the last axes.
    #[track_caller]
    pub fn tile(&self, counts: impl AsRef<[usize]>) -> Self {
        let counts = counts.as_ref();
        self.repeat([&vec![1; self.rank().saturating_sub(counts.len())], counts].concat())
    }

    /// Each element `count` times in a row along `axis`.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..2);
    /// assert_eq!(x.repeat_interleave(2, 0).to_vec::<i32>()?, [0, 0, 1, 1]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn repeat_interleave(&self, count: usize, axis: isize) -> Self {
        let x = self.at_least_vector();
        let axis = x.axis("repeat_interleave", axis);
        x.merged_with_copies(axis, axis + 1, count)
    }

    /// Adds an axis of `count` copies at `position`, which is beside `axis`, and merges the two.
    #[track_caller]
    fn merged_with_copies(&self, axis: usize, position: usize, count: usize) -> Self {
        let once = self.unsqueeze(position as isize);
        let copies = once.broadcast_to(&with_axis(once.shape(), position, count));
        copies.flatten(axis as isize, axis as isize + 1)
    }
}
