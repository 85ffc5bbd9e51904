//! Reductions. Each fuses with the expression that feeds it, which is therefore never stored.

use crate::graph::{DType, Hint, Op, ReduceOp};
use crate::tensor::{Axes, Tensor};

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident, $keepdim:ident($($extra:ident: $type:ty),*) => $over:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, axes: impl Axes $(, $extra: $type)*) -> Self {
            let axes = self.axes(stringify!($name), axes);
            self.$over(&axes $(, $extra)*).squeeze(axes)
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), with the axes kept at length one.")]
        #[track_caller]
        pub fn $keepdim(&self, axes: impl Axes $(, $extra: $type)*) -> Self {
            self.$over(&self.axes(stringify!($name), axes) $(, $extra)*)
        }
    )*};
}

impl Tensor {
    reductions! {
        /// The sum over `axes`. Booleans are counted.
        sum, sum_keepdim() => sum_over;
        /// The product over `axes`. Zeros get their true gradient. Unlike the other reductions, it stores
        /// partial results, nearly as many as there are elements.
        prod, prod_keepdim() => prod_over;
        /// The mean over `axes`, as floats.
        mean, mean_keepdim() => mean_over;
        /// The greatest element over `axes`, or NaN if there is one. Ties share the gradient evenly.
        max, max_keepdim() => max_over;
        /// The least element over `axes`, or NaN if there is one. Ties share the gradient evenly.
        min, min_keepdim() => min_over;
        /// `log(sum(exp(x)))` over `axes`, without overflow.
        logsumexp, logsumexp_keepdim() => logsumexp_over;
        /// The variance over `axes`, divided by the count minus `correction`. PyTorch's default is 1.
        var, var_keepdim(correction: f64) => var_over;
        /// The square root of [`var`](Self::var).
        std, std_keepdim(correction: f64) => std_over;
        /// The position of the first greatest element, counted in row-major order within `axes`.
        argmax, argmax_keepdim() => argmax_over;
        /// The position of the first least element, counted in row-major order within `axes`.
        argmin, argmin_keepdim() => argmin_over;
        /// Whether any element over `axes` is nonzero.
        any, any_keepdim() => any_over;
        /// Whether every element over `axes` is nonzero.
        all, all_keepdim() => all_over;
    }

    #[track_caller]
    pub(in crate::tensor) fn reduce(&self, op: ReduceOp, axes: &[usize]) -> Self {
        let mut shape = self.shape().to_vec();
        for &axis in axes {
            shape[axis] = 1;
        }
        self.apply(Op::Reduce(op), &shape)
    }

    fn count(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.shape()[axis]).product()
    }

    #[track_caller]
    fn sum_over(&self, axes: &[usize]) -> Self {
        self.cast(self.dtype().promote(DType::I32)).reduce(ReduceOp::Sum, axes)
    }

    /// Multiplies halves, because a product is no primitive, and logarithms would lose signs and zeros.
    #[track_caller]
    fn prod_over(&self, axes: &[usize]) -> Self {
        let mut product = self.cast(self.dtype().promote(DType::I32));
        for axis in axes.iter().map(|&axis| axis as isize) {
            while product.size(axis) != 1 {
                let length = product.size(axis);
                let missing = length.next_multiple_of(2).max(2) - length;
                if missing > 0 {
                    product = product.pad_with(axis, 0, missing, 1);
                }
                let [first, second] = product.chunk(axis);
                product = (first * second).hint(Hint::Store);
            }
        }
        product
    }

    #[track_caller]
    fn mean_over(&self, axes: &[usize]) -> Self {
        self.cast(DType::F32).sum_over(axes) / self.count(axes) as f64
    }

    #[track_caller]
    fn extreme(&self, operator: &str, op: ReduceOp, axes: &[usize]) -> Self {
        assert!(self.count(axes) > 0, "{operator}: axes {axes:?} of {:?} are empty", self.shape());
        self.reduce(op, axes)
    }

    #[track_caller]
    fn max_over(&self, axes: &[usize]) -> Self {
        self.extreme("max", ReduceOp::Max, axes)
    }

    #[track_caller]
    fn min_over(&self, axes: &[usize]) -> Self {
        self.extreme("min", ReduceOp::Min, axes)
    }

    /// What to subtract before an exponential so that it cannot overflow: the maximum, if finite.
    #[track_caller]
    pub(in crate::tensor) fn exponent_shift(&self, axes: &[usize]) -> Self {
        let greatest = self.detach().reduce(ReduceOp::Max, axes);
        greatest.isinf().where_cond(greatest.zeros_like(), &greatest)
    }

    #[track_caller]
    fn logsumexp_over(&self, axes: &[usize]) -> Self {
        let x = self.cast(DType::F32);
        let shift = x.exponent_shift(axes);
        (x - &shift).exp().sum_over(axes).log() + shift
    }

    #[track_caller]
    fn var_over(&self, axes: &[usize], correction: f64) -> Self {
        let deviations = self - self.mean_over(axes);
        deviations.square().sum_over(axes) / (self.count(axes) as f64 - correction).max(0.0)
    }

    #[track_caller]
    fn std_over(&self, axes: &[usize], correction: f64) -> Self {
        // As in PyTorch, the gradient is zero where the elements are all equal, and not 0 / 0.
        let variance = self.var_over(axes, correction);
        let zero = variance.zeros_like();
        variance.eq(&zero).where_cond(&zero, &variance).sqrt()
    }

    /// Where the elements equal their extreme over `axes`.
    ///
    /// Two kernels may round one expression differently, and then no element would be equal. So
    /// both read it from memory, a small piece at a time.
    #[track_caller]
    pub(in crate::tensor) fn is_extreme(&self, op: ReduceOp, axes: &[usize]) -> Self {
        let stored = self.detach().transient();
        let equal = stored.eq(stored.reduce(op, axes));
        if self.dtype().is_float() { equal | stored.isnan() } else { equal }
    }

    #[track_caller]
    fn first_extreme(&self, operator: &str, op: ReduceOp, axes: &[usize]) -> Self {
        let valid = (1..=i32::MAX as usize).contains(&self.count(axes));
        assert!(
            valid,
            "{operator}: axes {axes:?} of {:?} must have 1 to 2^31 elements",
            self.shape()
        );
        let within =
            (0..self.rank()).map(|axis| if axes.contains(&axis) { self.shape()[axis] } else { 1 });
        let positions = Self::positions(self.device(), &within.collect::<Vec<_>>());
        let beyond = positions.literal(f64::INFINITY);
        self.is_extreme(op, axes).where_cond(positions, beyond).reduce(ReduceOp::Min, axes)
    }

    #[track_caller]
    fn argmax_over(&self, axes: &[usize]) -> Self {
        self.first_extreme("argmax", ReduceOp::Max, axes)
    }

    #[track_caller]
    fn argmin_over(&self, axes: &[usize]) -> Self {
        self.first_extreme("argmin", ReduceOp::Min, axes)
    }

    #[track_caller]
    fn any_over(&self, axes: &[usize]) -> Self {
        self.cast(DType::Bool).reduce(ReduceOp::Max, axes)
    }

    #[track_caller]
    fn all_over(&self, axes: &[usize]) -> Self {
        self.cast(DType::Bool).reduce(ReduceOp::Min, axes)
    }
}
