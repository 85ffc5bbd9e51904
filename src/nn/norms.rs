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
        pub bias: Option<Param>,
        /// Added to the variance.
        pub eps: f64,
    }
}

impl LayerNorm {
    /// A layer with scale 1, shift 0 and an `eps` of 1e-5.
    #[track_caller]
    pub fn new(device: &Device, width: usize) -> Self {
        let weight = Param::new(Tensor::ones(device, [width]));
        Self { weight, bias: Some(Param::new(Tensor::zeros(device, [width]))), eps: 1e-5 }
    }

    /// The layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The layer without its shift.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Maps `[.., width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        assert_fits("LayerNorm", &self.weight, x, -1);
        let scaled = x.layer_norm(-1, self.eps) * &self.weight;
        match &self.bias {
            Some(bias) => scaled + bias,
            None => scaled,
        }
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
        assert_fits("RmsNorm", &self.weight, x, -1);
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
    ///
    /// # Panics
    /// If the groups do not divide the channels.
    #[track_caller]
    pub fn new(device: &Device, groups: usize, channels: usize) -> Self {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        assert!(divides, "GroupNorm: {groups} groups do not divide {channels} channels");
        let weight = Param::new(Tensor::ones(device, [channels]));
        Self { weight, bias: Param::new(Tensor::zeros(device, [channels])), eps: 1e-5, groups }
    }

    /// The layer with another `eps`.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Maps `[N, C, ..]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        assert_fits("GroupNorm", &self.weight, x, 1);
        x.group_norm(self.groups, self.eps) * along_channels(&self.weight.tensor(), x)
            + along_channels(&self.bias.tensor(), x)
    }
}

/// Broadcasting alone would let a length of one through, on either side.
#[track_caller]
pub(super) fn assert_fits(layer: &str, weight: &Param, x: &Tensor, axis: isize) {
    let length = weight.tensor().numel();
    let fits = x.rank() as isize > axis.max(0) && x.size(axis) == length;
    assert!(fits, "{layer}: axis {axis} of {:?} must have length {length}", x.shape());
}

/// A vector `[C]` in the shape that broadcasts over `[N, C, ..]`.
#[track_caller]
pub(super) fn along_channels(vector: &Tensor, of: &Tensor) -> Tensor {
    vector.reshape([vec![of.size(1)], vec![1; of.rank() - 2]].concat())
}
