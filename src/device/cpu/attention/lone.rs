//! The products of a panel that has one lane, whose registers lie along the width instead.
//!
//! Generation has so few queries that a lane for each would leave most of a register idle. The order
//! of a score's terms differs from that in the gradients, and so may its last bits.

use pulp::{Simd, WithSimd};

use super::product::Matrix;
use crate::device::cpu::block::ARCH;

/// `results = shares[0] results + shares[1] left right`. With a share of zero, they are not read.
pub(super) fn multiply(results: &mut [f32], left: Matrix, right: &[f32], shares: [f32; 2]) {
    if shares[0] == 0.0 {
        results.fill(0.0);
    } else {
        results.iter_mut().for_each(|result| *result *= shares[0]);
    }
    ARCH.dispatch(Product { results, left, right, scale: shares[1] });
}

struct Product<'a> {
    results: &'a mut [f32],
    left: Matrix<'a>,
    right: &'a [f32],
    scale: f32,
}

/// The sums that are in flight at once, so that none waits for its last addition.
const CHAINS: usize = 4;

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        if self.left.strides[1] == 1 {
            return self.add_dots(simd);
        }
        assert_eq!(self.left.strides[0], 1, "a factor's rows or columns are contiguous");
        let mut done = 0;
        while done < self.results.len() {
            done += match (self.results.len() - done) / S::F32_LANES {
                CHAINS.. => self.add_columns::<S, CHAINS>(simd, done),
                1.. => self.add_columns::<S, 1>(simd, done),
                0 => self.add_columns::<_, 1>(pulp::Scalar, done),
            };
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn add_dots<S: Simd>(&mut self, simd: S) {
        let (right, right_rest) = S::as_simd_f32s(self.right);
        for (n, result) in self.results.iter_mut().enumerate() {
            let row = &self.left.elements[n * self.left.strides[0]..][..self.right.len()];
            let (left, left_rest) = S::as_simd_f32s(row);
            let mut sums = simd.splat_f32s(0.0);
            for (&a, &b) in left.iter().zip(right) {
                sums = simd.mul_add_e_f32s(a, b, sums);
            }
            if !left_rest.is_empty() {
                let [a, b] =
                    [simd.partial_load_f32s(left_rest), simd.partial_load_f32s(right_rest)];
                sums = simd.mul_add_e_f32s(a, b, sums);
            }
            *result += self.scale * simd.reduce_sum_f32s(sums);
        }
    }

    /// Adds to `N` registers of results from `first` on, and returns how many results those are.
    #[inline(always)]
    fn add_columns<S: Simd, const N: usize>(&mut self, simd: S, first: usize) -> usize {
        let (count, mut sums) = (N * S::F32_LANES, [simd.splat_f32s(0.0); N]);
        for (n, &weight) in self.right.iter().enumerate() {
            let column = &self.left.elements[first + n * self.left.strides[1]..][..count];
            for (sum, &part) in sums.iter_mut().zip(S::as_simd_f32s(column).0) {
                *sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), part, *sum);
            }
        }
        let results = S::as_mut_simd_f32s(&mut self.results[first..][..count]).0;
        for (result, sum) in results.iter_mut().zip(sums) {
            *result = simd.mul_add_e_f32s(simd.splat_f32s(self.scale), sum, *result);
        }
        count
    }
}
