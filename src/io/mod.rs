//! Files of weights.

mod safetensors;

pub use safetensors::Safetensors;
