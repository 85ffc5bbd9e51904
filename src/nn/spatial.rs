//! Layers that change the spatial size of images and volumes.

use super::conv::{checked_kernel, parameters};
use super::{Module, Visitor};
use crate::tensor::spatial::ConvTranspose;
use crate::{Device, Param, PerAxis, Tensor};

/// A transposed convolution over `AXES` spatial axes.
///
/// ```
/// use tightrope::{ConvTranspose, Device, Tensor, nn::ConvTranspose2d};
///
/// let device = Device::cpu();
/// let layer = ConvTranspose2d::new(&device, 16, 3, 4, ConvTranspose::new().stride(2).padding(1));
/// assert_eq!(layer.forward(&Tensor::randn(&device, [2, 16, 4, 4])).shape(), [2, 3, 8, 8]);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransposedConvolution<const AXES: usize> {
    /// `[inputs, outputs / groups, *size]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    options: ConvTranspose,
}

/// A transposed convolution of `[N, C, L]`.
///
/// ```
/// use tightrope::{ConvTranspose, Device, Tensor, nn::ConvTranspose1d};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 8]);
/// let layer = ConvTranspose1d::new(x.device(), 3, 4, 3, ConvTranspose::new());
/// assert_eq!(layer.forward(&x).shape(), [2, 4, 10]);
/// ```
pub type ConvTranspose1d = TransposedConvolution<1>;
/// A transposed convolution of `[N, C, H, W]`.
///
/// ```
/// use tightrope::{ConvTranspose, Device, Tensor, nn::ConvTranspose2d};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 8, 8]);
/// let layer = ConvTranspose2d::new(x.device(), 3, 4, 2, ConvTranspose::new().stride(2));
/// assert_eq!(layer.forward(&x).shape(), [2, 4, 16, 16]);
/// ```
pub type ConvTranspose2d = TransposedConvolution<2>;
/// A transposed convolution of `[N, C, D, H, W]`.
///
/// ```
/// use tightrope::{ConvTranspose, Device, Tensor, nn::ConvTranspose3d};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 5, 8, 8]);
/// let layer = ConvTranspose3d::new(x.device(), 3, 4, 3, ConvTranspose::new());
/// assert_eq!(layer.forward(&x).shape(), [2, 4, 7, 10, 10]);
/// ```
pub type ConvTranspose3d = TransposedConvolution<3>;

impl<const AXES: usize> Module for TransposedConvolution<AXES> {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
    }
}

impl<const AXES: usize> TransposedConvolution<AXES> {
    /// A layer whose parameters are uniform within `±1 / sqrt(n)`, where `n` is the kernel's elements
    /// times `outputs / groups`, as in PyTorch. `size` is the kernel's length on every spatial axis,
    /// or one length for each.
    ///
    /// # Panics
    /// If the groups do not divide both counts of channels, `size` has another number of lengths, or
    /// the options have a bias: the layer makes its own.
    #[track_caller]
    pub fn new(
        device: &Device,
        inputs: usize,
        outputs: usize,
        size: impl PerAxis,
        options: ConvTranspose,
    ) -> Self {
        let (operator, groups) = ("conv_transpose", options.groups);
        let size =
            checked_kernel(operator, AXES, [inputs, outputs], size, groups, options.bias.as_ref());
        let (weight, bias) = parameters(device, [inputs, outputs / groups], &size, outputs);
        Self { weight, bias: Some(bias), options }
    }

    /// The layer without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Maps `[N, inputs, ..]` to `[N, outputs, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut options = self.options.clone();
        options.bias = self.bias.as_ref().map(Param::tensor);
        x.convolve_transposed("conv_transpose", AXES, &self.weight.tensor(), &options)
    }
}
