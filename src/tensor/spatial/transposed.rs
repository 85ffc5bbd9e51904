//! Transposed convolutions.
//!
//! The results that lie a stride apart, a *phase*, are a plain convolution with some of the weights.
//! So no zeros are woven into the input, and the planner has nothing new to tile.

use std::ops::Range;

use super::for_each_axis;
use crate::graph::Window;
use crate::runtime::Origin;
use crate::tensor::ops::window::{Sliding, sliding_setters};
use crate::tensor::{Operand, PerAxis, Tensor};

/// The options of a transposed convolution. They describe the convolution that it is the
/// transpose of.
///
/// ```
/// use tightrope::{ConvTranspose, Device, Tensor};
///
/// let device = Device::cpu();
/// let (x, weight) = (Tensor::ones(&device, [1, 16, 4, 4]), Tensor::ones(&device, [16, 3, 3, 3]));
/// let options = ConvTranspose::new().stride(2).padding(1).output_padding(1);
/// assert_eq!(x.conv_transpose2d(&weight, options).shape(), [1, 3, 8, 8]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvTranspose {
    sliding: Sliding,
    output_padding: Vec<usize>,
    pub(crate) groups: usize,
    pub(crate) bias: Option<Tensor>,
}

impl Default for ConvTranspose {
    fn default() -> Self {
        Self { sliding: Sliding::default(), output_padding: vec![0], groups: 1, bias: None }
    }
}

impl ConvTranspose {
    /// Stride 1, and no padding, dilation, groups or bias.
    pub fn new() -> Self {
        Self::default()
    }

    sliding_setters!("What is cut off both ends of each spatial axis of the result.");

    /// Lengthens each spatial axis of the result at its end, by less than the stride or the dilation.
    /// It chooses among the lengths that a strided convolution maps to the same one.
    pub fn output_padding(mut self, output_padding: impl PerAxis) -> Self {
        self.output_padding = output_padding.into_vec();
        self
    }

    /// Convolves this many equal groups of channels apart from each other.
    pub fn groups(mut self, groups: usize) -> Self {
        self.groups = groups;
        self
    }

    /// A vector that is added to the output channels. A
    /// [layer](crate::nn::TransposedConvolution) has its own.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.bias = Some(bias.clone());
        self
    }

    /// A window of the result for each position of `input`, and the result's spatial lengths.
    #[track_caller]
    fn windows(
        &self,
        operator: &str,
        input: &[usize],
        sizes: &[usize],
    ) -> (Vec<Window>, Vec<usize>) {
        let axes = sizes.len();
        let extras = for_each_axis(operator, "output padding", &self.output_padding, axes);
        let (mut windows, mut lengths) = (Vec::new(), Vec::new());
        for (axis, &count) in input[input.len() - axes..].iter().enumerate() {
            let window = Window { count, ..self.sliding.along(operator, axis, axes, sizes) };
            assert!(
                extras[axis] < window.stride.max(window.dilation),
                "{operator}: output padding {extras:?} must be less than the stride or the dilation"
            );
            assert!(
                count > 0 && window.reach() + extras[axis] > 2 * window.padding,
                "{operator}: input {input:?} with padding {:?} leaves no output",
                self.sliding.padding
            );
            lengths.push(window.reach() + extras[axis] - 2 * window.padding);
            windows.push(window);
        }
        (windows, lengths)
    }
}

impl Tensor {
    /// The transpose of [`conv1d`](Self::conv1d), for `[N, C, L]` or `[C, L]` and a weight
    /// `[C, outputs / groups, size]`. The result's length is
    /// `(L - 1) * stride - 2 * padding + (size - 1) * dilation + output_padding + 1`.
    ///
    /// A stride costs no multiplications by zero, and nothing is unfolded but a few megabytes at
    /// a time, in both passes, at any budget.
    #[track_caller]
    pub fn conv_transpose1d(&self, weight: impl Operand, options: ConvTranspose) -> Self {
        let operator = "conv_transpose1d";
        self.convolve_transposed(operator, 1, &self.factor(operator, weight), &options)
    }

    /// [`conv_transpose1d`](Self::conv_transpose1d) over the last two axes.
    #[track_caller]
    pub fn conv_transpose2d(&self, weight: impl Operand, options: ConvTranspose) -> Self {
        let operator = "conv_transpose2d";
        self.convolve_transposed(operator, 2, &self.factor(operator, weight), &options)
    }

    /// [`conv_transpose1d`](Self::conv_transpose1d) over the last three axes.
    #[track_caller]
    pub fn conv_transpose3d(&self, weight: impl Operand, options: ConvTranspose) -> Self {
        let operator = "conv_transpose3d";
        self.convolve_transposed(operator, 3, &self.factor(operator, weight), &options)
    }

    #[track_caller]
    pub(crate) fn convolve_transposed(
        &self,
        operator: &str,
        axes: usize,
        weight: &Self,
        options: &ConvTranspose,
    ) -> Self {
        self.expect_float(operator, "input");
        weight.expect_float(operator, "weight");
        let x = if self.rank() == axes + 1 { self.unsqueeze(0) } else { self.clone() };
        let groups = options.groups;
        let fits = [x.rank(), weight.rank()] == [axes + 2; 2]
            && groups > 0
            && x.size(1) == weight.size(0)
            && weight.size(0).is_multiple_of(groups);
        assert!(
            fits,
            "{operator}: input {:?} does not fit weight {:?} in {groups} groups",
            self.shape(),
            weight.shape()
        );

        let (windows, lengths) = options.windows(operator, self.shape(), &weight.shape()[2..]);
        let (x, factor) = (x.autocast_factor(), weight.autocast_factor());
        let has_phases = windows.iter().all(|window| window.stride == 1 || window.dilation == 1);
        let y = Origin::caller().pin(|| match has_phases {
            true => Phases::new(x, &factor, groups, &windows, &lengths).interleaved(),
            false => x.add_patches(&factor, groups, &windows, &lengths),
        });
        let y = y.biased(operator, options.bias.as_ref(), weight);
        if self.rank() == y.rank() { y } else { y.squeeze(0) }
    }

