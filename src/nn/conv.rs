//! Convolution layers.

use super::{Init, Module, Visitor};
use crate::{Conv, Device, Param, PerAxis, Tensor};

/// A convolution over `AXES` spatial axes.
///
/// ```
/// use tightrope::{Conv, Device, Tensor, nn::Conv2d};
///
/// let device = Device::cpu();
/// let layer = Conv2d::new(&device, 3, 16, 3, Conv::new().stride(2).padding(1));
/// assert_eq!(layer.forward(&Tensor::randn(&device, [2, 3, 8, 8])).shape(), [2, 16, 4, 4]);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Convolution<const AXES: usize> {
    /// `[outputs, inputs / groups, *size]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    options: Conv,
}

/// A convolution of `[N, C, L]`.
///
/// ```
/// use tightrope::{Conv, Device, Tensor, nn::Conv1d};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 8]);
/// assert_eq!(Conv1d::new(x.device(), 3, 4, 3, Conv::new()).forward(&x).shape(), [2, 4, 6]);
/// ```
pub type Conv1d = Convolution<1>;
/// A convolution of `[N, C, H, W]`.
///
/// ```
/// use tightrope::{Conv, Device, Tensor, nn::Conv2d};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 8, 8]);
/// assert_eq!(Conv2d::new(x.device(), 3, 4, 3, Conv::new()).forward(&x).shape(), [2, 4, 6, 6]);
/// ```
pub type Conv2d = Convolution<2>;
/// A convolution of `[N, C, D, H, W]`.
///
/// ```
/// use tightrope::{Conv, Device, Tensor, nn::Conv3d};
///
/// let x = Tensor::zeros(&Device::cpu(), [2, 3, 5, 8, 8]);
/// assert_eq!(Conv3d::new(x.device(), 3, 4, 3, Conv::new()).forward(&x).shape(), [2, 4, 3, 6, 6]);
/// ```
pub type Conv3d = Convolution<3>;

impl<const AXES: usize> Module for Convolution<AXES> {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
    }
}

impl<const AXES: usize> Convolution<AXES> {
    /// A layer whose parameters are uniform within `±1 / sqrt(fan_in)`, as in PyTorch. `size` is the
    /// kernel's length on every spatial axis, or one length for each.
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
        options: Conv,
    ) -> Self {
        let groups = options.groups;
        let size =
            checked_kernel("conv", AXES, [inputs, outputs], size, groups, options.bias.as_ref());
        let (weight, bias) = parameters(device, [outputs, inputs / groups], &size, outputs);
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
        let options = self
            .bias
            .iter()
            .fold(self.options.clone(), |options, bias| options.bias(&bias.tensor()));
        x.convolve("conv", AXES, &self.weight.tensor(), &options)
    }
}

/// The kernel's length on each axis, if a layer's arguments fit each other.
#[track_caller]
pub(super) fn checked_kernel(
    operator: &str,
    axes: usize,
    [inputs, outputs]: [usize; 2],
    size: impl PerAxis,
    groups: usize,
    bias: Option<&Tensor>,
) -> Vec<usize> {
    assert!(bias.is_none(), "{operator}: a layer's bias is its field `bias`, not an option");
    let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
    assert!(
        divides,
        "{operator}: {groups} groups do not divide {inputs} inputs and {outputs} outputs"
    );
    let size = match size.into_vec()[..] {
        [length] => vec![length; axes],
        ref lengths => lengths.to_vec(),
    };
    assert!(size.len() == axes, "{operator}: a kernel of {size:?} does not have {axes} axes");
    size
}

/// A weight `[*channels, *size]` and a bias, with PyTorch's initial values.
#[track_caller]
pub(super) fn parameters(
    device: &Device,
    channels: [usize; 2],
    size: &[usize],
    outputs: usize,
) -> (Param, Param) {
    let shape = [&channels, size].concat();
    let init = Init::for_fan_in(shape[1..].iter().product());
    (init.param(device, &shape), init.param(device, [outputs]))
}
