//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use crate::graph::DType;
use crate::tensor::Tensor;

impl Tensor {
    /// `max(x, 0)`, with gradient 0 at 0.
    #[track_caller]
    pub fn relu(&self) -> Self {
        let zero = self.zeros_like();
        self.le(&zero).where_cond(&zero, self)
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Self {
        self.gt(self.zeros_like()).where_cond(self, self * slope)
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(&self) -> Self {
        self * self.sigmoid()
    }

    /// `x` times the standard normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(&self) -> Self {
        let x = self.cast(DType::F32);
        &x * x.literal(0.5) * ((&x * x.literal(FRAC_1_SQRT_2)).erf() + x.ones_like())
    }

    /// The tanh approximation of [`gelu`](Self::gelu).
    #[track_caller]
    pub fn gelu_tanh(&self) -> Self {
        // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        let (x, scale) = (self.cast(DType::F32), 2.0 * (2.0 / PI).sqrt());
        let doubled = &x * (x.square() * x.literal(0.044_715 * scale) + x.literal(scale));
        x * doubled.sigmoid()
    }

    /// `log(1 + exp(x))`, without overflow.
    #[track_caller]
    pub fn softplus(&self) -> Self {
        // Each side is smooth, so every derivative is right at zero too.
        let positive = self.gt(self.zeros_like());
        self.relu() + positive.where_cond(-self, self).exp().log1p()
    }
}
