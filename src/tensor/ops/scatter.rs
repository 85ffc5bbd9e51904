//! Scatters that combine by other means than a sum.

use crate::graph::shape::with_axis;
use crate::graph::{DType, Derivative, Op, ReduceOp};
use crate::runtime::Recipe;
use crate::tensor::Tensor;

/// How [`Tensor::scatter_reduce`] combines the elements that meet at one position.
///
/// ```
/// use tightrope::{Device, ScatterReduce, Tensor};
///
/// let device = Device::cpu();
/// let index = Tensor::from_vec(&device, vec![2, 0, 2], [3]);
/// let source = Tensor::from_vec(&device, vec![-4.0, -1.0, -2.0], [3]);
/// let how = ScatterReduce::max().include_self(false);
/// let greatest = Tensor::zeros(&device, [3]).scatter_reduce(0, &index, &source, how);
/// assert_eq!(greatest.to_vec::<f32>()?, [-1.0, 0.0, -2.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ScatterReduce {
    op: ReduceOp,
    is_mean: bool,
    include_self: bool,
}

impl ScatterReduce {
    fn of(op: ReduceOp) -> Self {
        Self { op, is_mean: false, include_self: true }
    }

    /// Their sum.
    pub fn sum() -> Self {
        Self::of(ReduceOp::Sum)
    }

    /// Their mean, which for integers is rounded down.
    pub fn mean() -> Self {
        Self { is_mean: true, ..Self::sum() }
    }

    /// The greatest, or NaN if there is one: PyTorch's `amax`. Ties share the gradient evenly.
    pub fn max() -> Self {
        Self::of(ReduceOp::Max)
    }

    /// The least, or NaN if there is one: PyTorch's `amin`. Ties share the gradient evenly.
    pub fn min() -> Self {
        Self::of(ReduceOp::Min)
    }

    /// Their product. As in PyTorch, there is no second derivative where two of them are zero.
    pub fn prod() -> Self {
        Self::of(ReduceOp::Product)
    }

    /// Whether the element that was there is one of them, as it is by default. Either way, a
    /// position that no index names keeps its element.
    ///
    /// As in PyTorch, an element that is left out still counts among the ties of a `max` or a `min`
    /// that it equals, and its share of the gradient is lost.
    pub fn include_self(self, include_self: bool) -> Self {
        Self { include_self, ..self }
    }
}

impl Tensor {
    /// This tensor combined with `source` at `index` along `axis`. For axis 0 and a maximum,
    /// `out[index[i][j]][j] = max(out[index[i][j]][j], source[i][j])`. The shapes are those of
    /// [`scatter_add`](Self::scatter_add), and [`ScatterReduce`] has an example.
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        axis: isize,
        index: &Self,
        source: &Self,
        how: ScatterReduce,
    ) -> Self {
        index.expect_dtype("scatter_reduce", "index", DType::I32);
        if !source.dtype().mixes_with(self.dtype()) {
            source.expect_dtype("scatter_reduce", "source", self.dtype());
        }
        let dtype = self.dtype().promote(DType::I32);
        let (base, source) =
            (self.at_least_vector().cast(dtype), source.at_least_vector().cast(dtype));
        let (index, along) = (index.at_least_vector(), base.axis("scatter_reduce", axis));
        if index.numel() == 0 {
            return self.scatter_add(axis, &index, &source);
        }
        let fits = |other: usize| {
            let length = index.shape()[other];
            length <= source.shape()[other] && (other == along || length <= base.shape()[other])
        };
        assert!(
            [index.rank(), source.rank()] == [base.rank(); 2] && (0..base.rank()).all(fits),
            "scatter_reduce: index {:?} must fit source {:?}, and {:?} off axis {along}",
            index.shape(),
            source.shape(),
            self.shape()
        );

        let shape = with_axis(index.shape(), along, base.shape()[along]);
        let (own, source) = (base.corner(&shape), source.corner(index.shape()));
        let meeting = Meeting { axis: along, index, own, source, include_self: how.include_self };
        let mut combined = match how.op {
            ReduceOp::Sum if how.is_mean => meeting.mean(),
            ReduceOp::Sum => meeting.sum(),
            ReduceOp::Product => meeting.product(),
            extreme => meeting.extreme(extreme),
        };
        if shape != base.shape() {
            let mut is_reached = combined.ones_like().cast(DType::Bool);
            for (axis, (whole, part)) in (0..).zip(base.shape().iter().zip(&shape)) {
                combined = combined.pad(axis, 0, whole - part);
                is_reached = is_reached.pad(axis, 0, whole - part);
            }
            combined = is_reached.where_cond(combined, base);
        }
        combined.reshape(self.shape())
    }
}

