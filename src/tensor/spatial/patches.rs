//! Operators that cut images into patches, and put them together again.

use super::for_each_axis;
use crate::graph::Window;
use crate::tensor::ops::window::{Sliding, sliding_setters};
use crate::tensor::{PerAxis, Tensor};

/// The patches of [`unfold2d`](Tensor::unfold2d) and [`fold2d`](Tensor::fold2d).
///
/// ```
/// use tightrope::{Device, Tensor, Unfold};
///
/// let (x, patches) = (Tensor::ones(&Device::cpu(), [1, 2, 3]), Unfold::new(2));
/// let columns = x.unfold2d(patches.clone());
/// assert_eq!(columns.shape(), [4, 2]);
/// assert_eq!(columns.fold2d([2, 3], patches).to_vec::<f32>()?, [1.0, 2.0, 1.0, 1.0, 2.0, 1.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Unfold {
    size: Vec<usize>,
    sliding: Sliding,
}

impl Unfold {
    /// Patches of `size`, with stride 1 and no padding or dilation.
    pub fn new(size: impl PerAxis) -> Self {
        Self { size: size.into_vec(), sliding: Sliding::default() }
    }

    sliding_setters!("The zeros added at both ends of each spatial axis.");
}

impl Tensor {
    /// A view of every `step`-th window of `size` along `axis`: PyTorch's `Tensor.unfold`. That axis
    /// then counts the windows, and a new last axis runs through each.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let frames = Tensor::arange(&Device::cpu(), 0..6).unfold(0, 3, 2);
    /// assert_eq!(frames.shape(), [2, 3]);
    /// assert_eq!(frames.to_vec::<i32>()?, [0, 1, 2, 2, 3, 4]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn unfold(&self, axis: isize, size: usize, step: usize) -> Self {
        assert!(step > 0, "unfold: the step must not be zero");
        let x = self.at_least_vector();
        let axis = x.axis("unfold", axis);
        let Some(slack) = x.shape()[axis].checked_sub(size) else {
            panic!("unfold: a window of {size} is longer than axis {axis} of {:?}", self.shape());
        };
        if self.rank() == 0 {
            return x.narrow(0, 0, size);
        }
        let count = slack / step + 1;
        if size == 0 {
            let mut shape = [self.shape(), &[0]].concat();
            shape[axis] = count;
            return self.narrow(axis as isize, 0, 0).reshape(shape);
        }
        let stride = if count > 1 { step } else { 1 };
        self.windows_along(axis, Window { size, stride, dilation: 1, padding: 0, count })
    }

    /// Maps `[N, C, H, W]` or `[C, H, W]` to `[N, C * patch size, patches]`, with a column for each
    /// patch: PyTorch's `F.unfold`. Unless it is a result, it exists a few megabytes at a time.
    #[track_caller]
    pub fn unfold2d(&self, options: Unfold) -> Self {
        let shape = self.shape();
        assert!(matches!(self.rank(), 3 | 4), "unfold2d: shape {shape:?} must have 3 or 4 axes");
        let windows = options.sliding.over("unfold2d", shape, 2, &options.size);
        match self.rank() {
            3 => self.unsqueeze(0).columns(1, &windows).squeeze([0, 1]),
            _ => self.columns(1, &windows).squeeze(1),
        }
    }

    /// Adds up the columns of `[N, C * patch size, patches]` as the patches of images of `size`:
    /// PyTorch's `F.fold`. It is the transpose of [`unfold2d`](Self::unfold2d), and the batch is
    /// optional here too.
    #[track_caller]
    pub fn fold2d(&self, size: impl PerAxis, options: Unfold) -> Self {
        let (shape, size) = (self.shape(), for_each_axis("fold2d", "size", &size.into_vec(), 2));
        assert!(matches!(self.rank(), 2 | 3), "fold2d: shape {shape:?} must have 2 or 3 axes");
        let windows = options.sliding.over("fold2d", &size, 2, &options.size);
        let (depth, count) =
            (windows[0].size * windows[1].size, windows[0].count * windows[1].count);
        assert!(
            self.size(-2).is_multiple_of(depth) && self.size(-1) == count,
            "fold2d: shape {shape:?} is not the {count} patches of {depth} in an image of {size:?}"
        );
        let leading = [&shape[..self.rank() - 2], &[self.size(-2) / depth]].concat();
        self.overlap_columns(&leading, &windows, &size)
    }

    /// Moves channels into space: `[.., C * factor², H, W]` becomes `[.., C, H * factor, W * factor]`.
    /// It is a view.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..8).reshape([4, 1, 2]);
    /// assert_eq!(x.pixel_shuffle(2).to_vec::<i32>()?, [0, 2, 1, 3, 4, 6, 5, 7]);
    /// assert_eq!(x.pixel_shuffle(2).pixel_unshuffle(2).shape(), x.shape());
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn pixel_shuffle(&self, factor: usize) -> Self {
        let block = factor.saturating_mul(factor);
        match *self.shape() {
            [.., channels, height, width] if block > 0 && channels.is_multiple_of(block) => self
                .regroup(
                    [channels / block, factor, factor, height, width],
                    [0, 3, 1, 4, 2],
                    [channels / block, height * factor, width * factor],
                ),
            ref shape => panic!("pixel_shuffle: shape {shape:?} is not [.., C * {factor}², H, W]"),
        }
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    #[track_caller]
    pub fn pixel_unshuffle(&self, factor: usize) -> Self {
        let divides = |length: usize| factor > 0 && length.is_multiple_of(factor);
        match *self.shape() {
            [.., channels, height, width] if divides(height) && divides(width) => self.regroup(
                [channels, height / factor, factor, width / factor, factor],
                [0, 2, 4, 1, 3],
                [channels * factor * factor, height / factor, width / factor],
            ),
            ref shape => {
                panic!(
                    "pixel_unshuffle: shape {shape:?} is not [.., C, H * {factor}, W * {factor}]"
                )
            }
        }
    }

    /// Splits the last three axes, reorders the parts, and merges them again.
    #[track_caller]
    fn regroup(&self, split: [usize; 5], order: [usize; 5], merged: [usize; 3]) -> Self {
        let leading = &self.shape()[..self.rank() - 3];
        let order = (0..leading.len()).chain(order.map(|axis| leading.len() + axis));
        let parts = self.reshape([leading, &split].concat()).permute(Vec::from_iter(order));
        parts.reshape([leading, &merged].concat())
    }
}
