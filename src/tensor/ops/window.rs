//! Sliding windows, which convolutions and pools are made of.

use crate::graph::shape::with_axis;
use crate::graph::{Derivative, Op, Window};
use crate::tensor::Tensor;

/// The settings that convolutions and pools share. Each has one entry, or one for each axis.
#[derive(Clone, Debug)]
pub(in crate::tensor) struct Sliding {
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    /// Whether a last window may hang over the end.
    pub ceil_mode: bool,
}

impl Default for Sliding {
    fn default() -> Self {
        Self { stride: vec![1], padding: vec![0], dilation: vec![1], ceil_mode: false }
    }
}

/// The setters of options that have a field `sliding`. What padding means differs between them.
macro_rules! sliding_setters {
    ($padding:literal) => {
        /// The distance between neighbouring windows.
        pub fn stride(mut self, stride: impl PerAxis) -> Self {
            self.sliding.stride = stride.into_vec();
            self
        }

        #[doc = $padding]
        pub fn padding(mut self, padding: impl PerAxis) -> Self {
            self.sliding.padding = padding.into_vec();
            self
        }

        /// The distance between the elements of a window.
        pub fn dilation(mut self, dilation: impl PerAxis) -> Self {
            self.sliding.dilation = dilation.into_vec();
            self
        }
    };
}

pub(in crate::tensor) use sliding_setters;

impl Sliding {
    /// The windows of `sizes` over the last `axes` axes of `shape`.
    #[track_caller]
    pub fn over(
        &self,
        operator: &str,
        shape: &[usize],
        axes: usize,
        sizes: &[usize],
    ) -> Vec<Window> {
        let mut windows = Vec::new();
        for (axis, &length) in shape[shape.len() - axes..].iter().enumerate() {
            let settings = [sizes, &self.stride, &self.dilation, &self.padding];
            let complete = settings.iter().all(|setting| [1, axes].contains(&setting.len()));
            assert!(
                complete,
                "{operator}: each setting needs 1 or {axes} entries: size {sizes:?}, {self:?}"
            );
            let [size, stride, dilation, padding] =
                settings.map(|setting| setting[axis % setting.len()]);
            let positive = size.min(stride).min(dilation) > 0;
            assert!(
                positive,
                "{operator}: size, stride and dilation must not be zero: size {sizes:?}, {self:?}"
            );

            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let Some(slack) =
                (length + 2 * padding + overhang).checked_sub((size - 1) * dilation + 1)
            else {
                panic!(
                    "{operator}: a window of {sizes:?} is larger than the padded input {shape:?}"
                );
            };
            // A window may hang over the end, but it has to start before the padding there.
            let starts_late =
                self.ceil_mode && slack >= stride && slack / stride * stride >= length + padding;
            let count = slack / stride + usize::from(!starts_late);
            windows.push(Window { size, stride, dilation, padding, count });
        }
        windows
    }
}

impl Tensor {
    /// Maps `[.., *lengths]` to `[.., *counts, *sizes]`, with `fill` or else zeros as padding. It
    /// is a view, and takes no memory.
    #[track_caller]
    pub(in crate::tensor) fn windows(&self, windows: &[Window], fill: Option<f64>) -> Self {
        let first = self.rank() - windows.len();
        let mut padded = self.clone();
        for (axis, window) in (first as isize..).zip(windows) {
            let after = window.reach().saturating_sub(window.padding + self.size(axis));
            padded = match fill {
                Some(fill) if window.padding + after > 0 => match self.dtype().is_float() {
                    true => padded.pad_with(axis, window.padding, after, fill),
                    false => padded.pad_with(axis, window.padding, after, fill as i32),
                },
                _ => padded.pad(axis, window.padding, after),
            };
            padded = padded.narrow(axis, 0, window.reach());
        }

        let sizes: Vec<usize> = windows.iter().map(|window| window.size).collect();
        let spread = padded.reshape([padded.shape(), &vec![1; sizes.len()]].concat());
        let mut view = spread.broadcast_to(&[padded.shape(), &sizes].concat());
        for (axis, window) in (first..).zip(windows) {
            let starts = (window.count - 1) * window.stride + 1;
            view = view.shear(axis, axis + windows.len(), 0, window.dilation as isize, starts);
            view = view.slice_step(axis as isize, .., window.stride);
        }
        let steps = windows.iter().map(|window| [window.stride, window.dilation]).collect();
        self.derive(
            Op::Alias(Derivative::Windows(steps)),
            &[&view, &padded],
            view.shape(),
            view.dtype(),
        )
    }

