//! Reverse-mode differentiation.

pub(super) mod derivative;
pub(super) mod grad;
pub(super) mod inverse;