    /// Multiplies each position into a patch, and adds those up. It serves any stride and dilation.
    fn add_patches(
        &self,
        weight: &Self,
        groups: usize,
        windows: &[Window],
        lengths: &[usize],
    ) -> Self {
        let (batch, channels) = (self.size(0), self.size(1) / groups);
        let depth: usize = weight.shape()[1..].iter().product();
        let filters = weight.reshape([groups, channels, depth]).t();
        let rows = self.reshape([batch, groups, channels, self.shape()[2..].iter().product()]);
        let patches = filters.broadcast_to(&[batch, groups, depth, channels]).product(&rows);
        let leading = [batch, weight.size(1) * groups];
        patches.transient().overlap_columns(&leading, windows, lengths).autocast_result()
    }
}

/// A transposed convolution in which no axis has both a stride and a dilation. Before the padding is
/// cut off, result `n * stride + phase` is the sum of `x[n - tap * dilation] * w[tap * stride + phase]`.
struct Phases<'a> {
    x: Tensor,
    /// `[groups, outputs, phases.., inputs, taps..]`, with the channels of one group.
    weight: Tensor,
    windows: &'a [Window],
    lengths: &'a [usize],
}

impl<'a> Phases<'a> {
    fn new(
        x: Tensor,
        weight: &Tensor,
        groups: usize,
        windows: &'a [Window],
        lengths: &'a [usize],
    ) -> Self {
        let mut split = vec![groups, weight.size(0) / groups, weight.size(1)];
        let mut weight = weight.clone();
        for (axis, &Window { size, stride, .. }) in (2..).zip(windows) {
            weight = weight.pad(axis, 0, size.next_multiple_of(stride) - size);
            split.extend([size.div_ceil(stride), stride]);
        }
        let (taps, phases) = ((3..split.len()).step_by(2), (4..split.len()).step_by(2));
        let order = Vec::from_iter([0, 2].into_iter().chain(phases).chain([1]).chain(taps));
        Self { x, weight: weight.reshape(split).permute(order), windows, lengths }
    }

    /// The values of `n` that the result has along a spatial axis.
    fn strides(&self, axis: usize) -> Range<usize> {
        let Window { stride, padding, .. } = self.windows[axis];
        padding / stride..(padding + self.lengths[axis]).div_ceil(stride)
    }

    fn interleaved(&self) -> Tensor {
        let axes = self.windows.len();
        let phases = self.join(&self.weight, 0);
        let order = [0, 1].into_iter().chain((2..2 + axes).flat_map(|axis| [axis + axes, axis]));
        let merged = (0..axes).map(|axis| self.strides(axis).len() * self.windows[axis].stride);
        let shape = Vec::from_iter(phases.shape()[..2].iter().copied().chain(merged));
        let mut y = phases.permute(Vec::from_iter(order)).reshape(shape);
        for ((axis, window), &length) in (2..).zip(self.windows).zip(self.lengths) {
            y = y.narrow(axis, window.padding % window.stride, length);
        }
        y
    }

    /// `[N, outputs, phases.., n..]` for a part of the weight that is whole from `axis` on. Unless the
    /// stride divides the size, the last phases have one tap less, and are convolved on their own.
    fn join(&self, weight: &Tensor, axis: usize) -> Tensor {
        let Some(&Window { size, stride, .. }) = self.windows.get(axis) else {
            return self.convolve(weight);
        };
        let (phase_axis, tap_axis) = (2 + axis as isize, (3 + self.windows.len() + axis) as isize);
        let (taps, longer) = (size / stride, size % stride);
        let part = |phases: Range<usize>, taps: usize| {
            self.join(&weight.slice(phase_axis, phases).narrow(tap_axis, 0, taps), axis + 1)
        };
        match (taps, longer) {
            (_, 0) => part(0..stride, taps),
            (0, _) => part(0..longer, 1).pad(phase_axis, 0, stride - longer),
            _ => Tensor::cat([&part(0..longer, taps + 1), &part(longer..stride, taps)], phase_axis),
        }
    }

    fn convolve(&self, weight: &Tensor) -> Tensor {
        let axes = self.windows.len();
        let (outputs, filter) = weight.shape().split_at(2 + axes);
        let (mut x, mut windows) = (self.x.clone(), Vec::new());
        let mut shape = [&[x.size(0), outputs[0] * outputs[1]], &outputs[2..]].concat();
        for (axis, &size) in filter[1..].iter().enumerate() {
            let (strides, dilation) = (self.strides(axis), self.windows[axis].dilation);
            let behind = (size - 1) * dilation;
            x = x.slice(2 + axis as isize, strides.start.saturating_sub(behind)..);
            let padding = behind.saturating_sub(strides.start);
            windows.push(Window { size, stride: 1, dilation, padding, count: strides.len() });
            shape.push(strides.len());
        }
        let flipped = weight.flip(Vec::from_iter(3 + axes..weight.rank()));
        let filters = flipped.reshape([&[outputs.iter().product()], filter].concat());
        x.correlate(&filters, &windows).autocast_result().reshape(shape)
    }
}
