//! The basic layers. Their shapes and initial values are PyTorch's.

use crate::{Device, Param, Tensor, module};

/// A parameter that is uniform within `±1 / sqrt(fan_in)`.
#[track_caller]
pub(super) fn uniform(device: &Device, shape: &[usize], fan_in: usize) -> Param {
    let bound = (fan_in.max(1) as f64).powf(-0.5);
    Param::new(Tensor::rand(device, shape) * (2.0 * bound) - bound)
}

/// `x Wᵀ + b` over the last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
}

module!(Linear { weight, bias });

impl Linear {
    /// A layer whose parameters are uniform within `±1 / sqrt(inputs)`.
    #[track_caller]
    pub fn new(device: &Device, inputs: usize, outputs: usize) -> Self {
        Self {
            weight: uniform(device, &[outputs, inputs], inputs),
            bias: Some(uniform(device, &[outputs], inputs)),
        }
    }

    /// The layer without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let product = x.matmul(self.weight.tensor().t());
        if let Some(bias) = &self.bias { product + bias } else { product }
    }
}

/// A table with one row for each token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[tokens, width]`.
    pub weight: Param,
}

module!(Embedding { weight });

impl Embedding {
    /// A table of standard normal numbers.
    #[track_caller]
    pub fn new(device: &Device, tokens: usize, width: usize) -> Self {
        Self { weight: Param::new(Tensor::randn(device, [tokens, width])) }
    }

    /// Maps integers `[..]` to `[.., width]`.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        self.weight.tensor().embedding(tokens)
    }
}

/// Normalises the last axis, then scales and shifts it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// `[width]`.
    pub weight: Param,
    /// `[width]`.
    pub bias: Param,
    /// Added to the variance.
    pub eps: f64,
}

module!(LayerNorm { weight, bias });

impl LayerNorm {
    /// A layer with scale 1, shift 0 and an `eps` of 1e-5.
    #[track_caller]
    pub fn new(device: &Device, width: usize) -> Self {
        let weight = Param::new(Tensor::ones(device, [width]));
        Self { weight, bias: Param::new(Tensor::zeros(device, [width])), eps: 1e-5 }
    }

    /// The layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Maps `[.., width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.layer_norm(-1, self.eps) * &self.weight + &self.bias
    }
}
