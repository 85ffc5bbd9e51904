//! Batch normalisation, with running statistics.

use super::norms::{along_channels, assert_fits};
use super::{Mode, Module, Visitor};
use crate::{Device, Param, Tensor};

/// Normalises each channel of `[N, C, ..]`, then scales and shifts it. It uses the batch's own
/// statistics in training, and the running ones after [`Module::eval`].
///
/// ```
/// use tightrope::{Device, Tensor, nn::BatchNorm, optim::Sgd};
///
/// let device = Device::cpu();
/// let (layer, x) = (BatchNorm::new(&device, 1), Tensor::from_vec(&device, vec![9.0, 11.0], [2, 1]));
/// let loss = Sgd::new(&layer).step(|| layer.forward(&x).sum(..))?;
/// assert!((layer.running_mean.tensor().item::<f32>()? - 1.0).abs() < 1e-6);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BatchNorm {
    /// `[C]`.
    pub weight: Param,
    /// `[C]`.
    pub bias: Param,
    /// `[C]`. It is frozen: steps move it, and gradients do not.
    pub running_mean: Param,
    /// `[C]`, unbiased. It is frozen too.
    pub running_var: Param,
    /// Added to the variance.
    pub eps: f64,
    /// How far each step moves the running statistics toward the batch's.
    pub momentum: f64,
    mode: Mode,
}

impl Module for BatchNorm {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        visitor.buffer("running_mean", &self.running_mean);
        visitor.buffer("running_var", &self.running_var);
        visitor.child("mode", &self.mode);
    }
}

impl BatchNorm {
    /// A layer in training mode, with an `eps` of 1e-5 and a momentum of 0.1.
    #[track_caller]
    pub fn new(device: &Device, channels: usize) -> Self {
        let (zeros, ones) = (Tensor::zeros(device, [channels]), Tensor::ones(device, [channels]));
        let (running_mean, running_var) = (Param::new(zeros.clone()), Param::new(ones.clone()));
        running_mean.set_trainable(false);
        running_var.set_trainable(false);
        let (weight, bias) = (Param::new(ones), Param::new(zeros));
        Self {
            weight,
            bias,
            running_mean,
            running_var,
            eps: 1e-5,
            momentum: 0.1,
            mode: Mode::default(),
        }
    }

    /// The layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Maps `[N, C, ..]` to the same shape. In training, the first step that uses the result and
    /// updates parameters moves the running statistics.
    ///
    /// # Panics
    /// In training, if a channel has only one value, and so no variance.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let [mean, variance] = self.statistics(x);
        self.normalize(x, [&mean, &variance])
    }

    /// The mean and the variance, each `[C]`, that [`forward`](Self::forward) normalises `x` by.
    #[track_caller]
    pub fn statistics(&self, x: &Tensor) -> [Tensor; 2] {
        assert_fits("BatchNorm", &self.weight, x, 1);
        if !self.mode.is_training() {
            return [self.running_mean.tensor(), self.running_var.tensor()];
        }
        let count = x.numel() / x.size(1).max(1);
        assert!(
            count > 1,
            "BatchNorm: training needs several values for each channel of {:?}",
            x.shape()
        );
        let others: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
        let (mean, variance) = (x.mean(&others), x.var(&others, 0.0));
        let unbiased = &variance * (count as f64 / (count - 1) as f64);
        [
            mean.with_running_mean(&self.running_mean, &mean, self.momentum),
            variance.with_running_mean(&self.running_var, &unbiased, self.momentum),
        ]
    }

    /// Normalises by the given [`statistics`](Self::statistics), then scales and shifts.
    #[track_caller]
    pub fn normalize(&self, x: &Tensor, [mean, variance]: [&Tensor; 2]) -> Tensor {
        let scale = (variance + self.eps).rsqrt() * &self.weight;
        (x - along_channels(mean, x)) * along_channels(&scale, x)
            + along_channels(&self.bias.tensor(), x)
    }

    /// Undoes [`normalize`](Self::normalize), for use with [`invertible`](crate::invertible).
    ///
    /// That divides by the weight. A step in which one is below 0.01 in size fails before any update,
    /// because its gradient would be wrong.
    #[track_caller]
    pub fn invert(&self, y: &Tensor, [mean, variance]: [&Tensor; 2]) -> Tensor {
        let weight = self.weight.tensor();
        let weight = weight.ensure(
            &weight.abs().ge(0.01),
            "BatchNorm cannot be inverted: a weight is nearly zero",
        );
        let scale = (variance + self.eps).sqrt() / weight;
        (y - along_channels(&self.bias.tensor(), y)) * along_channels(&scale, y)
            + along_channels(mean, y)
    }
}
