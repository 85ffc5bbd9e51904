//! Sampling at positions that are data.

use super::taps::cubic;
use crate::graph::DType;
use crate::graph::shape::with_axis;
use crate::runtime::Origin;
use crate::tensor::{Operand, Tensor};

/// How [`grid_sample`](Tensor::grid_sample) finds a value between the samples.
///
/// ```
/// use tightrope::{Device, GridMode, GridSample, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::from_vec(&device, vec![0.0, 4.0], [1, 1, 1, 2]);
/// let grid = Tensor::from_vec(&device, vec![0.25, 0.0], [1, 1, 1, 2]);
/// let sample = |mode| x.grid_sample(&grid, GridSample::new().mode(mode)).item::<f32>();
/// assert_eq!([sample(GridMode::Linear)?, sample(GridMode::Nearest)?], [3.0, 4.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridMode {
    /// Linear along each axis: PyTorch's `bilinear`.
    #[default]
    Linear,
    /// The nearest sample, or the even one of two. The grid's gradient is zero.
    Nearest,
    /// Cubic along each axis: PyTorch's `bicubic`.
    Cubic,
}

/// What [`grid_sample`](Tensor::grid_sample) finds outside the input.
///
/// ```
/// use tightrope::{Device, GridPadding, GridSample, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::from_vec(&device, vec![1.0, 4.0], [1, 1, 1, 2]);
/// let grid = Tensor::from_vec(&device, vec![2.5, 0.0], [1, 1, 1, 2]);
/// let sample = |mode| x.grid_sample(&grid, GridSample::new().padding_mode(mode)).item::<f32>();
/// assert_eq!([sample(GridPadding::Border)?, sample(GridPadding::Reflection)?], [4.0, 1.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest sample on the border.
    Border,
    /// The input, mirrored about -1 and 1 as often as it takes.
    Reflection,
}

/// The options of [`grid_sample`](Tensor::grid_sample).
///
/// ```
/// use tightrope::{Device, GridSample, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::from_vec(&device, vec![1.0, 2.0, 3.0, 4.0], [1, 1, 2, 2]);
/// let mirror = Tensor::from_vec(&device, vec![-1.0, 0.0, 0.0, 0.0, 1.0, 0.0], [1, 2, 3]);
/// let grid = mirror.affine_grid(x.shape(), true);
/// let mirrored = x.grid_sample(&grid, GridSample::new().align_corners(true));
/// assert_eq!(mirrored.to_vec::<f32>()?, [2.0, 1.0, 4.0, 3.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GridSample {
    mode: GridMode,
    padding: GridPadding,
    align_corners: bool,
}

impl GridSample {
    /// Linear, with zeros outside and corners that are not aligned.
    pub fn new() -> Self {
        Self::default()
    }

    /// How values between the samples are found.
    pub fn mode(mut self, mode: GridMode) -> Self {
        self.mode = mode;
        self
    }

    /// What lies outside the input.
    pub fn padding_mode(mut self, padding: GridPadding) -> Self {
        self.padding = padding;
        self
    }

    /// Whether -1 and 1 are the centres of the first and last samples, and not their outer edges.
    pub fn align_corners(mut self, align_corners: bool) -> Self {
        self.align_corners = align_corners;
        self
    }

    /// How far -1 lies before the first sample's centre, and the distance from there to 1.
    fn extent(&self, length: usize) -> (f64, f64) {
        if self.align_corners { (0.0, length as f64 - 1.0) } else { (0.5, length as f64) }
    }

    /// The samples that `coordinates` read on an axis of `length`, as floats that may lie outside it,
    /// and their weights. The taps of one coordinate run along `axis`.
    fn taps(&self, coordinates: &Tensor, length: usize, axis: usize) -> [Tensor; 2] {
        let (margin, span) = self.extent(length);
        let position = (coordinates + 1.0) * (span / 2.0) - margin;
        let position = match (self.padding, self.mode) {
            // Further out nothing changes, and an infinite position has no fraction.
            (GridPadding::Zeros, _) | (GridPadding::Border, GridMode::Cubic) => {
                position.clamp(-3.0, length as f64 + 2.0)
            }
            (_, GridMode::Cubic) => position,
            _ => self.bring_inside(&position, length),
        };
        // Stored, because two kernels that round it differently could disagree about the floor.
        let position = position.transient();
        let floor = position.detach().floor();
        let fraction = &position - &floor;
        let ones = vec![1; position.rank()];
        let offsets = |count| Tensor::positions(position.device(), &with_axis(&ones, axis, count));
        match self.mode {
            GridMode::Nearest => {
                let is_odd = (&floor * 0.5).floor().ne(&floor * 0.5);
                let rounds_up = fraction.gt(0.5) | (fraction.eq(0.5) & is_odd);
                // This weight is 1, and gives the grid a gradient of zeros.
                [floor + rounds_up, fraction.floor() + 1.0]
            }
            GridMode::Linear => {
                [floor + offsets(2), offsets(2).eq(0).where_cond(1.0 - &fraction, &fraction)]
            }
            GridMode::Cubic => {
                let offsets = offsets(4) - 1;
                let samples = self.bring_inside(&(floor + &offsets), length);
                [samples, cubic(&(fraction - offsets), -0.75)]
            }
        }
    }

