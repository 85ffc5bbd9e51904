//! The one product that all passes use: a matrix of scalars times a column of vectors.
//!
//! The scalars are broadcast from where they lie, so they need no packing, and any width will do.
//! Each lane adds its terms in order, whichever factor they come from. So a score has the same bits
//! whether the lanes are queries or keys.

use std::ops::Range;

use pulp::Simd;

use super::lone;
use super::vector::{Vector, vectorised};

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub elements: &'a [f32],
    /// The rows and the columns.
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl Matrix<'_> {
    pub fn transposed(self) -> Self {
        let swapped = |[down, across]: [usize; 2]| [across, down];
        Self { shape: swapped(self.shape), strides: swapped(self.strides), ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        let elements = &self.elements[rows.start * self.strides[0]..];
        Self { elements, shape: [rows.len(), self.shape[1]], ..self }
    }

    fn is_inside(&self) -> bool {
        let last = |side: usize| (self.shape[side] - 1) * self.strides[side];
        self.shape.contains(&0) || last(0) + last(1) < self.elements.len()
    }
}

/// What becomes of a product's sums.
#[derive(Clone, Copy)]
pub(super) enum Store<S: Simd, const N: usize> {
    /// They replace the results, times this.
    Scaled(f32),
    /// They are added to the results times this.
    Onto(Vector<S, N>),
}

#[inline(never)]
pub(super) fn multiply<S: Simd, const N: usize>(
    simd: S,
    results: &mut [Vector<S, N>],
    left: Matrix,
    right: &[Vector<S, N>],
    store: &Store<S, N>,
) {
    assert!(left.is_inside() && left.shape == [results.len(), right.len()]);
    if Vector::<S, N>::LANES == 1 {
        let shares = match store {
            Store::Scaled(scale) => [0.0, *scale],
            Store::Onto(factor) => [factor.lanes()[0], 1.0],
        };
        return lone::multiply(Vector::flatten(results), left, Vector::all_lanes(right), shares);
    }
    vectorised(
        simd,
        #[inline(always)]
        move || {
            let mut done = 0;
            while done < results.len() {
                let (results, strides) = (&mut results[done..], left.strides);
                let first = left.elements.as_ptr().wrapping_add(done * strides[0]);
                // The tallest tile whose sums stay in registers, but a short one waits for its own
                // additions, so eight rows are not cut into six and two.
                // SAFETY: no tile has more rows than are left of the matrix, which is in its slice.
                done += unsafe {
                    match results.len() {
                        8.. if 8 * N <= S::REGISTER_COUNT / 2 => {
                            tile::<S, N, 8>(simd, results, first, strides, right, store)
                        }
                        6 | 7 | 9.. => tile::<S, N, 6>(simd, results, first, strides, right, store),
                        4.. => tile::<S, N, 4>(simd, results, first, strides, right, store),
                        2.. => tile::<S, N, 2>(simd, results, first, strides, right, store),
                        _ => tile::<S, N, 1>(simd, results, first, strides, right, store),
                    }
                };
            }
        },
    );
}

/// Computes the first `ROWS` results, and returns that number.
///
/// # Safety
/// As many rows must be readable from `left` on, each with an element for every vector of `right`.
#[inline(always)]
unsafe fn tile<S: Simd, const N: usize, const ROWS: usize>(
    simd: S,
    results: &mut [Vector<S, N>],
    mut left: *const f32,
    [down, across]: [usize; 2],
    right: &[Vector<S, N>],
    store: &Store<S, N>,
) -> usize {
    let mut sums = [Vector::splat(simd, 0.0); ROWS];
    for &vector in right {
        let mut element = left;
        for sum in &mut sums {
            // SAFETY: passed on to the caller.
            *sum = Vector::splat(simd, unsafe { element.read() }).mul_add(vector, *sum);
            element = element.wrapping_add(down);
        }
        left = left.wrapping_add(across);
    }
    let results = &mut results[..ROWS];
    match *store {
        Store::Scaled(scale) => {
            for row in 0..ROWS {
                results[row] = sums[row] * Vector::splat(simd, scale);
            }
        }
        Store::Onto(factor) => {
            for row in 0..ROWS {
                results[row] = results[row].mul_add(factor, sums[row]);
            }
        }
    }
    ROWS
}
