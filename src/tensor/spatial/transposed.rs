//! Transposed convolutions: each input is multiplied into a patch, and the patches are added up.

use super::for_each_axis;
use crate::graph::Window;
use crate::tensor::composites::conv::is_transposable;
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
    /// A stride costs no multiplications by zero, and overlapping patches exist at most a few
    /// megabytes at a time, in both passes, at any budget.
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
        let shape = [&[x.size(0), weight.size(1) * groups], &lengths[..]].concat();
        let (x, factor) = (x.autocast_factor(), weight.autocast_factor());
        let y = match is_transposable(&windows, &shape, x.size(1)) {
            true => x.correlate_flipped(&factor, &windows, &shape),
            false => x.patches(&factor, groups, &windows).overlap_columns(
                &shape[..2],
                &windows,
                &lengths,
            ),
        };
        let y = y.autocast_result().biased(operator, options.bias.as_ref(), weight);
        if self.rank() == y.rank() { y } else { y.squeeze(0) }
    }

    /// `[N, groups, depth, positions]`: what each position adds to its window.
    #[track_caller]
    fn patches(&self, weight: &Self, groups: usize, windows: &[Window]) -> Self {
        let (batch, channels) = (self.size(0), self.size(1) / groups);
        let depth: usize = weight.shape()[1..].iter().product();
        let filters = weight.reshape([groups, channels, depth]).t();
        let rows = self.reshape([batch, groups, channels, self.shape()[2..].iter().product()]);
        let patches = filters.broadcast_to(&[batch, groups, depth, channels]).product(&rows);
        // Otherwise they are the result in another order, and as much worth keeping as any product.
        let overlap = windows.iter().any(|window| window.size > window.stride);
        if overlap { patches.transient() } else { patches }
    }
}
