//! Pools that are given the size of their result, and choose their windows.

use super::for_each_axis;
use super::taps::{Band, Taps};
use crate::graph::{DType, ReduceOp};
use crate::runtime::Origin;
use crate::tensor::{PerAxis, Pool, Tensor};

macro_rules! adaptive_pools {
    ($($(#[$doc:meta])* $name:ident => $pool:ident($axes:literal) -> $result:ty;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, size: impl PerAxis) -> $result {
            let size = self.adaptive_size(stringify!($name), $axes, &size.into_vec());
            Origin::caller().pin(|| self.$pool(&size))
        }
    )*};
}

impl Tensor {
    adaptive_pools! {
        /// Shrinks or stretches the last axis from `n` to `size`. Result `i` is the mean of the
        /// elements from `⌊i * n / size⌋` up to `⌈(i + 1) * n / size⌉`.
        ///
        /// ```
        /// # use tightrope::{Device, Tensor};
        /// let x = Tensor::arange(&Device::cpu(), 0..3);
        /// assert_eq!(x.adaptive_avg_pool1d(2).to_vec::<f32>()?, [0.5, 1.5]);
        /// # Ok::<(), tightrope::Error>(())
        /// ```
        adaptive_avg_pool1d => adaptive_mean(1) -> Self;
        /// [`adaptive_avg_pool1d`](Self::adaptive_avg_pool1d) over the last two axes.
        adaptive_avg_pool2d => adaptive_mean(2) -> Self;
        /// [`adaptive_avg_pool1d`](Self::adaptive_avg_pool1d) over the last three axes.
        adaptive_avg_pool3d => adaptive_mean(3) -> Self;
        /// The greatest element of each window of [`adaptive_avg_pool1d`](Self::adaptive_avg_pool1d).
        /// The first of equal ones gets all the gradient.
        adaptive_max_pool1d => adaptive_max(1) -> Self;
        /// [`adaptive_max_pool1d`](Self::adaptive_max_pool1d) over the last two axes.
        adaptive_max_pool2d => adaptive_max(2) -> Self;
        /// [`adaptive_max_pool1d`](Self::adaptive_max_pool1d) over the last three axes.
        adaptive_max_pool3d => adaptive_max(3) -> Self;
        /// [`adaptive_max_pool1d`](Self::adaptive_max_pool1d), and where on the axis each result is.
        adaptive_max_pool1d_with_indices => adaptive_max_with_indices(1) -> (Self, Self);
        /// [`adaptive_max_pool2d`](Self::adaptive_max_pool2d), and the row-major position of each
        /// result within the last two axes.
        adaptive_max_pool2d_with_indices => adaptive_max_with_indices(2) -> (Self, Self);
        /// [`adaptive_max_pool3d`](Self::adaptive_max_pool3d), and the row-major position of each
        /// result within the last three axes.
        adaptive_max_pool3d_with_indices => adaptive_max_with_indices(3) -> (Self, Self);
    }

    #[track_caller]
    fn adaptive_size(&self, operator: &str, axes: usize, size: &[usize]) -> Vec<usize> {
        let shape = self.shape();
        assert!(self.rank() >= axes, "{operator}: shape {shape:?} has too few axes");
        let pooled: usize = shape[self.rank() - axes..].iter().product();
        assert!(
            (1..=i32::MAX as usize).contains(&pooled),
            "{operator}: the last {axes} axes of {shape:?} must have 1 to 2^31 elements"
        );
        for_each_axis(operator, "size", size, axes)
    }

    /// The size of the windows, if they are all alike and lie side by side.
    fn even_windows(&self, size: &[usize]) -> Option<Vec<usize>> {
        let lengths = self.shape()[self.rank() - size.len()..].iter().zip(size);
        lengths
            .map(|(length, &count)| length.is_multiple_of(count).then(|| length / count))
            .collect()
    }

    /// The pooled axes with their new lengths, the last first.
    fn pooled_axes(&self, size: &[usize]) -> impl Iterator<Item = (usize, usize)> {
        (0..self.rank()).rev().zip(size.iter().copied().rev())
    }

