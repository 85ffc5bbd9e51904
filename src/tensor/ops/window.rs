//! Sliding windows, which convolutions and pools are made of.

use crate::graph::shape::with_axis;
use crate::graph::{Derivative, Op, Window};
use crate::runtime::Origin;
use crate::tensor::Tensor;

/// The settings that convolutions and pools share. Each has one entry, or one for each axis.
#[derive(Clone, Debug)]
pub(in crate::tensor) struct Sliding {
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    /// Whether a last window may hang over the end.
    pub ceil_mode: bool,
    /// Whether there is a window for each element, with whatever padding that takes.
    pub same: bool,
}

impl Default for Sliding {
    fn default() -> Self {
        Self { stride: vec![1], padding: vec![0], dilation: vec![1], ceil_mode: false, same: false }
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
            self.sliding.same = false;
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
    /// One window of `sizes` along the `axis`-th of `axes` spatial axes.
    #[track_caller]
    pub fn along(&self, operator: &str, axis: usize, axes: usize, sizes: &[usize]) -> Window {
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
        assert!(
            stride == 1 || !self.same,
            "{operator}: padding to the same size needs stride 1, not {:?}",
            self.stride
        );
        let padding = if self.same { (size - 1) * dilation / 2 } else { padding };
        Window { size, stride, dilation, padding, count: 1 }
    }

    /// The padding before and after the axis of a window. An odd element goes after it.
    pub fn margins(&self, window: &Window) -> [usize; 2] {
        [window.padding, if self.same { window.span() / 2 } else { window.padding }]
    }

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
            let window = self.along(operator, axis, axes, sizes);
            let (stride, [padding, after]) = (window.stride, self.margins(&window));
            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let Some(slack) = (padding + length + after + overhang).checked_sub(window.span())
            else {
                panic!(
                    "{operator}: a window of {sizes:?} is larger than the padded input {shape:?}"
                );
            };
            // A window may hang over the end, but it has to start before the padding there.
            let starts_late =
                self.ceil_mode && slack >= stride && slack / stride * stride >= length + padding;
            let count = slack / stride + usize::from(!starts_late);
            windows.push(Window { count, ..window });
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

    /// [`windows`](Self::windows) along any one axis. The last axis of the result runs through each.
    #[track_caller]
    pub(in crate::tensor) fn windows_along(&self, axis: usize, window: Window) -> Self {
        // Moving the axis to the end instead would store the gradient transposed.
        let single = |&count: &usize| Window { size: 1, stride: 1, dilation: 1, padding: 0, count };
        let shape = [&with_axis(self.shape(), axis, window.count)[..], &[window.size]].concat();
        if shape.contains(&0) {
            return self.reshape(shape);
        }
        let windows = [window].into_iter().chain(self.shape()[axis + 1..].iter().map(single));
        self.windows(&Vec::from_iter(windows), None).reshape(shape)
    }

    /// Adds up windows whose elements are in the order `[*leading, *sizes, *counts]`, into
    /// `[*leading, *lengths]`. What falls into the padding is dropped.
    #[track_caller]
    pub(in crate::tensor) fn overlap_columns(
        &self,
        leading: &[usize],
        windows: &[Window],
        lengths: &[usize],
    ) -> Self {
        let (first, axes) = (leading.len(), windows.len());
        let each = |field: fn(&Window) -> usize| Vec::from_iter(windows.iter().map(field));
        let split = self.reshape([leading, &each(|w| w.size), &each(|w| w.count)].concat());
        let counts_first =
            (0..first).chain(first + axes..first + 2 * axes).chain(first..first + axes);
        let (view, covered) = (split.permute(Vec::from_iter(counts_first)), each(Window::reach));
        let steps = Vec::from_iter(windows.iter().map(|window| [window.stride, window.dilation]));
        let mut sum =
            Origin::caller().pin(|| view.overlap_windows(&steps, &[leading, &covered].concat()));
        for ((axis, window), &length) in (first as isize..).zip(windows).zip(lengths) {
            let uncovered = (window.padding + length).saturating_sub(window.reach());
            sum = sum.pad(axis, 0, uncovered).narrow(axis, window.padding, length);
        }
        sum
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
