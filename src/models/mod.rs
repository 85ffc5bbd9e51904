//! Published architectures, written on the public API with no memory tricks in them.

mod gpt2;

pub use gpt2::{Gpt2, Gpt2Config};
