//! Resizing, one axis at a time.

use super::for_each_axis;
use super::taps::{Band, Pattern, Taps, cubic};
use crate::graph::DType;
use crate::graph::shape::with_axis;
use crate::runtime::Origin;
use crate::tensor::{PerAxis, Tensor};

/// How [`interpolate`](Tensor::interpolate) finds a value between the samples.
///
/// ```
/// use tightrope::{Device, Interpolate, InterpolateMode, Tensor};
///
/// let x = Tensor::arange(&Device::cpu(), 0..4).reshape([1, 1, 4]);
/// let halved = |mode| x.interpolate(Interpolate::size(2).mode(mode)).to_vec::<i32>();
/// assert_eq!(halved(InterpolateMode::Nearest)?, [0, 2]);
/// assert_eq!(halved(InterpolateMode::NearestExact)?, [1, 3]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InterpolateMode {
    /// The sample under the result's first corner. It takes tensors of any type.
    #[default]
    Nearest,
    /// The sample under the result's centre. It takes tensors of any type.
    NearestExact,
    /// Linear along each axis: PyTorch's `linear`, `bilinear` and `trilinear`.
    Linear,
    /// Cubic along each axis: PyTorch's `bicubic`. It may overshoot the samples.
    Cubic,
    /// The mean of the samples that the result touches, as in adaptive pooling.
    Area,
}

#[derive(Clone, Debug)]
enum Target {
    Size(Vec<usize>),
    Factors(Vec<f64>),
}

/// The options of [`interpolate`](Tensor::interpolate).
///
/// ```
/// use tightrope::{Device, Interpolate, InterpolateMode, Tensor};
///
/// let x = Tensor::from_vec(&Device::cpu(), vec![0.0, 4.0], [1, 1, 2]);
/// let doubled = x.interpolate(Interpolate::scale_factor(2.0).mode(InterpolateMode::Linear));
/// assert_eq!(doubled.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Interpolate {
    target: Target,
    mode: InterpolateMode,
    align_corners: bool,
    antialias: bool,
    recompute_scale_factor: bool,
}

impl Interpolate {
    /// Resizes the spatial axes to `size`, by [`Nearest`](InterpolateMode::Nearest).
    pub fn size(size: impl PerAxis) -> Self {
        Self::to(Target::Size(size.into_vec()))
    }

    /// Multiplies every spatial length by `factor`, and rounds it down.
    pub fn scale_factor(factor: f64) -> Self {
        Self::scale_factors([factor])
    }

    /// [`scale_factor`](Self::scale_factor), with a factor for each spatial axis.
    pub fn scale_factors(factors: impl AsRef<[f64]>) -> Self {
        Self::to(Target::Factors(factors.as_ref().to_vec()))
    }

    fn to(target: Target) -> Self {
        let mode = InterpolateMode::Nearest;
        Self { target, mode, align_corners: false, antialias: false, recompute_scale_factor: false }
    }

    /// How values between the samples are found.
    pub fn mode(mut self, mode: InterpolateMode) -> Self {
        self.mode = mode;
        self
    }

    /// Whether the centres of the first and last samples stay in place, and not their outer edges.
    /// It is for linear and cubic modes.
    pub fn align_corners(mut self, align_corners: bool) -> Self {
        self.align_corners = align_corners;
        self
    }

    /// Whether to widen the filter when shrinking, as Pillow does. It is for linear and cubic modes.
    pub fn antialias(mut self, antialias: bool) -> Self {
        self.antialias = antialias;
        self
    }

    /// Whether positions follow from the rounded lengths, and not from the scale factor as given.
    pub fn recompute_scale_factor(mut self, recompute: bool) -> Self {
        self.recompute_scale_factor = recompute;
        self
    }

    /// What becomes of each spatial axis of `shape`.
    #[track_caller]
    fn resizings(&self, shape: &[usize]) -> Vec<Resizing> {
        let (axes, lengths) = (shape.len() - 2, &shape[2..]);
        let (counts, factors) = match &self.target {
            Target::Size(size) => (for_each_axis("interpolate", "size", size, axes), None),
            Target::Factors(factors) => {
                let factors = for_each_axis("interpolate", "scale factor", factors, axes);
                let scaled = lengths.iter().zip(&factors).map(|(&n, f)| (n as f64 * f) as usize);
                (scaled.collect(), Some(factors).filter(|_| !self.recompute_scale_factor))
            }
        };
        assert!(
            lengths.iter().chain(&counts).all(|length| (1..=i32::MAX as usize).contains(length)),
            "interpolate: shape {shape:?} cannot be resized to {counts:?}: \
             each spatial length must be from 1 to 2^31"
        );
        let resizing = |n: usize| {
            let (length, count) = (lengths[n], counts[n]);
            let step = match &factors {
                _ if self.align_corners && count == 1 => 0.0,
                _ if self.align_corners => (length - 1) as f64 / (count - 1) as f64,
                Some(factors) => factors[n].recip(),
                None => length as f64 / count as f64,
            };
            Resizing { axis: n + 2, length, count, step }
        };
        let mut resizings: Vec<Resizing> = (0..axes).rev().map(resizing).collect();
        // What lies between the axes is then no larger than the input or the result.
        resizings.sort_by_key(|resizing| resizing.count > resizing.length);
        resizings
    }
}

/// An axis goes from `length` to `count`, and its results lie `step` samples apart.
#[derive(Clone, Copy)]
struct Resizing {
    axis: usize,
    length: usize,
    count: usize,
    step: f64,
}

