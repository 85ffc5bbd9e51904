//! Initial values.

use crate::{Device, Param, Tensor};

/// A distribution of initial weights. The numbers are drawn when a step first needs them.
///
/// ```
/// use tightrope::Device;
/// use tightrope::nn::{Fan, Init, Linear};
///
/// let layer = Linear::new(&Device::cpu(), 64, 16);
/// Init::KaimingNormal(Fan::In).apply(&layer.weight);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Uniform within plus and minus this bound.
    Uniform(f64),
    /// Normal around zero, with this standard deviation.
    Normal(f64),
    /// Uniform with variance `2 / fan`, for layers before a ReLU.
    KaimingUniform(Fan),
    /// Normal with variance `2 / fan`.
    KaimingNormal(Fan),
    /// Uniform with variance `2 / (fan_in + fan_out)`.
    XavierUniform,
    /// Normal with variance `2 / (fan_in + fan_out)`.
    XavierNormal,
}

/// A count of connections of a weight `[outputs, inputs, *kernel]`.
///
/// ```
/// use tightrope::Device;
/// use tightrope::nn::{Fan, Init};
///
/// // A fan-out of 2 × 4, so a variance of 2 / 8.
/// let weight = Init::KaimingNormal(Fan::Out).tensor(&Device::cpu(), [2, 1000, 4]);
/// assert!((weight.var(.., 0.0).item::<f32>()? - 0.25).abs() < 0.02);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fan {
    /// Those into one output. Scaling by it keeps the variance of the forward pass.
    In,
    /// Those out of one input. Scaling by it keeps the variance of the backward pass.
    Out,
}

impl Fan {
    #[track_caller]
    fn of(self, shape: &[usize]) -> f64 {
        let [outputs, inputs, kernel @ ..] = shape else {
            panic!("Init: shape {shape:?} has no fan, which takes two axes or more");
        };
        let channels = if self == Self::In { inputs } else { outputs };
        (channels * kernel.iter().product::<usize>()).max(1) as f64
    }
}

impl Init {
    /// A tensor from the distribution.
    ///
    /// # Panics
    /// If it depends on a fan, and the shape has fewer than two axes.
    #[track_caller]
    pub fn tensor(self, device: &Device, shape: impl AsRef<[usize]>) -> Tensor {
        let shape = shape.as_ref();
        let variance = match self {
            Self::Constant(value) => return Tensor::full(device, shape, value as f32),
            Self::Uniform(bound) => return Tensor::rand(device, shape) * (2.0 * bound) - bound,
            Self::Normal(deviation) => return Tensor::randn(device, shape) * deviation,
            Self::KaimingUniform(fan) | Self::KaimingNormal(fan) => 2.0 / fan.of(shape),
            Self::XavierUniform | Self::XavierNormal => {
                2.0 / (Fan::In.of(shape) + Fan::Out.of(shape))
            }
        };
        match self {
            Self::KaimingUniform(_) | Self::XavierUniform => Self::Uniform((3.0 * variance).sqrt()),
            _ => Self::Normal(variance.sqrt()),
        }
        .tensor(device, shape)
    }

    /// A new parameter from the distribution.
    #[track_caller]
    pub fn param(self, device: &Device, shape: impl AsRef<[usize]>) -> Param {
        Param::new(self.tensor(device, shape))
    }

    /// Draws a parameter afresh.
    #[track_caller]
    pub fn apply(self, param: &Param) {
        let old = param.tensor();
        param.set(self.tensor(old.device(), old.shape()));
    }

    /// PyTorch's default for the weights and biases of linear and convolution layers.
    pub(super) fn for_fan_in(fan_in: usize) -> Self {
        Self::Uniform((fan_in.max(1) as f64).powf(-0.5))
    }
}
