//! Additions to a running sum that has no room for a subtotal.
//!
//! Once a sum dwarfs its terms, equal ones all round the same way, and the error grows with their
//! count. Noise of one unit in the last place rounds each up or down in proportion, so the errors
//! cancel. The noise is a hash, so the bits are the same on every run. `math.wgsl` and `math.cu` do
//! the same.

use super::block::vectorised;
use super::math;

/// How many times a term a sum has to be for its rounding to matter.
const DWARFS: f32 = 1024.0;

/// Whether the sum is finite, dwarfs the term, and cannot hold all of it.
#[inline(always)]
fn needs_noise(sum: f32, term: f32) -> bool {
    (term.abs() * DWARFS < sum.abs()) & ((term - ((sum + term) - sum)).abs() > 0.0)
}

/// `turn` tells apart the terms that leave a sum as it was.
#[inline(always)]
pub(super) fn add(sum: f32, term: f32, turn: u32) -> f32 {
    let key = turn.wrapping_mul(0x9e37_79b9).wrapping_add(term.to_bits());
    let unit = f32::from_bits(sum.to_bits() & f32::INFINITY.to_bits()) * f32::EPSILON;
    let noise = (math::uniform(math::mix(sum.to_bits(), key)) - 0.5) * unit;
    sum + if needs_noise(sum, term) { term + noise } else { term }
}

/// [`add`], for one sum at a time. The branch keeps the hash off the usual path.
#[inline(always)]
pub(super) fn add_one(sum: f32, term: f32, turn: u32) -> f32 {
    if needs_noise(sum, term) { add(sum, term, turn) } else { sum + term }
}

/// Adds each term to its sum.
pub(super) fn add_each(sums: &mut [f32], terms: &[f32], turn: u32) {
    /// Few enough that most such runs need no noise.
    const RUN: usize = 32;
    vectorised!({
        let (whole, rest) = terms.as_chunks::<RUN>();
        let (runs, last) = sums[..terms.len()].as_chunks_mut::<RUN>();
        for (sums, terms) in runs.iter_mut().zip(whole) {
            add_run(sums, terms, turn);
        }
        add_run(last, rest, turn);
    });
}

#[inline(always)]
fn add_run(sums: &mut [f32], terms: &[f32], turn: u32) {
    let mut is_plain = true;
    for (&sum, &term) in sums.iter().zip(terms) {
        is_plain &= !needs_noise(sum, term);
    }
    if is_plain {
        for (sum, &term) in sums.iter_mut().zip(terms) {
            *sum += term;
        }
    } else {
        for (sum, &term) in sums.iter_mut().zip(terms) {
            *sum = add(*sum, term, turn);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn terms_below_the_last_place_still_count() {
        let start = (1 << 25) as f32;
        let sum = (0..1_000_000).fold(start, |sum, turn| super::add_one(sum, 1.0, turn));
        assert!((sum - start - 1e6).abs() < 1e4, "{sum}");
    }
}
