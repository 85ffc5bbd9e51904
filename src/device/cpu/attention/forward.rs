//! The output and the statistics, by an online softmax.

use std::ops::Range;

use pulp::Simd;

use super::head::{Head, LEAST_TOTAL, Side::Queries};
use super::panel::Panel;
use super::product::{Store, multiply};
use super::sums::Sums;
use super::tile::{Tile, exponentiate};
use super::vector::Vector;
use crate::device::cpu::unbiased;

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
    /// Takes in the statistics of the launches for earlier keys. It returns the factor that makes the
    /// sums relative to the new shift, and the earlier keys' part of the new total.
    ///
    /// # Safety
    /// Nothing may write the statistics of these rows meanwhile.
    #[inline(always)]
    unsafe fn merge(&mut self, head: &Head, rows: Range<usize>) -> [Vector<S, N>; 2] {
        let [mut decay, mut earlier] = [Vector::splat(self.simd, 0.0); 2];
        for (lane, row) in rows.enumerate() {
            let mut pair = [0.0; 2];
            // SAFETY: passed on to the caller.
            unsafe { head.results[1].read(Queries, row, &mut pair) };
            let before = if pair[1] == 0.0 { f32::NEG_INFINITY } else { pair[0] };
            let (own, total) = (self.greatest.lanes()[lane], self.total.lanes()[lane]);
            let greatest = own.max(before);
            let [own, before] = [own, before].map(|score| (score - shift(greatest)).exp());
            decay.lanes_mut()[lane] = own;
            earlier.lanes_mut()[lane] = before * pair[1];
            self.greatest.lanes_mut()[lane] = greatest;
            self.total.lanes_mut()[lane] = unbiased::add_one(before * pair[1], own * total, 0);
        }
        [decay, earlier]
    }
}

impl<S: Simd, const N: usize> Sums<S, N> for Forward<S, N> {
    fn new(simd: S, head: &Head) -> Self {
        let [queries, output] = head.attention.widths.map(|width| Panel::new(simd, width));
        let zero = Vector::splat(simd, 0.0);
        Self { simd, queries, greatest: zero, total: zero, output }
    }

    #[inline(always)]
    fn start(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]) {
        let queries = head.factors(Queries).0;
        self.queries.load(rows, staging, |row, to| queries.read(Queries, row, to));
        self.greatest = Vector::splat(self.simd, f32::NEG_INFINITY);
        self.total = Vector::splat(self.simd, 0.0);
        self.output.clear();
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
        let [decay, earlier] = match head.accumulates {
            // SAFETY: passed on to the caller.
            true => unsafe { self.merge(head, rows.clone()) },
            false => [Vector::splat(self.simd, 1.0); 2],
        };
        let divisor = self.total.max(Vector::splat(self.simd, LEAST_TOTAL));
        for column in &mut self.output.columns {
            *column = *column * decay / divisor;
        }
        let shares = earlier / divisor;
        // SAFETY: passed on to the caller.
        unsafe {
            self.output.store(rows.clone(), staging, |row, from| match head.accumulates {
                true => output.add(Queries, row, shares.lanes()[row - rows.start], from),
                false => output.write(Queries, row, from),
            });
            for (lane, row) in rows.enumerate() {
                let pair = [shift(self.greatest.lanes()[lane]), self.total.lanes()[lane]];
                statistics.write(Queries, row, &pair);
            }
        }
    }
}