    /// The gradient of windows: adds them up where they overlap, into `shape`.
    ///
    /// Offsets in a window that are a *period* apart lie a whole number of strides apart. So each
    /// phase of the period is a plain shear, and no zeros have to be woven in between the windows.
    pub(in crate::tensor) fn overlap_windows(&self, steps: &[[usize; 2]], shape: &[usize]) -> Self {
        let (axes, rank) = (steps.len(), shape.len());
        let first = rank - axes;
        let periods: Vec<usize> = (steps.iter())
            .map(|&[stride, dilation]| {
                (1..stride).find(|n| (n * dilation).is_multiple_of(stride)).unwrap_or(stride)
            })
            .collect();
        let (mut whole_periods, mut split) = (self.clone(), self.shape()[..rank].to_vec());
        for (axis, &period) in (rank..).zip(&periods) {
            let size = self.shape()[axis];
            whole_periods =
                whole_periods.pad(axis as isize, 0, size.next_multiple_of(period) - size);
            split.extend([size.div_ceil(period), period]);
        }

        let mut spread = whole_periods.reshape(&split);
        let (mut order, mut merged): (Vec<usize>, _) =
            ((0..first).collect(), shape[..first].to_vec());
        for (n, (&[stride, dilation], period)) in steps.iter().zip(&periods).enumerate() {
            let (axis, by, slope) = (first + n, rank + 2 * n, period * dilation / stride);
            let length = split[axis] + (split[by] - 1) * slope;
            spread = spread.unshear(axis, by, 0, slope as isize, length);
            order.extend([axis, by + 1]);
            merged.push(length * period);
        }
        order.extend((0..axes).map(|n| rank + 2 * n));
        let summed: Vec<usize> = (rank + axes..order.len()).collect();
        let mut sum = spread.permute(order).sum_keepdim(summed).reshape(merged);
        for ((axis, &step), &period) in (first..).zip(steps).zip(&periods) {
            sum = sum.place_phases(axis, step, period, shape[axis]);
        }
        sum
    }

    /// Moves element `n * period + phase` along `axis` to `n * stride + phase * dilation`.
    fn place_phases(
        &self,
        axis: usize,
        [stride, dilation]: [usize; 2],
        period: usize,
        length: usize,
    ) -> Self {
        if stride == 1 || dilation == 1 {
            return self.narrow(axis as isize, 0, length);
        }
        let positions = |shape: [usize; 2]| Self::positions(self.device(), &shape);
        let targets = positions([self.shape()[axis] / period, 1]) * stride as i32
            + positions([1, period]) * dilation as i32;
        let index = targets.reshape(self.positions_along(axis).shape()).broadcast_to(self.shape());
        // Targets past the end come from the padding to whole periods, and add only zeros.
        self.scatter_aligned(axis, &index, &with_axis(self.shape(), axis, length), false)
    }

    /// See [`Op::Shear`].
    #[track_caller]
    pub(in crate::tensor) fn shear(
        &self,
        axis: usize,
        by: usize,
        start: usize,
        slope: isize,
        length: usize,
    ) -> Self {
        self.apply(Op::Shear { axis, by, start, slope }, &with_axis(self.shape(), axis, length))
    }

    /// The gradient of a shear whose input had `length`: the opposite shear, over enough zeros.
    pub(in crate::tensor) fn unshear(
        &self,
        axis: usize,
        by: usize,
        start: usize,
        slope: isize,
        length: usize,
    ) -> Self {
        let swing = slope * self.shape()[by].saturating_sub(1) as isize;
        let before = start + swing.max(0) as usize;
        let after =
            (length + swing.min(0).unsigned_abs()).saturating_sub(start + self.shape()[axis]);
        self.pad(axis as isize, before, after).shear(axis, by, before - start, -slope, length)
    }
}
