//! A model for tests that take thousands of steps. It has few kernels, and one checks indices.

use tightrope::optim::AdamW;
use tightrope::{Device, Param, Tensor};

use super::values;

/// Beside staging, this is less than half of the weights and their optimizer's state.
pub const TIGHT: u64 = 7 << 10;

const WORDS: usize = 48;

#[derive(Clone)]
pub struct Tiny(pub [Param; 2]);

impl Tiny {
    /// One weight is data from the host, and the other is a recipe.
    pub fn new(device: &Device) -> Self {
        let table = Tensor::from_fn(device, [WORDS, 16], |at| (at as f32).sin());
        let output =
            ((Tensor::arange(device, 0..512) * (99.0 / 511.0)).cos() * 0.2).reshape([16, 32]);
        Self([table, output].map(Param::new))
    }

    /// A large `eps` keeps differences of rounding small.
    pub fn optimizer(&self) -> AdamW {
        AdamW::new(&self.0).lr(0.01).eps(1e-3)
    }

    pub fn loss(&self, length: usize) -> Tensor {
        let [table, output] = self.0.each_ref().map(Param::tensor);
        let words = Tensor::from_fn(table.device(), [length], |at| (at * 7 % WORDS) as i32);
        (table.embedding(&words).matmul(output).tanh() - 0.5).square().mean(..)
    }

    pub fn weights(&self) -> Vec<f32> {
        self.0.iter().flat_map(|param| values(&param.tensor())).collect()
    }

    /// The weights after a step at each of these lengths.
    pub fn trained(device: &Device, lengths: impl IntoIterator<Item = usize>) -> Vec<f32> {
        let model = Self::new(device);
        let mut optimizer = model.optimizer();
        for length in lengths {
            optimizer.step(|| model.loss(length)).map(drop).unwrap();
        }
        model.weights()
    }
}
