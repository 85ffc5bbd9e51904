//! What the wgpu and CUDA backends share: the holes in their kernels, and how those are launched.

#[cfg(feature = "cuda")]
pub(super) mod chain;
pub(super) mod custom;
mod dispatch;
mod quads;
mod source;

pub(super) use dispatch::dispatches;
pub(super) use source::{Dialect, source};
