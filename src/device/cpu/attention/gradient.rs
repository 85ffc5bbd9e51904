//! Both passes of the gradient, which differ in whether the lanes are queries or keys.

use std::ops::Range;

use pulp::Simd;

use super::head::{Head, Side, Upstream};
use super::panel::Panel;
use super::product::{Store, multiply};
use super::sums::Sums;
use super::tile::{Tile, exponentiate};
use super::vector::Vector;

pub(super) struct Gradient<S: Simd, const N: usize> {
    simd: S,
    side: Side,
    /// The queries and the output's gradient, or the keys and the values.
    factors: [Panel<S, N>; 2],
    /// That of the lanes, if they are queries.
    upstream: Upstream<Vector<S, N>>,
    /// Of the queries, or of the keys and the values.
    gradients: Vec<Panel<S, N>>,
}

impl<S: Simd, const N: usize> Gradient<S, N> {
    /// That of each lane's pair with a tile's n-th row.
    #[inline(always)]
    fn upstream(&self, tile: &Tile<S>, n: usize) -> Upstream<Vector<S, N>> {
        if self.side == Side::Queries {
            return self.upstream;
        }
        let Upstream { shift, normaliser, delta } = tile.block.upstream[tile.rows.start + n];
        Upstream {
            shift: Vector::splat(self.simd, shift),
            normaliser: Vector::splat(self.simd, normaliser),
            delta: Vector::splat(self.simd, delta),
        }
    }
}

impl<S: Simd, const N: usize> Sums<S, N> for Gradient<S, N> {
    fn new(simd: S, head: &Head) -> Self {
        let (attention, zero) = (head.attention, Vector::splat(simd, 0.0));
        let panel = |width: usize| Panel::new(simd, width);
        Self {
            simd,
            side: Side::of(attention.pass)[0],
            factors: attention.widths.map(panel),
            upstream: Upstream { shift: zero, normaliser: zero, delta: zero },
            gradients: attention.widths.into_iter().take(attention.results()).map(panel).collect(),
        }
    }

    #[inline(always)]
    fn start(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]) {
        let (side, (first, second)) = (self.side, head.factors(self.side));
        for (panel, input) in self.factors.iter_mut().zip([first].into_iter().chain(second)) {
            panel.load(rows.clone(), staging, |row, to| input.read(side, row, to));
        }
        if side == Side::Queries {
            for (lane, query) in rows.clone().enumerate() {
                let Upstream { shift, normaliser, delta } = head.upstream(query);
                self.upstream.shift.lanes_mut()[lane] = shift;
                self.upstream.normaliser.lanes_mut()[lane] = normaliser;
                self.upstream.delta.lanes_mut()[lane] = delta;
            }
        }
        self.gradients.iter_mut().for_each(Panel::clear);
    }

    #[inline(always)]
    fn add(&mut self, tile: &Tile<S>, [weights, slopes, kept]: [&mut [Vector<S, N>]; 3]) {
        let simd = self.simd;
        tile.score(&self.factors[0], weights);
        for (n, score) in weights.iter_mut().enumerate() {
            *score = *score - self.upstream(tile, n).shift;
        }
        exponentiate(weights);

        // The slopes are first along the weights, and then along the products of queries and keys.
        multiply(simd, slopes, tile.factor(1), &self.factors[1].columns, &Store::Scaled(1.0));
        let (has_dropout, scale) = (tile.draw(kept), Vector::splat(simd, tile.scalars.scale));
        let one = Vector::splat(simd, 1.0);
        for n in 0..weights.len() {
            let Upstream { normaliser, delta, .. } = self.upstream(tile, n);
            let (weight, kept) = (weights[n] * normaliser, if has_dropout { kept[n] } else { one });
            slopes[n] = weight * scale * (slopes[n] * kept - delta);
            weights[n] = weight * kept;
        }
        for (n, (gradient, terms)) in self.gradients.iter_mut().zip([slopes, weights]).enumerate() {
            let factor = tile.factor(n).transposed();
            multiply(simd, &mut gradient.columns, factor, terms, &Store::Onto(one));
        }
    }

    #[inline(always)]
    unsafe fn finish(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]) {
        let side = self.side;
        for (panel, result) in self.gradients.iter_mut().zip(head.results) {
            // SAFETY: passed on to the caller.
            panel.store(rows.clone(), staging, |row, from| unsafe {
                match head.accumulates {
                    true => result.add(side, row, 1.0, from),
                    false => result.write(side, row, from),
                }
            });
        }
    }
}
