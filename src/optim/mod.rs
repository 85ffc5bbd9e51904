//! Optimizers. A step plans the forward pass, the backward pass and the update together.
//!
//! [`AdamW`] and [`Sgd`] are an [`Optimizer`] each, and have all of its methods.

mod adamw;
mod group;
mod optimizer;
mod schedule;
mod sgd;
mod state;

pub use adamw::{AdamW, AdamWRule};
pub use group::Group;
pub use optimizer::{Optimizer, Rule};
pub use schedule::Schedule;
pub use sgd::{Sgd, SgdRule};
