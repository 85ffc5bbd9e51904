//! A block's sums over one stretch of a long depth, kept apart from the results that dwarf their terms.

use super::block::Strided;
use crate::device::cpu::unbiased;

pub(super) struct Subtotals {
    sums: Vec<f32>,
    /// The side along which they and the results are contiguous, and its length.
    along: usize,
    width: usize,
}

impl Subtotals {
    pub fn new(sides: [usize; 2], along: usize) -> Self {
        Self { sums: vec![0.0; sides[0] * sides[1]], along, width: sides[along] }
    }

    pub fn matrix(&mut self) -> Strided {
        let mut strides = [self.width as isize; 2];
        strides[self.along] = 1;
        (self.sums.as_mut_ptr(), strides)
    }

    /// Adds them to the results, or else replaces those.
    ///
    /// # Safety
    /// The results must have the same sides, be contiguous along the same one, and be free of races.
    pub unsafe fn hand_over(&self, (first, strides): Strided, adds: bool) {
        for (line, sums) in (0..).zip(self.sums.chunks(self.width)) {
            // SAFETY: passed on to the caller.
            let results = unsafe {
                let start = first.offset(line * strides[1 - self.along]);
                std::slice::from_raw_parts_mut(start, self.width)
            };
            if adds { unbiased::add_each(results, sums, 0) } else { results.copy_from_slice(sums) }
        }
    }
}
