//! Rewrite: passes from a graph to a graph with the same values.

mod legalize;
mod simplify;

pub(super) use legalize::legalize;
pub(crate) use simplify::{CHECK_PASSED, Check};
pub(super) use simplify::{Simplified, simplify, wide_products};
