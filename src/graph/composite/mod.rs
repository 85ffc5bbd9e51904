//! Composite operators, which keep their names until the planner lowers them.

pub(crate) mod attention;
mod custom;

pub use custom::{CpuLaunch, KernelElement, Named, Shapes};
pub(crate) use custom::{Custom, MAX_CUSTOM_RANK, Port};

/// The composites that a device has kernels for. The planner decomposes the others.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Composites {
    pub attention: Option<Native>,
}

/// What a device's kernel for a composite can take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Native {
    /// The most elements in a row of an operand.
    pub widest_row: usize,
    /// The most points along the reduced axes of one launch.
    pub most_terms: usize,
}