    fn adaptive_mean(&self, size: &[usize]) -> Self {
        let Some(windows) = self.even_windows(size) else {
            let average = |x: Self, (axis, count)| x.average_along(axis, count);
            return self.pooled_axes(size).fold(self.cast(DType::F32), average);
        };
        let first = self.rank() - size.len();
        let split = size.iter().zip(windows).flat_map(|(&count, window)| [count, window]);
        let within = (0..size.len()).map(|n| first + 2 * n + 1);
        self.reshape(Vec::from_iter(self.shape()[..first].iter().copied().chain(split)))
            .mean(Vec::from_iter(within))
    }

    /// The means of `count` adaptive windows along `axis`.
    pub(super) fn average_along(&self, axis: usize, count: usize) -> Self {
        if count == 0 || count == self.shape()[axis] {
            return self.narrow(axis as isize, 0, count);
        }
        let (taps, is_member) = self.adaptive_taps(axis, count);
        taps.blend(self, &(&is_member / is_member.sum_keepdim(1)))
    }

    fn adaptive_max(&self, size: &[usize]) -> Self {
        self.adaptive_max_with_indices(size).0
    }

    fn adaptive_max_with_indices(&self, size: &[usize]) -> (Self, Self) {
        if let Some(windows) = self.even_windows(size) {
            return self.max_pool_with_indices(
                "adaptive_max_pool",
                size.len(),
                &Pool::new(windows),
            );
        }
        let indices = Self::positions(self.device(), &self.shape()[self.rank() - size.len()..]);
        // With the last axis first, the first of equal elements wins in row-major order.
        let (mut x, mut indices) = (self.clone(), indices.broadcast_to(self.shape()));
        for (axis, count) in self.pooled_axes(size) {
            [x, indices] = x.greatest_along(axis, count, &indices);
        }
        (x, indices)
    }

    /// The greatest element of each of `count` adaptive windows, and the one of `indices` beside it.
    fn greatest_along(&self, axis: usize, count: usize, indices: &Self) -> [Self; 2] {
        if count == 0 || count == self.shape()[axis] {
            return [self, indices].map(|x| x.narrow(axis as isize, 0, count));
        }
        let (taps, is_member) = self.adaptive_taps(axis, count);
        let (values, is_member) = (taps.read(self), taps.spread(&is_member, self));
        let candidates = is_member.where_cond(&values, values.literal(f64::NEG_INFINITY));
        let last = candidates.rank() - 1;
        // A window may hold nothing but -∞, and then it ties with what lies outside.
        let is_greatest = candidates.is_extreme(ReduceOp::Max, &[last]) & is_member;
        let offsets = values.positions_along(last);
        let is_chosen = offsets.eq(is_greatest.where_cond(&offsets, i32::MAX).min_keepdim(last));
        [values, taps.read(indices)]
            .map(|read| taps.sum(&is_chosen.where_cond(&read, read.zeros_like())))
    }

    /// Taps that cover each window, and which of them are in it.
    fn adaptive_taps(&self, axis: usize, count: usize) -> (Taps, Self) {
        let length = self.shape()[axis];
        // On the host, because the products need 64 bits.
        let bounds = |extra: u64| {
            Self::from_fn(self.device(), [count, 1], move |i| {
                ((i as u64 * length as u64 + extra) / count as u64) as i32
            })
        };
        let (starts, ends) = (bounds(0), bounds(length as u64 + count as u64 - 1));
        let step = length as f64 / count as f64;
        let band = Band { count, origin: (step - 1.0) / 2.0, step, reach: (step + 1.0) / 2.0 };
        let taps = match band.pattern() {
            Some(pattern) => Taps::windows(self, axis, count, pattern),
            None => Taps::gather(axis, &starts, band.width()),
        };
        let is_member = taps.positions.ge(starts) & taps.positions.lt(ends);
        (taps, is_member)
    }
}
