//! Pools, as reductions over a view of sliding windows.

use super::window::{Sliding, sliding_setters};
use crate::graph::{ReduceOp, Window};
use crate::tensor::{PerAxis, Tensor};

/// The options of a pool.
///
/// ```
/// use tightrope::{Device, Pool, Tensor};
///
/// let x = Tensor::from_vec(&Device::cpu(), vec![3.0, 1.0, 4.0, 1.0, 5.0], [1, 5]);
/// assert_eq!(x.max_pool1d(Pool::new(3).stride(2)).to_vec::<f32>()?, [4.0, 5.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Pool {
    size: Vec<usize>,
    sliding: Sliding,
    count_include_pad: bool,
    divisor: Option<usize>,
}

impl Pool {
    /// Windows of `size` that lie side by side.
    pub fn new(size: impl PerAxis) -> Self {
        let size = size.into_vec();
        let sliding = Sliding { stride: size.clone(), ..Sliding::default() };
        Self { size, sliding, count_include_pad: true, divisor: None }
    }

    sliding_setters!(
        "The padding at both ends of each spatial axis. A mean counts it as zeros; a maximum ignores it."
    );

    /// Whether to keep a last window that hangs over the end. The overhang counts for nothing.
    pub fn ceil_mode(mut self, ceil_mode: bool) -> Self {
        self.sliding.ceil_mode = ceil_mode;
        self
    }

    /// Whether a mean counts the padding among its elements, as it does by default.
    pub fn count_include_pad(mut self, count_include_pad: bool) -> Self {
        self.count_include_pad = count_include_pad;
        self
    }

    /// What a mean divides each sum by, in place of the number of elements.
    pub fn divisor_override(mut self, divisor: usize) -> Self {
        self.divisor = Some(divisor);
        self
    }
}

macro_rules! pools {
    ($($(#[$doc:meta])* $name:ident => $pool:ident($axes:literal) -> $result:ty;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, options: Pool) -> $result {
            let operator = stringify!($name);
            assert!(self.rank() >= $axes, "{operator}: shape {:?} has too few axes", self.shape());
            self.$pool(operator, $axes, &options)
        }
    )*};
}

impl Tensor {
    pools! {
        /// The greatest element of each window along the last axis. As in PyTorch, the first of
        /// equal ones gets all the gradient.
        max_pool1d => max_pool(1) -> Self;
        /// [`max_pool1d`](Self::max_pool1d) over the last two axes.
        max_pool2d => max_pool(2) -> Self;
        /// [`max_pool1d`](Self::max_pool1d) over the last three axes.
        max_pool3d => max_pool(3) -> Self;
        /// [`max_pool1d`](Self::max_pool1d), and where on the axis each result is.
        max_pool1d_with_indices => max_pool_with_indices(1) -> (Self, Self);
        /// [`max_pool2d`](Self::max_pool2d), and the row-major position of each result within the
        /// last two axes.
        max_pool2d_with_indices => max_pool_with_indices(2) -> (Self, Self);
        /// [`max_pool3d`](Self::max_pool3d), and the row-major position of each result within the
        /// last three axes.
        max_pool3d_with_indices => max_pool_with_indices(3) -> (Self, Self);
        /// The mean of each window along the last axis.
        avg_pool1d => avg_pool(1) -> Self;
        /// [`avg_pool1d`](Self::avg_pool1d) over the last two axes.
        avg_pool2d => avg_pool(2) -> Self;
        /// [`avg_pool1d`](Self::avg_pool1d) over the last three axes.
        avg_pool3d => avg_pool(3) -> Self;
    }

    #[track_caller]
    fn max_pool(&self, operator: &str, axes: usize, options: &Pool) -> Self {
        let windows = options.sliding.over(operator, self.shape(), axes, &options.size);
        let view = self.windows(&windows, Some(f64::NEG_INFINITY));
        let within: Vec<usize> = (self.rank()..view.rank()).collect();
        let offsets = Self::positions(self.device(), &view.shape()[self.rank()..]);
        offsets.eq(view.argmax_keepdim(&within)).where_cond(&view, view.zeros_like()).sum(within)
    }

    #[track_caller]
    pub(in crate::tensor) fn max_pool_with_indices(
        &self,
        operator: &str,
        axes: usize,
        options: &Pool,
    ) -> (Self, Self) {
        let (shape, lengths) = (self.shape(), &self.shape()[self.rank() - axes..]);
        assert!(
            i32::try_from(lengths.iter().product::<usize>()).is_ok(),
            "{operator}: the last {axes} axes of {shape:?} are too long to count in i32"
        );
        let windows = options.sliding.over(operator, shape, axes, &options.size);
        let view = self.windows(&windows, Some(f64::NEG_INFINITY));
        let within: Vec<usize> = (self.rank()..view.rank()).collect();
        // The padding comes last, so it loses even against -∞.
        let positions =
            Self::positions(self.device(), lengths).windows(&windows, Some(f64::INFINITY));
        let winners = view.is_extreme(ReduceOp::Max, &within).where_cond(positions, i32::MAX);
        (self.max_pool(operator, axes, options), winners.min(within))
    }

    #[track_caller]
    fn avg_pool(&self, operator: &str, axes: usize, options: &Pool) -> Self {
        let windows = options.sliding.over(operator, self.shape(), axes, &options.size);
        let within: Vec<isize> = (-(axes as isize)..0).collect();
        let view = self.windows(&windows, None);
        if let Some(divisor) = options.divisor {
            assert!(divisor > 0, "{operator}: the divisor must not be zero");
            return view.sum(within) / divisor as f64;
        }
        if !options.count_include_pad {
            let ones = Self::ones(self.device(), &self.shape()[self.rank() - axes..]);
            return view.sum(&within) / ones.windows(&windows, None).sum(within);
        }
        if !options.sliding.ceil_mode {
            return view.mean(within);
        }
        let lengths = self.shape()[self.rank() - axes..].iter().zip(&windows);
        let padded: Vec<usize> =
            lengths.map(|(length, window)| length + 2 * window.padding).collect();
        let unpadded: Vec<_> =
            windows.iter().map(|&window| Window { padding: 0, ..window }).collect();
        view.sum(&within) / Self::ones(self.device(), padded).windows(&unpadded, None).sum(within)
    }
}