/// A scatter whose index has the source's shape, and off the axis that of the elements it meets.
struct Meeting {
    axis: usize,
    index: Tensor,
    own: Tensor,
    source: Tensor,
    include_self: bool,
}

impl Meeting {
    #[track_caller]
    fn scatter(&self, reduce: ReduceOp, values: &Tensor) -> Tensor {
        let op = Op::Scatter { axis: self.axis, checked: true, reduce };
        values.derive(op, &[&self.index, values], self.own.shape(), values.dtype())
    }

    /// How many of the source's elements go to each position. Where the index is expanded, as one of
    /// edges is over channels, they are counted only once.
    #[track_caller]
    fn counts(&self) -> Tensor {
        let node = &self.index.node;
        let is_expanded = matches!(node.recipe, Recipe::Op(Op::Expand));
        let varying = if is_expanded { &node.inputs[0].shape } else { &node.shape };
        let index = self.index.corner(&with_axis(varying, self.axis, node.shape[self.axis]));
        let shape = with_axis(varying, self.axis, self.own.shape()[self.axis]);
        index.ones_like().scatter_aligned(self.axis, &index, &shape, true)
    }

    /// The elements that were there, with `identity` for those that are left out.
    #[track_caller]
    fn kept(&self, own: &Tensor, identity: f64) -> Tensor {
        if self.include_self {
            return own.clone();
        }
        let counts = self.counts();
        counts.eq(counts.zeros_like()).where_cond(own, own.literal(identity))
    }

    #[track_caller]
    fn sum(&self) -> Tensor {
        self.kept(&self.own, 0.0) + self.scatter(ReduceOp::Sum, &self.source)
    }

    #[track_caller]
    fn mean(&self) -> Tensor {
        let (sum, counts) = (self.sum(), self.counts());
        let one = counts.ones_like();
        let counts = if self.include_self { counts + one } else { counts.maximum(one) };
        if sum.dtype().is_float() { sum / counts } else { sum.floor_divide(counts) }
    }

    #[track_caller]
    fn product(&self) -> Tensor {
        let source = &self.source;
        let mut product = self.scatter(ReduceOp::Product, source);
        if source.dtype().is_float() {
            // A factor's slope is the product over that factor, so zeros are set aside. A lone one
            // goes back in as a sum, and among several none has a slope.
            let (is_zero, none) = (source.eq(source.zeros_like()), product.zeros_like());
            let others =
                self.scatter(ReduceOp::Product, &is_zero.where_cond(source.ones_like(), source));
            let zero =
                self.scatter(ReduceOp::Sum, &is_zero.where_cond(source, source.zeros_like()));
            let zeros = self.scatter(ReduceOp::Sum, &is_zero.cast(DType::F32));
            let lone = zeros.eq(none.ones_like()).where_cond(zero, &none);
            let factor = zeros.eq(&none).where_cond(none.ones_like(), lone);
            product = with_slopes_of(&product, &(others * factor));
        }
        self.kept(&self.own, 1.0) * product
    }

    #[track_caller]
    fn extreme(&self, op: ReduceOp) -> Tensor {
        let identity = if op == ReduceOp::Max { f64::NEG_INFINITY } else { f64::INFINITY };
        if !self.own.dtype().is_float() {
            let scattered = self.scatter(op, &self.source);
            return self.kept(&self.own, identity).combine(op.combiner(), &scattered);
        }
        // Two kernels may round one expression differently, and then no element would equal the
        // extreme. So both read it from memory, a small piece at a time.
        let (own, source) = (self.own.detach().transient(), self.source.detach().transient());
        let kept = self.kept(&own, identity);
        let extreme = kept.combine(op.combiner(), &self.scatter(op, &source));
        let own_wins = own.eq(&extreme) | kept.isnan();
        let wins = source.eq(extreme.gather_aligned(self.axis, &self.index, true)) | source.isnan();
        let ties = self.scatter(ReduceOp::Sum, &wins.cast(DType::I32)) + &own_wins;
        let winners = own_wins.where_cond(self.kept(&self.own, 0.0), own.zeros_like())
            + self.scatter(ReduceOp::Sum, &wins.where_cond(&self.source, source.zeros_like()));
        with_slopes_of(&extreme, &(winners / ties.maximum(ties.ones_like())))
    }
}

/// See [`Derivative::Surrogate`].
#[track_caller]
fn with_slopes_of(value: &Tensor, surrogate: &Tensor) -> Tensor {
    value.derive(
        Op::Alias(Derivative::Surrogate),
        &[value, surrogate],
        value.shape(),
        value.dtype(),
    )
}
