//! The neighbours that each result reads when one axis is resampled.
//!
//! They are windows wherever a short pattern repeats along the axis, because a tile of a view needs
//! only the pieces beneath it. Otherwise they are one gather, which takes a pass for each piece.

use crate::graph::shape::with_axis;
use crate::graph::{DType, Window};
use crate::tensor::Tensor;

/// How much wider than a gather windows may be, unless half of its width is more.
const SPARE_TAPS: usize = 2;

/// A position this close to the edge of a band is outside it, so that rounding adds no tap.
const TOLERANCE: f64 = 1e-7;

/// Result `i` of `count` reads the positions that are nearer than `reach` to `origin + i * step`.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub count: usize,
    pub origin: f64,
    pub step: f64,
    pub reach: f64,
}

/// Windows of `size` from position `first` on, each of which serves `phases` neighbouring results.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub phases: usize,
    pub stride: usize,
    pub first: i32,
    pub size: usize,
}

impl Band {
    /// The most positions that one result reads.
    pub fn width(&self) -> usize {
        (2.0 * self.reach - TOLERANCE).ceil() as usize
    }

    /// The narrowest windows that cover the band, if they are narrow enough.
    pub fn pattern(&self) -> Option<Pattern> {
        let whole = |ratio: f64| (ratio.round() as usize).max(1);
        let few_inputs = (1..=3).map(|stride| (whole(stride as f64 / self.step), stride));
        let patterns = few_inputs.chain([(1, whole(self.step))]);
        let most = self.width() + SPARE_TAPS.max(self.width() / 2);
        (patterns.map(|(phases, stride)| self.cover(phases.min(self.count), stride)))
            .min_by_key(|pattern| pattern.size)
            .filter(|pattern| pattern.size <= most)
    }

    /// How far the band moves against the windows, from one of them to the next.
    pub fn drift(&self, phases: usize, stride: usize) -> f64 {
        phases as f64 * self.step - stride as f64
    }

    fn cover(&self, phases: usize, stride: usize) -> Pattern {
        let drift = self.drift(phases, stride) * (self.count.div_ceil(phases) - 1) as f64;
        let low = self.origin + drift.min(0.0) - self.reach;
        let high = self.origin + drift.max(0.0) + (phases - 1) as f64 * self.step + self.reach;
        let (first, last) = ((low + TOLERANCE).ceil(), (high - TOLERANCE).floor());
        Pattern { phases, stride, first: first as i32, size: (last - first + 1.0) as usize }
    }
}

/// Where the results along an axis find their neighbours.
pub(super) struct Taps {
    axis: usize,
    /// `None` for a gather.
    pattern: Option<Pattern>,
    /// `[results, taps]`. Some may lie beyond the ends of the axis.
    pub positions: Tensor,
}

impl Taps {
    /// Beyond the ends of the axis they read zeros.
    pub fn windows(x: &Tensor, axis: usize, count: usize, pattern: Pattern) -> Self {
        let Pattern { phases, stride, first, size } = pattern;
        let numbers = |shape: &[usize]| Tensor::positions(x.device(), shape);
        let windows = count.div_ceil(phases);
        let starts = (numbers(&[windows, 1, 1]) * stride as i32 + first + numbers(&[size]))
            .broadcast_to(&[windows, phases, size]);
        let positions = starts.flatten(0, 1).narrow(0, 0, count);
        Self { axis, pattern: Some(pattern), positions }
    }

    /// `size` positions from each of the column `first` on. Beyond the axis they read its ends.
    pub fn gather(axis: usize, first: &Tensor, size: usize) -> Self {
        Self { axis, pattern: None, positions: first + Tensor::positions(first.device(), &[size]) }
    }

    /// `x` with its axis split into windows and phases, and with the taps as one more axis.
    pub fn read(&self, x: &Tensor) -> Tensor {
        let (axis, along, count) = (self.axis, self.axis as isize, self.positions.size(0));
        let Some(Pattern { phases, stride, first, size }) = self.pattern else {
            let index = self.spread(&self.clamped(x), x);
            let table = x.unsqueeze(along + 1).unsqueeze(-1);
            let table = table.broadcast_to(&with_axis(table.shape(), x.rank() + 1, index.size(-1)));
            let index = index.broadcast_to(&with_axis(table.shape(), axis, count));
            return table.gather_aligned(axis, &index, false);
        };
        let (padding, count) = (first.min(0).unsigned_abs() as usize, count.div_ceil(phases));
        let window = Window { size, stride, dilation: 1, padding, count };
        x.slice(along, first.max(0)..).windows_along(axis, window).unsqueeze(along + 1)
    }

    /// A table `[results, taps]` in a shape that broadcasts to what is [read](Self::read) of `x`.
    /// It is stored, or every channel would compute it again.
    pub fn spread(&self, table: &Tensor, x: &Tensor) -> Tensor {
        let (count, phases) = (table.size(0), self.pattern.map_or(1, |pattern| pattern.phases));
        let whole = table.pad(0, 0, count.next_multiple_of(phases) - count).transient();
        let between = vec![1; x.rank() - 1 - self.axis];
        whole.reshape([&[count.div_ceil(phases), phases], &between[..], &[table.size(1)]].concat())
    }

    /// Sums the taps of `terms`, and makes one axis of the windows and phases.
    pub fn sum(&self, terms: &Tensor) -> Tensor {
        let along = self.axis as isize;
        terms.sum(-1).flatten(along, along + 1).narrow(along, 0, self.positions.size(0))
    }

    /// The sum of each result's neighbours in `x` times their `weights`.
    pub fn blend(&self, x: &Tensor, weights: &Tensor) -> Tensor {
        let (values, weights) = (self.read(x).cast(DType::F32), self.spread(weights, x));
        // An infinity must not reach a result through a tap that is only there to fill a window.
        let is_idle = weights.eq(weights.zeros_like());
        self.sum(&(is_idle.where_cond(values.zeros_like(), &values) * weights))
    }

    /// Weights that make positions beyond the axis of `x` count as its ends.
    pub fn replicating(&self, x: &Tensor, weights: &Tensor) -> Tensor {
        if self.pattern.is_none() {
            return weights.clone();
        }
        let lands_here = self.clamped(x).unsqueeze(1).eq(self.positions.unsqueeze(2));
        lands_here.where_cond(weights.unsqueeze(1), 0.0).sum(2)
    }

    /// Which of the positions lie on the axis of `x`.
    pub fn are_inside(&self, x: &Tensor) -> Tensor {
        self.positions.eq(self.clamped(x))
    }

    fn clamped(&self, x: &Tensor) -> Tensor {
        self.positions.maximum(0).minimum(x.shape()[self.axis] as i32 - 1)
    }
}

/// The weight of a neighbour at `distance` in Keys's cubic convolution with parameter `a`.
pub(super) fn cubic(distance: &Tensor, a: f64) -> Tensor {
    let d = distance.abs();
    let number = |value: f64| d.literal(value);
    let near = (&d * number(a + 2.0) - number(a + 3.0)) * d.square() + number(1.0);
    let far = (&d - number(1.0)) * (&d - number(2.0)).square() * number(a);
    d.lt(number(1.0)).where_cond(near, d.lt(number(2.0)).where_cond(far, number(0.0)))
}
