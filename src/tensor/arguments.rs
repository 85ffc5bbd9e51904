//! The forms that operators accept for operands, axes, ranges and lengths.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use super::{Param, Tensor};
use crate::graph::DType;

/// The other side of a pointwise operator: a tensor, a parameter or a number.
///
/// A number is an argument of the kernel, so changing it compiles and plans nothing.
///
/// ```
/// use tightrope::{Device, Param, Tensor};
///
/// let x = Tensor::ones(&Device::cpu(), [2]);
/// let scale = Param::new(&x * 3.0);
/// assert_eq!((&x * &scale + &x).minimum(5).to_vec::<f32>()?, [4.0, 4.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
pub trait Operand: sealed::Operand {}

/// An integer in a shape or a list of axes: `usize`, `isize`, `i32` or `i64`.
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 4]);
/// assert_eq!(x.reshape([-1, 4]).shape(), x.reshape([6, x.size(2)]).shape());
/// ```
pub trait Integer: sealed::Integer + Copy {}

/// The axes to reduce or reverse: one (`-1`), several (`[0, 2]`), or all (`..`).
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 4]);
/// assert_eq!(x.sum(-1).shape(), [2, 3]);
/// assert_eq!(x.sum([0, 2]).shape(), [3]);
/// assert_eq!(x.sum_keepdim(..).shape(), [1, 1, 1]);
/// ```
pub trait Axes: sealed::Axes {}

/// A range of positions along an axis: any of Rust's ranges, of any [`Integer`].
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 6]);
/// assert_eq!(x.slice(1, ..x.size(0)).shape(), x.slice(1, -2..).shape());
/// ```
pub trait Span: sealed::Span {}

/// A setting of a convolution or a pool: one number for all spatial axes, or one for each.
///
/// ```
/// use tightrope::{Device, Pool, Tensor};
///
/// let x = Tensor::zeros(&Device::cpu(), [1, 1, 8, 8]);
/// assert_eq!(x.avg_pool2d(Pool::new(2)).shape(), [1, 1, 4, 4]);
/// assert_eq!(x.avg_pool2d(Pool::new([2, 8])).shape(), [1, 1, 4, 1]);
/// ```
pub trait PerAxis: sealed::PerAxis {}

mod sealed {
    pub trait PerAxis {
        fn into_vec(self) -> Vec<usize>;
    }

    pub trait Span {
        fn bounds(&self) -> [super::Bound<i64>; 2];
    }

    pub trait Operand {
        const IS_NUMBER: bool;

        /// A number takes the device and shape of `beside`.
        #[track_caller]
        fn into_tensor(self, beside: &super::Tensor) -> super::Tensor;
    }

    pub trait Integer {
        fn widen(self) -> i64;
    }

    pub trait Axes {
        fn list(&self, rank: usize) -> Vec<i64>;
    }
}

macro_rules! operands {
    ($is_number:literal: $($type:ty => |$this:ident, $beside:pat_param| $tensor:expr;)*) => {$(
        impl Operand for $type {}

        impl sealed::Operand for $type {
            const IS_NUMBER: bool = $is_number;

            fn into_tensor(self, $beside: &Tensor) -> Tensor {
                let $this = self;
                $tensor
            }
        }
    )*};
}

operands! {
    false:
    Tensor => |tensor, _| tensor;
    &Tensor => |tensor, _| tensor.clone();
    &Param => |param, _| param.tensor();
}

operands! {
    true:
    f32 => |x, beside| Tensor::scalar_fill(beside.device(), beside.shape(), DType::F32, x.into());
    f64 => |x, beside| Tensor::scalar_fill(beside.device(), beside.shape(), DType::F32, x);
    i32 => |x, beside| {
        Tensor::scalar_fill(beside.device(), beside.shape(), beside.dtype().promote(DType::I32), x.into())
    };
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {}

        impl sealed::Integer for $type {
            fn widen(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }

        impl Axes for $type {}

        impl sealed::Axes for $type {
            fn list(&self, _: usize) -> Vec<i64> {
                widen(&[*self])
            }
        }
    )*};
}

integers!(usize, isize, i32, i64);

macro_rules! lists {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<I: Integer, $($generics)*> Axes for $type {}

        impl<I: Integer, $($generics)*> sealed::Axes for $type {
            fn list(&self, _: usize) -> Vec<i64> {
                widen(&self[..])
            }
        }
    )*};
}

lists!([const N: usize] [I; N], [] &[I], [] Vec<I>, [] &Vec<I>);

impl Axes for RangeFull {}

impl sealed::Axes for RangeFull {
    fn list(&self, rank: usize) -> Vec<i64> {
        (0..rank as i64).collect()
    }
}

macro_rules! spans {
    ($($range:ident),*) => {$(
        impl<I: Integer> Span for $range<I> {}

        impl<I: Integer> sealed::Span for $range<I> {
            fn bounds(&self) -> [Bound<i64>; 2] {
                [self.start_bound(), self.end_bound()].map(|bound| bound.map(|end: &I| end.widen()))
            }
        }
    )*};
}

spans!(Range, RangeFrom, RangeInclusive, RangeTo, RangeToInclusive);

impl Span for RangeFull {}

impl sealed::Span for RangeFull {
    fn bounds(&self) -> [Bound<i64>; 2] {
        [Bound::Unbounded; 2]
    }
}

macro_rules! per_axis {
    ($([$($generics:tt)*] $type:ty => $convert:expr),*) => {$(
        impl<$($generics)*> PerAxis for $type {}

        impl<$($generics)*> sealed::PerAxis for $type {
            fn into_vec(self) -> Vec<usize> {
                $convert(self)
            }
        }
    )*};
}

per_axis!(
    [] usize => |length| vec![length],
    [] &[usize] => Vec::from,
    [] Vec<usize> => Vec::from,
    [const N: usize] [usize; N] => Vec::from
);

pub(super) fn widen<I: Integer>(integers: &[I]) -> Vec<i64> {
    integers.iter().map(|integer| integer.widen()).collect()
}

/// A position among `count`, where negative ones count from the end.
pub(super) fn resolve(position: i64, count: usize) -> Option<usize> {
    let from_start = if position < 0 { position + count as i64 } else { position };
    usize::try_from(from_start).ok().filter(|&position| position < count)
}

impl Tensor {
    /// The other factor of a product. A number would take this tensor's shape, and might even fit.
    #[track_caller]
    pub(super) fn factor<T: Operand>(&self, operator: &str, other: T) -> Self {
        assert!(
            !T::IS_NUMBER,
            "{operator}: a factor must be a tensor; to scale by a number, use `*`"
        );
        other.into_tensor(self)
    }

    /// Resolves a list of distinct axes. As in PyTorch, a scalar accepts 0 and -1, and ignores them.
    #[track_caller]
    pub(super) fn axes(&self, operator: &str, axes: impl Axes) -> Vec<usize> {
        let mut resolved = Vec::new();
        for axis in axes.list(self.rank()) {
            if self.rank() == 0 && resolve(axis, 1).is_some() {
                continue;
            }
            let axis = self.axis(operator, axis);
            assert!(
                !resolved.contains(&axis),
                "{operator}: axis {axis} of {:?} is named twice",
                self.shape()
            );
            resolved.push(axis);
        }
        resolved
    }
}
