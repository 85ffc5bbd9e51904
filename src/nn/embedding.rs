//! The embedding layer.

use crate::{DType, Device, Param, Tensor, module};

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
