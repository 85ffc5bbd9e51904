//! Which piece goes, and how: the one that costs least time for each byte and each second away.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::Walk;
use crate::plan::lower::Storage;
use crate::plan::tile::PieceId;

/// How many missing ancestors are priced before a piece is taken to be as dear as the whole step.
const MAX_PRICED_ANCESTORS: usize = 256;

/// How a piece comes back.
#[derive(Clone, Copy)]
pub(super) enum Way {
    Offload,
    /// By running its tiles again before this position.
    Recompute(usize),
}

impl Walk<'_> {
    /// Lists a piece among the candidates, at a price that it cannot be below.
    pub(super) fn offer(&mut self, piece: PieceId, next: usize) {
        let recomputing = self.liveness.recipes[piece].seconds;
        if let Some((seconds, _)) = self.cheaper_way(piece, next, |_| recomputing) {
            self.list(piece, self.score(piece, seconds, next));
        }
    }

    fn list(&mut self, piece: PieceId, score: u64) {
        self.pieces[piece].offers += 1;
        self.candidates.push(Reverse((score, piece, self.pieces[piece].offers)));
        if self.candidates.len() > self.most_candidates {
            self.candidates.retain(|&Reverse((_, piece, offer))| {
                self.pieces[piece].offers == offer && self.pieces[piece].slot.is_some()
            });
            self.most_candidates = 2 * self.candidates.len() + 64;
        }
    }

    /// Positive floats sort as their bits do.
    fn score(&self, piece: PieceId, seconds: f64, next: usize) -> u64 {
        let absence = self.liveness.clock[next] - self.liveness.clock[self.now];
        (seconds / (self.bytes(piece) as f64 * absence)).to_bits()
    }

    pub(super) fn cheapest_victim(&mut self) -> Option<(PieceId, Way)> {
        loop {
            // A piece that is passed over here is offered again after its next use.
            let Reverse((offered, piece, offer)) = self.candidates.pop()?;
            let state = &self.pieces[piece];
            let is_current = offer == state.offers && state.slot.is_some() && !state.busy;
            let Some(next) = self.next_need(piece).filter(|_| is_current) else { continue };
            let Some((seconds, way)) =
                self.cheaper_way(piece, next, |walk| walk.price(piece, next))
            else {
                continue;
            };
            let score = self.score(piece, seconds, next);
            if score <= offered {
                return Some((piece, way));
            }
            self.list(piece, score);
        }
    }

    fn cheaper_way(
        &mut self,
        piece: PieceId,
        next: usize,
        recomputing: impl FnOnce(&mut Self) -> f64,
    ) -> Option<(f64, Way)> {
        let (bytes, in_tier) = (self.bytes(piece), self.pieces[piece].in_tier);
        // In the tier, half an update would overwrite what its other half has yet to read.
        let storage = self.program.values[self.liveness.tiling.pieces[piece].value].storage;
        if self.pieces[piece].unwritten > 0 && matches!(storage, Storage::Updated(_)) {
            return None;
        }
        let offload = self.tier.filter(|_| self.can_offload(piece)).map(|tier| {
            let storing = if in_tier { 0.0 } else { tier.seconds(bytes, false) };
            (storing + tier.seconds(bytes, true), Way::Offload)
        });
        let recompute = (!in_tier && self.can_recompute(piece, next))
            .then(|| (recomputing(self), Way::Recompute(next)));
        offload.into_iter().chain(recompute).min_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// The time to make a piece at `position`, with the ancestors that will be missing then.
    fn price(&mut self, piece: PieceId, position: usize) -> f64 {
        self.pricings += 1;
        let mut seconds = 0.0;
        let mut missing = SmallVec::<[PieceId; 16]>::from_slice(&[piece]);
        for _ in 0..MAX_PRICED_ANCESTORS {
            let Some(piece) = missing.pop() else { return seconds };
            self.effort.spend(1);
            if let Some(tier) = self.tier.filter(|_| self.pieces[piece].in_tier) {
                seconds += tier.seconds(self.bytes(piece), true);
                continue;
            }
            let recipe = &self.liveness.recipes[piece];
            seconds += recipe.seconds;
            for &input in &recipe.inputs {
                let state = &mut self.pieces[input];
                let present = state.slot.is_some()
                    || state.returning
                    || state.next_use().is_some_and(|at| at <= position);
                if !present && state.last_priced != self.pricings {
                    state.last_priced = self.pricings;
                    missing.push(input);
                }
            }
        }
        self.liveness.seconds()
    }
}
