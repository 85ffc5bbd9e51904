//! Train in the memory you have.
//!
//! Write plain tensor code and name a byte budget. tightrope plans each whole step (forward,
//! backward and update) before it runs any of it, fusing, splitting, recomputing and offloading
//! until the step fits. The peak is known to the byte beforehand, and a step that cannot fit is refused before it
//! changes anything.
//!
//! ```
//! use tightrope::{Device, Tensor, nn::Linear, optim::AdamW};
//!
//! let device = Device::builder().budget("8MiB".parse()?).open()?;
//! let model = Linear::new(&device, 16, 2048);
//! let x = Tensor::randn(&device, [2048, 16]);
//! let y = Tensor::randint(&device, 0..2048, [2048]);
//!
//! // The logits alone are 16 MiB.
//! let mut optimizer = AdamW::new(&model).lr(1e-2);
//! let loss = optimizer.step(|| model.forward(&x).cross_entropy(&y))?;
//! println!("{}", loss.item::<f32>()?);
//! assert!(device.memory().peak_bytes <= 8 << 20);
//! # Ok::<(), tightrope::Error>(())
//! ```
//!
//! Start at [`Device`], [`Tensor`], [`Param`] and [`optim::AdamW`].

mod bytes;
pub mod custom;
mod device;
mod error;
mod file;
mod graph;
pub mod io;
pub mod models;
pub mod nn;
pub mod optim;
mod plan;
mod runtime;
mod tensor;
pub mod trace;

pub use bytes::Bytes;
pub use device::{DeviceKind, Offload};
pub use error::{Error, ErrorKind, Result};
pub use graph::{DType, Element, Hint, Limits};
pub use half::{bf16, f16};
pub use runtime::{
    Counters, Device, DeviceBuilder, Effect, Growth, LeakWatch, Line, LiveValue, Memory, Peak,
    Plan, Recording, Snapshot, scope,
};
pub use tensor::{
    Attention, Axes, Conv, CrossEntropy, Integer, Operand, Outputs, Param, PerAxis, Pool,
    Reduction, Step, Tensor, autocast, checkpoint, grad, invertible,
};
pub use trace::Role;

/// Locks state that is valid at every point where a panic can happen, so poisoning means nothing.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

// So that `models` is written as it would be in a crate of its own.
extern crate self as tightrope;

#[cfg(test)]
#[path = "../tests/faults/mod.rs"]
mod faults;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeExamples;

#[cfg(doctest)]
#[doc = include_str!("../docs/training.md")]
struct TrainingExamples;
