//! The pairs of a panel's lanes and a block's rows. All passes get their scores here.

use std::ops::Range;

use pulp::Simd;

use super::block::Block;
use super::head::Head;
use super::mask;
use super::panel::Panel;
use super::product::{Matrix, Store, multiply};
use super::vector::Vector;
use super::visibility::Places;
use crate::device::cpu::math;

#[derive(Clone, Copy)]
pub(super) struct Scalars {
    pub scale: f32,
    pub dropout: Option<Dropout>,
}

#[derive(Clone, Copy)]
pub(super) struct Dropout {
    pub p: f32,
    pub boost: f32,
    pub key: [u32; 2],
}

pub(super) struct Tile<'a, S: Simd> {
    pub simd: S,
    pub head: &'a Head<'a>,
    pub scalars: Scalars,
    pub lanes: &'a Places,
    pub block: &'a Block<'a>,
    /// Counted from the block's first.
    pub rows: Range<usize>,
    /// An element for each score, if there is a mask.
    pub mask: &'a [f32],
}

impl<S: Simd> Tile<'_, S> {
    /// The rows of the block's n-th factor.
    pub fn factor(&self, n: usize) -> Matrix<'_> {
        self.block.factors[n].rows(self.rows.clone())
    }

    #[inline(always)]
    pub fn score<const N: usize>(&self, panel: &Panel<S, N>, scores: &mut [Vector<S, N>]) {
        let scaled = Store::Scaled(self.scalars.scale);
        multiply(self.simd, scores, self.factor(0), &panel.columns, &scaled);
        let (scores, lanes) = (Vector::flatten(scores), Vector::<S, N>::LANES);
        mask::apply(self.head.attention.mask, self.mask, scores);
        self.lanes.hide(self.head, self.block.places, self.rows.clone(), lanes, scores);
    }

    /// Fills in dropout's factor on each weight, and says whether there is dropout.
    #[inline(always)]
    pub fn draw<const N: usize>(&self, kept: &mut [Vector<S, N>]) -> bool {
        let Some(Dropout { p, boost, key }) = self.scalars.dropout else { return false };
        let (kept, lanes) = (Vector::flatten(kept), Vector::<S, N>::LANES);
        let words: &mut [u32] = bytemuck::cast_slice_mut(kept);
        let firsts = &self.block.places.positions[self.rows.clone()];
        for (words, first) in words.chunks_exact_mut(lanes).zip(firsts) {
            for (word, &part) in words.iter_mut().zip(&self.lanes.positions[..lanes]) {
                *word = first.wrapping_add(part).cast_unsigned();
            }
        }
        for word in words {
            let draw = math::uniform(math::mix(math::mix(*word, key[0]), key[1]));
            *word = if draw < p { 0 } else { boost.to_bits() };
        }
        true
    }
}

#[inline(always)]
pub(super) fn exponentiate<S: Simd, const N: usize>(vectors: &mut [Vector<S, N>]) {
    let is_fused = cfg!(not(target_family = "wasm")) && !S::IS_SCALAR;
    for x in Vector::flatten(vectors) {
        *x = if is_fused { math::exp::<true>(*x) } else { math::exp::<false>(*x) };
    }
}
