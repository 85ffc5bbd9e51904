//! Normalisation layers without running statistics.

use crate::{Device, Param, Tensor, module};

module! {
    /// Normalises the last axis, then scales and shifts it.
    ///
    /// ```
    /// use tightrope::{Device, Tensor, nn::LayerNorm};
    ///
    /// let device = Device::cpu();
    /// let x = Tensor::from_vec(&device, vec![1.0, 3.0], [1, 2]);
    /// assert_eq!(LayerNorm::new(&device, 2).with_eps(0.0).forward(&x).to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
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
}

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

module! {
    /// Divides the last axis by its root mean square, then scales it.
    ///
    /// ```
    /// use tightrope::{Device, Tensor, nn::RmsNorm};
    ///
    /// let device = Device::cpu();
    /// let x = Tensor::from_vec(&device, vec![-2.0, 2.0], [1, 2]);
    /// assert_eq!(RmsNorm::new(&device, 2).with_eps(0.0).forward(&x).to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct RmsNorm {
        /// `[width]`.
        pub weight: Param,
        /// Added to the mean square.
        pub eps: f64,
    }
}

impl RmsNorm {
    /// A layer with scale 1 and an `eps` of 1e-6.
    #[track_caller]
    pub fn new(device: &Device, width: usize) -> Self {
        Self { weight: Param::new(Tensor::ones(device, [width])), eps: 1e-6 }
    }

    /// The layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Maps `[.., width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(-1, self.eps) * &self.weight
    }
}

module! {
    /// Normalises groups of channels within each sample, then scales and shifts each channel.
    ///
    /// ```
    /// use tightrope::{Device, Tensor, nn::GroupNorm};
    ///
    /// let device = Device::cpu();
    /// let (layer, x) = (GroupNorm::new(&device, 4, 16), Tensor::randn(&device, [2, 16, 8, 8]));
    /// assert_eq!(layer.forward(&x).shape(), x.shape());
    /// ```
    #[derive(Clone, Debug)]
    pub struct GroupNorm {
        /// `[C]`.
        pub weight: Param,
        /// `[C]`.
        pub bias: Param,
        /// Added to the variance.
        pub eps: f64,
        groups: usize,
    }
}

impl GroupNorm {
    /// A layer with scale 1, shift 0 and an `eps` of 1e-5.
    #[track_caller]
    pub fn new(device: &Device, groups: usize, channels: usize) -> Self {
        let LayerNorm { weight, bias, eps } = LayerNorm::new(device, channels);
        Self { weight, bias, eps, groups }
    }

    /// The layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Maps `[N, C, ..]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(self.groups, self.eps) * along_channels(&self.weight.tensor(), x)
            + along_channels(&self.bias.tensor(), x)
    }
}

/// A vector `[C]` in the shape that broadcasts over `[N, C, ..]`.
#[track_caller]
pub(super) fn along_channels(vector: &Tensor, of: &Tensor) -> Tensor {
    vector.reshape([vec![of.size(1)], vec![1; of.rank() - 2]].concat())
}
