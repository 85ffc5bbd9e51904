//! More operators of the case format.

use tightrope::Tensor;

use super::Operation;

pub fn apply(_operation: &Operation, _values: &[Tensor]) -> Option<Tensor> {
    None
}
