//! Layers, and the [`Module`] trait that names a model's parameters.
//!
//! Shapes, parameter names and initial values are PyTorch's.

mod attention;
mod batch_norm;
mod conv;
mod init;
mod kv_cache;
mod layers;
mod lora;
mod module;
mod norms;
mod reversible;

pub use attention::MultiheadAttention;
pub use batch_norm::BatchNorm;
pub use conv::{Conv1d, Conv2d, Conv3d, Convolution};
pub use init::{Fan, Init};
pub use kv_cache::KvCache;
pub use layers::{Dropout, Embedding, Linear};
pub use lora::{Lora, LoraConfig};
pub use module::{Mode, Module, Visitor};
pub(crate) use module::{Part, parts};
pub use norms::{GroupNorm, LayerNorm, RmsNorm};
pub use reversible::Reversible;
