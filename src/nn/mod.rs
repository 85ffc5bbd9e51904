//! Layers, and the [`Module`] trait that names a model's parameters.

mod batch_norm;
mod conv;
mod layers;
mod module;
mod reversible;

pub use batch_norm::BatchNorm;
pub use conv::{Conv1d, Conv2d, Conv3d, Convolution};
pub use layers::{Embedding, LayerNorm, Linear};
pub use module::{Module, Visitor};
pub use reversible::Reversible;
