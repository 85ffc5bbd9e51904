//! Operators that keep their names in the graph.

pub(super) mod attention;
pub(super) mod conv;
pub(crate) mod custom;
pub(super) mod loss;
pub(super) mod norm;