impl Tensor {
    /// Resizes the spatial axes of `[N, C, ..]`, of which there are one to three.
    ///
    /// [`Nearest`](InterpolateMode::Nearest) by a whole factor is a view. Other modes store a result
    /// for each axis, in pieces if need be.
    #[track_caller]
    pub fn interpolate(&self, options: Interpolate) -> Self {
        use InterpolateMode::{Area, Cubic, Linear, Nearest, NearestExact};
        let (shape, mode) = (self.shape(), options.mode);
        assert!(
            (3..=5).contains(&self.rank()),
            "interpolate: shape {shape:?} must have 3 to 5 axes"
        );
        assert!(
            matches!(mode, Linear | Cubic) || !(options.align_corners || options.antialias),
            "interpolate: align_corners and antialias are for Linear and Cubic, not {mode:?}"
        );
        if !matches!(mode, Nearest | NearestExact) {
            self.expect_float("interpolate", "input");
        }
        let resizings = options.resizings(shape);
        Origin::caller().pin(|| {
            let resized = |x: Self, resizing: &Resizing| match mode {
                Area => x.average_along(resizing.axis, resizing.count),
                _ => x.filter_along(resizing, &options),
            };
            match mode {
                Nearest => self.nearest(&resizings, 0.0),
                NearestExact => self.nearest(&resizings, 0.5),
                _ => resizings.iter().fold(self.reshape(shape), resized).cast(DType::F32),
            }
        })
    }

    /// Result `i` is sample `⌊(i + offset) * step⌋`.
    fn nearest(&self, resizings: &[Resizing], offset: f64) -> Self {
        let (mut x, mut repeats) = (self.clone(), vec![1; self.rank()]);
        for &Resizing { axis, length, count, step } in resizings {
            if count.is_multiple_of(length) && step == length as f64 / count as f64 {
                repeats[axis] = count / length;
            } else if step.fract() == 0.0 {
                let first = (offset * step) as usize;
                x = x.slice_step(axis as isize, first.., step as usize);
                x = x.narrow(axis as isize, 0, count);
            } else {
                let results =
                    Self::positions(x.device(), &with_axis(&vec![1; x.rank()], axis, count));
                let index = ((results + offset) * step).cast(DType::I32).minimum(length as i32 - 1);
                let index = index.transient().broadcast_to(&with_axis(x.shape(), axis, count));
                x = x.gather_aligned(axis, &index, false);
            }
        }
        // All axes repeat at once, so that the gradient is one sum.
        let pairs = || x.shape().iter().zip(&repeats);
        let spread = x.reshape(Vec::from_iter(pairs().flat_map(|(&length, _)| [length, 1])));
        let repeated = spread.broadcast_to(&Vec::from_iter(pairs().flat_map(|(&n, &r)| [n, r])));
        repeated.reshape(Vec::from_iter(pairs().map(|(length, repeats)| length * repeats)))
    }

    /// Linear or cubic interpolation along one axis.
    fn filter_along(&self, resizing: &Resizing, options: &Interpolate) -> Self {
        let &Resizing { axis, length, count, step } = resizing;
        let is_cubic = options.mode == InterpolateMode::Cubic;
        // As in PyTorch, of these only the plain cubic heeds a factor that leaves the length as it is.
        if count == length && (step == 1.0 || !is_cubic || options.antialias) {
            return self.clone();
        }
        let widening = if options.antialias { step.max(1.0) } else { 1.0 };
        // PyTorch's antialiasing takes the step of aligned corners, but not their origin.
        let is_aligned = options.align_corners && !options.antialias;
        let origin = if is_aligned { 0.0 } else { (step - 1.0) / 2.0 };
        let band = Band { count, origin, step, reach: widening * if is_cubic { 2.0 } else { 1.0 } };
        let (taps, distances) = match band.pattern() {
            Some(pattern) => self.windowed_taps(axis, &band, pattern),
            None => self.gathered_taps(axis, &band),
        };
        let distances = distances / widening;
        let weights = match is_cubic {
            true => cubic(&distances, if options.antialias { -0.5 } else { -0.75 }),
            false => (1.0 - distances.abs()).maximum(0.0),
        };
        if !options.antialias {
            return taps.blend(self, &taps.replicating(self, &weights));
        }
        let weights = taps.are_inside(self).where_cond(weights, 0.0);
        taps.blend(self, &(&weights / weights.sum_keepdim(1)))
    }

    /// The taps, and how far each is from its result. That is measured within a window, where it is
    /// accurate however long the axis.
    fn windowed_taps(&self, axis: usize, band: &Band, pattern: Pattern) -> (Taps, Self) {
        let Pattern { phases, stride, first, size } = pattern;
        let numbers = |shape: &[usize]| Self::positions(self.device(), shape);
        let centres = numbers(&[band.count.div_ceil(phases), 1, 1]) * band.drift(phases, stride)
            + numbers(&[phases, 1]) * band.step
            + (band.origin - f64::from(first));
        let distances = (numbers(&[size]) - centres).flatten(0, 1).narrow(0, 0, band.count);
        (Taps::windows(self, axis, band.count, pattern), distances)
    }

    fn gathered_taps(&self, axis: usize, band: &Band) -> (Taps, Self) {
        let results = Self::positions(self.device(), &[band.count, 1]);
        // Stored, because two kernels that round it differently could disagree about the floor.
        let centres = (results * band.step + band.origin).transient();
        let first = (&centres - band.reach).floor().cast(DType::I32) + 1;
        let offsets = Self::positions(self.device(), &[band.width()]);
        let distances = (&first - &centres) + offsets;
        (Taps::gather(axis, &first, band.width()), distances)
    }
}
