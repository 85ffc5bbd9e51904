//! How each piece is made in a schedule: what eviction needs to know to make it again.

use super::order::Schedule;
use super::program::Program;
use super::sequence::overwritten_values;
use super::split::{PieceId, TileId, Tiling};
use crate::graph::{Products, Profile};

#[derive(Clone)]
pub(super) struct Recipe {
    /// The tiles that write the piece, in order.
    pub tiles: Vec<TileId>,
    /// The arena pieces that those read.
    pub inputs: Vec<PieceId>,
    pub seconds: f64,
    /// The last position before which it can be made: an update there overwrites an ancestor.
    pub expires: usize,
    /// The positions that read it, last first.
    pub uses: Vec<usize>,
}

/// A program that is split and ordered, and ready to be fitted into any amount of memory.
pub(super) struct Lineage {
    pub tiling: Tiling,
    pub schedule: Schedule,
    pub recipes: Vec<Recipe>,
    pub in_arena: Vec<bool>,
    /// The time at which each position starts without recomputation, then the total.
    pub clock: Vec<f64>,
    /// For each position, whether it belongs to the backward pass or the update.
    pub is_backward: Vec<bool>,
    pub position_of: Vec<usize>,
    pub products: Products,
    /// The elements in the largest piece that passes through the arena.
    pub largest_piece: usize,
    /// The time to fetch each streamed source, and to store each streamed result, once.
    streaming_seconds: f64,
}

impl Lineage {
    pub fn new(program: &Program, tiling: Tiling, schedule: Schedule, profile: &Profile) -> Self {
        let in_arena: Vec<bool> =
            tiling.pieces.iter().map(|piece| program.is_in_arena(piece.value)).collect();
        let blank = Recipe {
            tiles: Vec::new(),
            inputs: Vec::new(),
            seconds: 0.0,
            expires: usize::MAX,
            uses: Vec::new(),
        };
        let mut recipes = vec![blank; tiling.pieces.len()];

        let overwritten = overwritten_values(program);
        for (position, &id) in schedule.tiles.iter().enumerate().rev() {
            let tile = &tiling.tiles[id];
            let value = tiling.pieces[tile.written()].value;
            if let Some(&old) = overwritten.get(&value) {
                let page = tile.written() - tiling.pieces_of[value].start;
                recipes[tiling.pieces_of[old].start + page].expires = position;
            }
            for piece in tile.reads() {
                recipes[piece].uses.push(position);
            }
        }

        let (mut clock, mut is_backward) = (vec![0.0], Vec::new());
        let mut position_of = vec![0; tiling.tiles.len()];
        for (position, &id) in schedule.tiles.iter().enumerate() {
            let tile = &tiling.tiles[id];
            let seconds = tile.seconds(&program.operations[tile.operation], &profile.costs);
            clock.push(clock[position] + seconds);
            position_of[id] = position;
            let value = tiling.pieces[tile.written()].value;
            is_backward.push(
                program.first_backward.is_some_and(|first| program.values[value].origin >= first),
            );
            let expires = tile.reads().map(|piece| recipes[piece].expires).min();
            let recipe = &mut recipes[tile.written()];
            recipe.tiles.push(id);
            recipe.seconds += seconds;
            if program.is_temporary(value) {
                recipe.inputs.extend(tile.reads().filter(|&piece| in_arena[piece]));
                recipe.expires = recipe.expires.min(expires.unwrap_or(usize::MAX));
            }
        }
        for recipe in &mut recipes {
            recipe.inputs.sort_unstable();
            recipe.inputs.dedup();
        }
        let (mut largest_piece, mut streaming_seconds) = (0, 0.0);
        for (piece, recipe) in tiling.pieces.iter().zip(&recipes) {
            let is_used = !(recipe.tiles.is_empty() && recipe.uses.is_empty());
            if is_used && program.is_in_arena(piece.value) {
                largest_piece = largest_piece.max(piece.elements.len());
            }
            if let Some(tier) =
                profile.tier.filter(|_| is_used && program.values[piece.value].streamed)
            {
                streaming_seconds += tier.seconds(piece.bytes(), recipe.tiles.is_empty());
            }
        }
        Self {
            tiling,
            schedule,
            recipes,
            in_arena,
            clock,
            is_backward,
            position_of,
            products: profile.products,
            largest_piece,
            streaming_seconds,
        }
    }

    pub fn tile_seconds(&self, tile: TileId) -> f64 {
        self.clock[self.position_of[tile] + 1] - self.clock[self.position_of[tile]]
    }

    /// The time of the step with room to spare.
    pub fn least_seconds(&self) -> f64 {
        self.seconds() + self.streaming_seconds
    }

    /// The time of the step's kernels without recomputation.
    pub fn seconds(&self) -> f64 {
        self.clock[self.clock.len() - 1]
    }
}
