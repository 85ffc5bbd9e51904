//! Loops with a carried state, and what is built on them.

mod cells;
mod ctc;
mod scan;

pub use cells::Recurrence;
pub use ctc::Ctc;
pub use scan::{Scan, scan};

use crate::graph::DType;
use crate::tensor::Tensor;

impl Tensor {
    /// These lengths as a vector, in a step that fails unless they are all from zero to `most`.
    #[track_caller]
    fn checked_lengths(&self, operator: &str, role: &str, batch: &[usize], most: usize) -> Self {
        self.expect_dtype(operator, role, DType::I32);
        let (shape, count) = (self.shape(), batch.iter().product::<usize>());
        let fits = shape == batch || (batch.is_empty() && shape == [1]);
        assert!(fits, "{operator}: the {role} must be {batch:?}, not {shape:?}");
        let message = format!("{operator}: the {role} must be from 0 to {most}");
        let most = i32::try_from(most).unwrap_or(i32::MAX);
        self.ensure(&(self.ge(0) & self.le(most)), &message).reshape([count])
    }

    /// For a vector of lengths, whether each of `steps` comes before each: `[steps, batch, 1]`.
    #[track_caller]
    fn running(&self, steps: usize) -> Self {
        Self::positions(self.device(), &[steps, 1, 1]).lt(self.unsqueeze(1)).stored()
    }
}
