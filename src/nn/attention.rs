//! Attention with its projections.

use super::{Dropout, Linear};
use crate::{Attention, Device, Tensor, module};

module! {
    /// Projects queries, keys and values, attends in several heads, and projects the result.
    ///
    /// Each projection is a [`Linear`] of its own, where PyTorch packs three into `in_proj_weight`.
    ///
    /// ```
    /// use tightrope::{Attention, Device, Tensor, nn::MultiheadAttention};
    ///
    /// let device = Device::cpu();
    /// let (layer, x) = (MultiheadAttention::new(&device, 32, 4), Tensor::randn(&device, [2, 5, 32]));
    /// assert_eq!(layer.forward(&x, &x, Attention::new().causal(true)).shape(), [2, 5, 32]);
    /// ```
    #[derive(Clone, Debug)]
    pub struct MultiheadAttention {
        /// Makes the queries.
        pub q_proj: Linear,
        /// Makes the keys.
        pub k_proj: Linear,
        /// Makes the values.
        pub v_proj: Linear,
        /// Mixes the heads.
        pub out_proj: Linear,
        dropout: Dropout,
        heads: usize,
    }
}

impl MultiheadAttention {
    /// A layer without dropout.
    ///
    /// # Panics
    /// If the heads do not divide the width.
    #[track_caller]
    pub fn new(device: &Device, width: usize, heads: usize) -> Self {
        let divides = heads > 0 && width.is_multiple_of(heads);
        assert!(divides, "MultiheadAttention: {heads} heads do not divide a width of {width}");
        Self {
            q_proj: Linear::new(device, width, width),
            k_proj: Linear::new(device, width, width),
            v_proj: Linear::new(device, width, width),
            out_proj: Linear::new(device, width, width),
            dropout: Dropout::new(0.0),
            heads,
        }
    }

    /// The layer with dropout on its attention weights, in training.
    #[must_use]
    #[track_caller]
    pub fn with_dropout(self, p: f64) -> Self {
        Self { dropout: Dropout::new(p), ..self }
    }

    /// Lets `x`, `[.., queries, width]`, attend to `memory`, `[.., keys, width]`. For self-attention,
    /// give `x` twice. The dropout is the layer's, not that of `options`.
    ///
    /// A mask broadcasts to `[.., heads, queries, keys]`, so one of padding is `[batch, 1, 1, keys]`.
    /// It is true where a key is seen, which is the opposite of this layer's masks in PyTorch.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, memory: &Tensor, options: Attention) -> Tensor {
        let queries = self.split(&self.q_proj.forward(x));
        let keys = self.split(&self.k_proj.forward(memory));
        let values = self.split(&self.v_proj.forward(memory));
        let mixed = queries.attention(&keys, &values, options.dropout(self.dropout.probability()));
        self.out_proj.forward(&mixed.transpose(-3, -2).flatten(-2, -1))
    }

    #[track_caller]
    fn split(&self, x: &Tensor) -> Tensor {
        assert!(x.rank() >= 2, "MultiheadAttention: {:?} is not [.., length, width]", x.shape());
        let heads = [self.heads, x.size(-1) / self.heads];
        x.reshape([&x.shape()[..x.rank() - 1], &heads].concat()).transpose(-3, -2)
    }
}
