//! Rows of the side that has results, transposed so that each has a lane of its own.

use std::ops::Range;

use pulp::Simd;

use super::vector::Vector;

/// A vector for each column.
pub(super) struct Panel<S: Simd, const N: usize> {
    pub columns: Vec<Vector<S, N>>,
}

impl<S: Simd, const N: usize> Panel<S, N> {
    const LANES: usize = Vector::<S, N>::LANES;

    pub fn new(simd: S, width: usize) -> Self {
        Self { columns: vec![Vector::splat(simd, 0.0); width] }
    }

    pub fn clear(&mut self) {
        Vector::flatten(&mut self.columns).fill(0.0);
    }

    /// Has `read` fill each of the rows, by way of `line`. Spare lanes are zero.
    pub fn load(&mut self, rows: Range<usize>, line: &mut [f32], read: impl Fn(usize, &mut [f32])) {
        if rows.len() < Self::LANES {
            self.clear();
        }
        let line = &mut line[..self.columns.len()];
        for (lane, row) in (0..Self::LANES).zip(rows) {
            read(row, line);
            for (column, &element) in self.columns.iter_mut().zip(&*line) {
                column.lanes_mut()[lane] = element;
            }
        }
    }

    /// Hands each of the rows to `write`, by way of `line`.
    pub fn store(&self, rows: Range<usize>, line: &mut [f32], write: impl Fn(usize, &[f32])) {
        let line = &mut line[..self.columns.len()];
        for (lane, row) in (0..Self::LANES).zip(rows) {
            for (element, column) in line.iter_mut().zip(&self.columns) {
                *element = column.lanes()[lane];
            }
            write(row, line);
        }
    }
}
