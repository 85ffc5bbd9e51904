//! The basic layers.

use std::sync::{Arc, OnceLock};

use super::lora::Adapter;
use super::{Init, Mode, Module, Part, Visitor};
use crate::{DType, Device, Param, Tensor, module};

/// `x Wᵀ + b` over the last axis. A [`Lora`](super::Lora) can add an adapter to it.
///
/// ```
/// use tightrope::{Device, Tensor, nn::Linear};
///
/// let device = Device::cpu();
/// let layer = Linear::new(&device, 8, 3).without_bias();
/// assert_eq!(layer.forward(&Tensor::randn(&device, [2, 5, 8])).shape(), [2, 5, 3]);
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`, unless the layer is [`transposed`](Self::transposed).
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    pub(crate) is_transposed: bool,
    pub(super) adapter: Arc<OnceLock<Adapter>>,
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.add(Part::Linear(self.clone()));
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        self.adapter.get().visit(visitor);
    }
}

impl Linear {
    /// A layer whose parameters are uniform within `±1 / sqrt(inputs)`.
    #[track_caller]
    pub fn new(device: &Device, inputs: usize, outputs: usize) -> Self {
        let init = Init::for_fan_in(inputs);
        let layer = Self::from_weight(init.param(device, [outputs, inputs]));
        Self { bias: Some(init.param(device, [outputs])), ..layer }
    }

    /// A layer without a bias, around a weight `[outputs, inputs]`. Given a clone of another layer's
    /// weight, it is tied to that layer.
    pub fn from_weight(weight: Param) -> Self {
        Self { weight, bias: None, is_transposed: false, adapter: Arc::default() }
    }

    /// A layer without a bias, around a weight `[inputs, outputs]`, as GPT-2's files store it.
    pub fn transposed(weight: Param) -> Self {
        Self { is_transposed: true, ..Self::from_weight(weight) }
    }

    /// The layer with this bias, `[outputs]`.
    #[must_use]
    pub fn with_bias(self, bias: Param) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The layer without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = x.matmul(self.matrix());
        let dtype = y.dtype();
        if let Some(bias) = &self.bias {
            y = y + bias;
        }
        if let Some(adapter) = self.adapter.get() {
            y = y + adapter.forward(x);
        }
        y.cast(dtype)
    }

    /// The weight as `[inputs, outputs]`.
    #[track_caller]
    pub(crate) fn matrix(&self) -> Tensor {
        if self.is_transposed { self.weight.tensor() } else { self.weight.tensor().t() }
    }
}

module! {
    /// A table with one row for each token.
    ///
    /// ```
    /// use tightrope::nn::{Embedding, Linear};
    /// use tightrope::{Device, Tensor};
    ///
    /// let device = Device::cpu();
    /// let table = Embedding::new(&device, 100, 8);
    /// let tied_head = Linear::from_weight(table.weight.clone());
    /// let tokens = Tensor::from_vec(&device, vec![3, 1, 4], [1, 3]);
    /// assert_eq!(tied_head.forward(&table.forward(&tokens)).shape(), [1, 3, 100]);
    /// ```
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Embedding {
        /// `[tokens, width]`.
        pub weight: Param,
        /// A token whose row gets no gradient from being looked up.
        pub padding_idx: Option<i32>,
    }
}

impl Embedding {
    /// A table of standard normal numbers.
    #[track_caller]
    pub fn new(device: &Device, tokens: usize, width: usize) -> Self {
        Self::from_weight(Param::new(Tensor::randn(device, [tokens, width])))
    }

    /// A table around a weight `[tokens, width]`. Given a clone of another layer's weight, it is tied
    /// to that layer.
    pub fn from_weight(weight: Param) -> Self {
        Self { weight, padding_idx: None }
    }

    /// Maps integers `[..]` to `f32` rows `[.., width]`, however the table is stored.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        let rows = self.weight.tensor().embedding(tokens).cast(DType::F32);
        match self.padding_idx {
            Some(padding) => tokens.eq(padding).unsqueeze(-1).where_cond(rows.detach(), &rows),
            None => rows,
        }
    }
}

module! {
    /// [`Tensor::dropout`] in training, and nothing in evaluation.
    ///
    /// ```
    /// use tightrope::nn::{Dropout, Module};
    /// use tightrope::{Device, Tensor};
    ///
    /// let (layer, x) = (Dropout::new(0.5), Tensor::ones(&Device::cpu(), [100]));
    /// assert_eq!(layer.forward(&x).max(0).item::<f32>()?, 2.0);
    /// layer.eval();
    /// assert_eq!(layer.forward(&x).max(0).item::<f32>()?, 1.0);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[derive(Clone, Debug)]
    pub struct Dropout {
        p: f64,
        mode: Mode,
    }
}

impl Dropout {
    /// A layer that zeroes each element with probability `p`.
    ///
    /// # Panics
    /// If `p` is not between 0 and 1.
    #[track_caller]
    pub fn new(p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "Dropout: {p} is not a probability");
        Self { p, mode: Mode::default() }
    }

    /// The probability in the current mode, for [`Attention::dropout`](crate::Attention::dropout).
    pub fn probability(&self) -> f64 {
        if self.mode.is_training() { self.p } else { 0.0 }
    }

    /// Maps any shape to itself.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.dropout(self.probability())
    }
}
