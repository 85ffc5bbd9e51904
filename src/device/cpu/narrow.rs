//! Loads and stores of 16-bit floats, which are `f32` in registers.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::block::vectorised;
use super::blocking::Span;
use super::math;
use super::memory::Words;
use super::strided::Spacing;
use crate::graph::DType;

/// A binding whose elements are 16-bit floats.
#[derive(Clone, Copy)]
pub(super) struct Narrow<'a> {
    pub memory: Words<'a>,
    pub dtype: DType,
}

impl Narrow<'_> {
    /// # Safety
    /// Nothing may write this element meanwhile.
    #[inline]
    pub unsafe fn get(self, address: i32) -> u32 {
        // SAFETY: passed on to the caller.
        self.dtype.decode(unsafe { self.memory.bytes(2 * address as usize, 2) })
    }

    /// # Safety
    /// Nothing else may touch this element meanwhile.
    #[inline]
    pub unsafe fn set(self, address: i32, word: u32) {
        // SAFETY: passed on to the caller.
        self.dtype.encode(word, unsafe { self.memory.bytes_mut(2 * address as usize, 2) });
    }

    /// # Safety
    /// Nothing may write the block's elements meanwhile.
    pub unsafe fn load(self, first: i32, spacing: Spacing, span: Span, words: &mut [u32]) {
        for (start, row) in spacing.rows(first).zip(words.chunks_mut(spacing.joined(span).width)) {
            // SAFETY: passed on to the caller.
            unsafe { self.load_row(start, spacing.step, row) };
        }
    }

    /// # Safety
    /// Nothing else may touch the block's elements meanwhile.
    pub unsafe fn store(self, first: i32, spacing: Spacing, span: Span, words: &[u32]) {
        for (start, row) in spacing.rows(first).zip(words.chunks(spacing.joined(span).width)) {
            // SAFETY: passed on to the caller.
            unsafe { self.store_row(start, spacing.step, row) };
        }
    }

    /// Fills `words` from the elements at `first`, `first + step`, and so on.
    ///
    /// # Safety
    /// Nothing may write those meanwhile.
    pub unsafe fn load_row(self, first: i32, step: i32, words: &mut [u32]) {
        if step != 1 {
            let lanes = words.iter_mut().zip(0i32..);
            // SAFETY: passed on to the caller.
            return lanes.for_each(|(word, lane)| *word = unsafe { self.get(first + step * lane) });
        }
        // SAFETY: passed on to the caller.
        let bytes = unsafe { self.memory.bytes(2 * first as usize, 2 * words.len()) };
        let halves: &[u16] = bytemuck::cast_slice(bytes);
        if self.dtype == DType::F16 {
            return halves
                .reinterpret_cast::<f16>()
                .convert_to_f32_slice(bytemuck::cast_slice_mut(words));
        }
        vectorised!(for (word, &half) in words.iter_mut().zip(halves) {
            *word = u32::from(half) << 16;
        });
    }

    /// Rounds `words` into the elements at `first`, `first + step`, and so on.
    ///
    /// # Safety
    /// Nothing else may touch those meanwhile.
    pub unsafe fn store_row(self, first: i32, step: i32, words: &[u32]) {
        if step != 1 {
            let lanes = words.iter().zip(0i32..);
            // SAFETY: passed on to the caller.
            return lanes.for_each(|(&word, lane)| unsafe { self.set(first + step * lane, word) });
        }
        // SAFETY: passed on to the caller.
        let bytes = unsafe { self.memory.bytes_mut(2 * first as usize, 2 * words.len()) };
        let halves: &mut [u16] = bytemuck::cast_slice_mut(bytes);
        if self.dtype == DType::F16 {
            return halves
                .reinterpret_cast_mut::<f16>()
                .convert_from_f32_slice(bytemuck::cast_slice(words));
        }
        vectorised!(for (half, &word) in halves.iter_mut().zip(words) {
            *half = (math::to_bf16(f32::from_bits(word)).to_bits() >> 16) as u16;
        });
    }
}