    /// The position that stands for one outside the axis. As in PyTorch, no gradient passes at the
    /// centres of the first and last samples.
    fn bring_inside(&self, position: &Tensor, length: usize) -> Tensor {
        let (margin, span) = self.extent(length);
        let position = match self.padding {
            GridPadding::Zeros => return position.clone(),
            GridPadding::Reflection if length > 1 => {
                let (distance, period) = ((position + margin).abs(), 2.0 * span);
                let within = &distance - (distance.detach() / period).floor() * period;
                within.minimum(-&within + period) - margin
            }
            _ => position.clone(),
        };
        let last = length as f64 - 1.0;
        position.le(0.0).where_cond(0.0, position.ge(last).where_cond(last, &position))
    }
}

impl Tensor {
    /// Samples `[N, C, H, W]` at the points of a grid `[N, rows, columns, 2]`, which gives
    /// `[N, C, rows, columns]`. Volumes have one more axis, and three coordinates.
    ///
    /// A point is `(x, y)` or `(x, y, z)`, where `x` runs along the last axis, and -1 and 1 are the
    /// ends. Both the input and the grid have gradients.
    #[track_caller]
    pub fn grid_sample(&self, grid: impl Operand, options: GridSample) -> Self {
        let (shape, grid) = (self.shape(), grid.into_tensor(self));
        self.expect_float("grid_sample", "input");
        grid.expect_float("grid_sample", "grid");
        let fits = matches!(self.rank(), 4 | 5)
            && grid.rank() == self.rank()
            && [grid.size(0), grid.size(-1)] == [shape[0], self.rank() - 2];
        assert!(fits, "grid_sample: input {shape:?} does not fit grid {:?}", grid.shape());
        assert!(
            (1..=i32::MAX as usize).contains(&shape[2..].iter().product()),
            "grid_sample: each channel of {shape:?} must have 1 to 2^31 elements"
        );
        Origin::caller().pin(|| self.sample(&grid, &options))
    }

    /// Works in the shape `[N, C, taps along each axis.., points..]`. All neighbours come from one
    /// gather, because each further one would multiply the passes over an input in pieces.
    fn sample(&self, grid: &Self, options: &GridSample) -> Self {
        let (axes, lengths) = (self.rank() - 2, &self.shape()[2..]);
        let points = &grid.shape()[1..=axes];
        let lifted = [&[self.size(0), 1], &vec![1; axes][..], points].concat();
        let along = |n: usize| {
            let coordinates = grid.select(-1, axes - 1 - n).cast(DType::F32).reshape(&lifted);
            let [position, weight] = options.taps(&coordinates, lengths[n], 2 + n);
            let position = position.cast(DType::I32);
            let index = position.maximum(0).minimum(lengths[n] as i32 - 1);
            (index.eq(position), index, weight)
        };
        let (mut is_inside, mut index, mut weight) = along(0);
        for (n, &length) in lengths.iter().enumerate().skip(1) {
            let next = along(n);
            (is_inside, index, weight) =
                (is_inside & next.0, index * length as i32 + next.1, weight * next.2);
        }
        if axes > 2 || options.mode == GridMode::Cubic {
            // The planner would cut so long an expression by storing every channel's neighbours.
            let has_zeros = options.padding == GridPadding::Zeros;
            let stored =
                if has_zeros { is_inside.where_cond(index, -1) } else { index }.transient();
            (is_inside, index, weight) = (stored.ge(0), stored.maximum(0), weight.transient());
        }

        let (shape, last) = (with_axis(index.shape(), 1, self.size(1)), index.rank() - 1);
        let size = lengths.iter().product();
        let table = self.reshape([&shape[..2], &vec![1; last - 2], &[size]].concat());
        let table = table.broadcast_to(&with_axis(&shape, last, size));
        let mut values = table.gather_aligned(last, &index.broadcast_to(&shape), false);
        if options.padding == GridPadding::Zeros {
            values = is_inside.where_cond(&values, values.zeros_like());
        }
        (values * weight).sum(Vec::from_iter(2..2 + axes))
    }

    /// The grid with which [`grid_sample`](Self::grid_sample) applies these affine maps, which are
    /// `[N, 2, 3]` for a result of `size` `[N, C, H, W]`, or `[N, 3, 4]` for volumes. Both operators
    /// should be given the same `align_corners`. Like a view, it takes no memory.
    #[track_caller]
    pub fn affine_grid(&self, size: impl AsRef<[usize]>, align_corners: bool) -> Self {
        let size = size.as_ref();
        self.expect_float("affine_grid", "maps");
        assert!(
            matches!(size.len(), 4 | 5)
                && self.shape() == [size[0], size.len() - 2, size.len() - 1],
            "affine_grid: maps {:?} do not fit size {size:?}",
            self.shape()
        );
        let axes = size.len() - 2;
        let lifted = [&[size[0]], &vec![1; axes][..], &[axes]].concat();
        let mut grid = self.select(-1, axes).reshape(&lifted);
        for (n, &length) in size[2..].iter().enumerate() {
            let gaps = length.saturating_sub(1) as f64;
            let end = if align_corners && length > 1 { 1.0 } else { gaps / (gaps + 1.0) };
            let along = with_axis(&vec![1; axes + 2], 1 + n, length);
            let coordinates = Self::linspace(self.device(), -end, end, length).reshape(along);
            grid = grid + coordinates * self.select(-1, axes - 1 - n).reshape(&lifted);
        }
        grid
    }
}
