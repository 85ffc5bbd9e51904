//! Optimizers. A step plans the forward pass, the backward pass and the update together.
//!
//! [`AdamW`] and [`Sgd`] are an [`Optimizer`] each, and have all of its methods.

mod adamw;
mod optimizer;
mod sgd;

pub use adamw::{AdamW, AdamWRule};
pub use optimizer::{Optimizer, Rule};
pub use sgd::{Sgd, SgdRule};
