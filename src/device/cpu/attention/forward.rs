//! The output and the statistics, by an online softmax.

use std::ops::{Div, Mul, Range};

use pulp::Simd;

use super::head::{Head, LEAST_TOTAL, Side::Queries};
use super::panel::Panel;
use super::product::{Store, multiply};
use super::sums::Sums;
use super::tile::{Tile, exponentiate};
use super::vector::Vector;

pub(super) struct Forward<S: Simd, const N: usize> {
    simd: S,
    queries: Panel<S, N>,
    /// The greatest score so far, to whose [`shift`] the sums below are relative.
    greatest: Vector<S, N>,
    total: Vector<S, N>,
    /// Not yet divided by the total.
    output: Panel<S, N>,
}

#[inline(always)]
fn shift(greatest: f32) -> f32 {
    if greatest.is_infinite() { 0.0 } else { greatest }
}

impl<S: Simd, const N: usize> Forward<S, N> {
    /// Combines each column of the output with the divisor that makes weights of exponentials.
    #[inline(always)]
    fn rescale(&mut self, by: impl Fn(Vector<S, N>, Vector<S, N>) -> Vector<S, N>) {
        let divisor = self.total.max(Vector::splat(self.simd, LEAST_TOTAL));
        for column in &mut self.output.columns {
            *column = by(*column, divisor);
        }
    }
}

impl<S: Simd, const N: usize> Sums<S, N> for Forward<S, N> {
    fn new(simd: S, head: &Head) -> Self {
        let [queries, output] = head.attention.widths.map(|width| Panel::new(simd, width));
        let zero = Vector::splat(simd, 0.0);
        Self { simd, queries, greatest: zero, total: zero, output }
    }

    #[inline(always)]
    unsafe fn start(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]) {
        let (queries, [output, statistics]) = (head.factors(Queries).0, head.results);
        self.queries.load(rows.clone(), staging, |row, to| queries.read(Queries, row, to));
        self.greatest = Vector::splat(self.simd, f32::NEG_INFINITY);
        self.total = Vector::splat(self.simd, 0.0);
        if !head.accumulates {
            return self.output.clear();
        }
        // Go on from where the launch for the earlier keys left off.
        for (lane, row) in rows.clone().enumerate() {
            let mut pair = [0.0; 2];
            // SAFETY: passed on to the caller.
            unsafe { statistics.read(Queries, row, &mut pair) };
            if pair[1] != 0.0 {
                [self.greatest.lanes_mut()[lane], self.total.lanes_mut()[lane]] = pair;
            }
        }
        // SAFETY: passed on to the caller.
        self.output.load(rows, staging, |row, to| unsafe { output.read(Queries, row, to) });
        self.rescale(Vector::mul);
    }

    #[inline(always)]
    fn add(&mut self, tile: &Tile<S>, [scores, kept, _]: [&mut [Vector<S, N>]; 3]) {
        tile.score(&self.queries, scores);
        let before = self.greatest;
        let mut greatest = before;
        for &score in &*scores {
            greatest = greatest.max(score);
        }
        let mut shifts = greatest;
        for x in shifts.lanes_mut() {
            *x = shift(*x);
        }
        for score in &mut *scores {
            *score = *score - shifts;
        }
        let mut decay = [before - shifts];
        exponentiate(&mut decay);
        exponentiate(scores);

        let mut total = Vector::splat(self.simd, 0.0);
        for &exponential in &*scores {
            total = total + exponential;
        }
        (self.greatest, self.total) = (greatest, self.total.mul_add(decay[0], total));
        if tile.draw(kept) {
            for (exponential, &kept) in scores.iter_mut().zip(&*kept) {
                *exponential = *exponential * kept;
            }
        }
        let values = tile.factor(1).transposed();
        multiply(self.simd, &mut self.output.columns, values, scores, &Store::Onto(decay[0]));
    }

    #[inline(always)]
    unsafe fn finish(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]) {
        let [output, statistics] = head.results;
        self.rescale(Vector::div);
        // SAFETY: passed on to the caller.
        unsafe {
            self.output.store(rows.clone(), staging, |row, from| output.write(Queries, row, from));
            for (lane, row) in rows.enumerate() {
                let pair = [shift(self.greatest.lanes()[lane]), self.total.lanes()[lane]];
                statistics.write(Queries, row, &pair);
            }
        }
    }
}
