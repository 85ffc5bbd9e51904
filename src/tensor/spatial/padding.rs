//! Padding that repeats a tensor's own elements.

use crate::graph::shape::with_axis;
use crate::tensor::Tensor;

/// What lies beyond the ends of an axis.
///
/// ```
/// use tightrope::{Device, PadMode, Tensor};
///
/// let x = Tensor::arange(&Device::cpu(), 1..4);
/// let padded = |mode| x.pad_mode(0, 2, 1, mode).to_vec::<i32>();
/// assert_eq!(padded(PadMode::Reflect)?, [3, 2, 1, 2, 3, 2]);
/// assert_eq!(padded(PadMode::Replicate)?, [1, 1, 1, 2, 3, 3]);
/// assert_eq!(padded(PadMode::Circular)?, [2, 3, 1, 2, 3, 1]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PadMode {
    /// Zeros.
    #[default]
    Zeros,
    /// The axis mirrored about its end, which is not repeated. The padding is shorter than the axis.
    Reflect,
    /// The element at the end.
    Replicate,
    /// The other end. The padding is no longer than the axis.
    Circular,
}

impl Tensor {
    /// Adds elements before and after `axis`, as `mode` says. Like a view, it takes no memory.
    #[track_caller]
    pub fn pad_mode(&self, axis: isize, before: usize, after: usize, mode: PadMode) -> Self {
        self.padded("pad_mode", self.axis("pad_mode", axis), [before, after], mode)
    }

    #[track_caller]
    pub(in crate::tensor) fn padded(
        &self,
        operator: &str,
        axis: usize,
        [before, after]: [usize; 2],
        mode: PadMode,
    ) -> Self {
        let (along, length, most) = (axis as isize, self.shape()[axis], before.max(after));
        let is_possible = match mode {
            _ if most == 0 => true,
            PadMode::Zeros => true,
            PadMode::Reflect => most < length,
            PadMode::Replicate => length > 0,
            PadMode::Circular => most <= length,
        };
        assert!(
            is_possible,
            "{operator}: axis {axis} of {:?} is too short for {mode:?} padding of {most}",
            self.shape()
        );
        let resized = |length: usize| with_axis(self.shape(), axis, length);
        let [first, last] = match mode {
            PadMode::Reflect if most > 0 => [
                self.narrow(along, 1, before).flip(axis),
                self.narrow(along, length - 1 - after, after).flip(axis),
            ],
            PadMode::Replicate if most > 0 => [
                self.narrow(along, 0, 1).broadcast_to(&resized(before)),
                self.narrow(along, -1, 1).broadcast_to(&resized(after)),
            ],
            PadMode::Circular => {
                [self.narrow(along, length - before, before), self.narrow(along, 0, after)]
            }
            _ => return self.pad(along, before, after),
        };
        let (first, last) = ((before > 0).then_some(&first), (after > 0).then_some(&last));
        // Without padding the result is still a node of its own, as every operator's is.
        let middle = self.pad(along, 0, 0);
        Self::cat([first, Some(&middle), last].into_iter().flatten(), along)
    }
}
