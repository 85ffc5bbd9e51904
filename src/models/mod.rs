//! Published architectures, written on the public API with no memory tricks in them.
//!
//! Parameters have the names that `transformers` and `timm` give them, so files pass both ways.

mod config;
mod decoder;
mod gpt2;
mod language;
mod llama;
mod resnet;
mod rotary;

pub use gpt2::{Gpt2, Gpt2Config};
pub use language::LanguageModel;
pub use llama::{Llama, LlamaConfig};
pub use resnet::{ResNet, ResNetConfig};
