//! Convolutions, as products with a view of sliding windows.

use super::window::Sliding;
use super::{Operand, PerAxis, Tensor};

/// The options of a convolution.
///
/// ```
/// use tightrope::{Conv, Device, Tensor};
///
/// let device = Device::cpu();
/// let (x, weight) = (Tensor::ones(&device, [1, 3, 8, 8]), Tensor::ones(&device, [16, 3, 3, 3]));
/// assert_eq!(x.conv2d(&weight, Conv::new().stride(2).padding(1)).shape(), [1, 16, 4, 4]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv {
    sliding: Sliding,
    pub(crate) groups: usize,
    bias: Option<Tensor>,
}

impl Default for Conv {
    fn default() -> Self {
        Self { sliding: Sliding::default(), groups: 1, bias: None }
    }
}

impl Conv {
    /// Stride 1, and no padding, dilation, groups or bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between neighbouring windows.
    pub fn stride(mut self, stride: impl PerAxis) -> Self {
        self.sliding.stride = stride.into_vec();
        self
    }

    /// The zeros added at both ends of each spatial axis.
    pub fn padding(mut self, padding: impl PerAxis) -> Self {
        self.sliding.padding = padding.into_vec();
        self
    }

    /// The distance between the elements of a window.
    pub fn dilation(mut self, dilation: impl PerAxis) -> Self {
        self.sliding.dilation = dilation.into_vec();
        self
    }

    /// Convolves this many equal groups of channels apart from each other.
    pub fn groups(mut self, groups: usize) -> Self {
        self.groups = groups;
        self
    }

    /// A vector that is added to the output channels.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.bias = Some(bias.clone());
        self
    }
}

impl Tensor {
    /// Cross-correlates `[N, C, L]` or `[C, L]` with a weight `[outputs, C / groups, size]`.
    ///
    /// The unfolded input exists a few megabytes at a time, in both passes, at any budget.
    #[track_caller]
    pub fn conv1d(&self, weight: impl Operand, options: Conv) -> Self {
        self.convolve("conv1d", 1, &weight.into_tensor(self), &options)
    }

    /// [`conv1d`](Self::conv1d) over the last two axes.
    #[track_caller]
    pub fn conv2d(&self, weight: impl Operand, options: Conv) -> Self {
        self.convolve("conv2d", 2, &weight.into_tensor(self), &options)
    }

    /// [`conv1d`](Self::conv1d) over the last three axes.
    #[track_caller]
    pub fn conv3d(&self, weight: impl Operand, options: Conv) -> Self {
        self.convolve("conv3d", 3, &weight.into_tensor(self), &options)
    }

    #[track_caller]
    pub(crate) fn convolve(
        &self,
        operator: &str,
        axes: usize,
        weight: &Self,
        options: &Conv,
    ) -> Self {
        self.expect_float(operator, "input");
        weight.expect_float(operator, "weight");
        let (x, groups) = (
            if self.rank() == axes + 1 { self.unsqueeze(0) } else { self.clone() },
            options.groups,
        );
        let fits = [x.rank(), weight.rank()] == [axes + 2; 2]
            && groups > 0
            && x.size(1) == weight.size(1) * groups
            && weight.size(0).is_multiple_of(groups);
        assert!(
            fits,
            "{operator}: input {:?} does not fit weight {:?} in {groups} groups",
            self.shape(),
            weight.shape()
        );

        let (batch, outputs, sizes) = (x.size(0), weight.size(0), &weight.shape()[2..]);
        let windows = options.sliding.over(operator, x.shape(), axes, sizes);
        let counts: Vec<usize> = windows.iter().map(|window| window.count).collect();
        let depth: usize = weight.shape()[1..].iter().product();
        let sizes_first: Vec<usize> =
            [0, 1].into_iter().chain(axes + 2..2 * axes + 2).chain(2..axes + 2).collect();
        let matrices = [batch, groups, depth, counts.iter().product()];
        let is_pointwise = windows.iter().all(|w| (w.size, w.stride, w.padding) == (1, 1, 0));
        let x = x.autocast_factor();
        let columns = match is_pointwise {
            true => x.reshape(matrices),
            false => x.windows(&windows, None).permute(sizes_first).reshape(matrices).transient(),
        };
        let filters = weight.reshape([groups, outputs / groups, depth]);
        let mut y = filters.matmul(columns).reshape([&[batch, outputs], &counts[..]].concat());

        if let Some(bias) = &options.bias {
            assert!(
                bias.shape() == [outputs],
                "{operator}: bias {:?} does not fit weight {:?}",
                bias.shape(),
                weight.shape()
            );
            y = y + bias.reshape([vec![outputs], vec![1; axes]].concat());
        }
        if self.rank() == x.rank() { y } else { y.squeeze(0) }
    }
}
