//! Pools, as reductions over a view of sliding windows.

use super::window::{Sliding, sliding_setters};
use crate::graph::Window;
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
}

impl Pool {
    /// Windows of `size` that lie side by side.
    pub fn new(size: impl PerAxis) -> Self {
        let size = size.into_vec();
        Self { sliding: Sliding { stride: size.clone(), ..Sliding::default() }, size }
    }

    sliding_setters!(
        "The padding at both ends of each spatial axis. A mean counts it as zeros; a maximum ignores it."
    );

    /// Whether to keep a last window that hangs over the end. The overhang counts for nothing.
    pub fn ceil_mode(mut self, ceil_mode: bool) -> Self {
        self.sliding.ceil_mode = ceil_mode;
        self
    }
}

macro_rules! pools {
    ($($(#[$doc:meta])* $name:ident => $pool:ident($axes:literal);)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, options: Pool) -> Self {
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
        max_pool1d => max_pool(1);
        /// [`max_pool1d`](Self::max_pool1d) over the last two axes.
        max_pool2d => max_pool(2);
        /// [`max_pool1d`](Self::max_pool1d) over the last three axes.
        max_pool3d => max_pool(3);
        /// The mean of each window along the last axis.
        avg_pool1d => avg_pool(1);
        /// [`avg_pool1d`](Self::avg_pool1d) over the last two axes.
        avg_pool2d => avg_pool(2);
        /// [`avg_pool1d`](Self::avg_pool1d) over the last three axes.
        avg_pool3d => avg_pool(3);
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
    fn avg_pool(&self, operator: &str, axes: usize, options: &Pool) -> Self {
        let windows = options.sliding.over(operator, self.shape(), axes, &options.size);
        let within: Vec<isize> = (-(axes as isize)..0).collect();
        let view = self.windows(&windows, None);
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
