//! The dropout layer.

use super::Mode;
use crate::{Tensor, module};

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

    /// The layer with another layer's mode as its own.
    pub(super) fn following(self, mode: &Mode) -> Self {
        Self { mode: mode.clone(), ..self }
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
