//! How each piece is made in a schedule: what eviction needs to know to make it again.

use super::order::Schedule;
use super::program::Program;
use super::sequence::overwritten_values;
use super::split::{PieceId, TileId, Tiling};
use crate::graph::Costs;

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
}

impl Lineage {
    pub fn new(program: &Program, tiling: Tiling, schedule: Schedule, costs: &Costs) -> Self {
        let in_arena: Vec<bool> =
            tiling.pieces.iter().map(|piece| program.is_temporary(piece.value)).collect();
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

        let mut clock = vec![0.0];
        for (position, &id) in schedule.tiles.iter().enumerate() {
            let tile = &tiling.tiles[id];
            let seconds = tile.seconds(&program.operations[tile.operation], costs);
            clock.push(clock[position] + seconds);
            let expires = tile.reads().map(|piece| recipes[piece].expires).min();
            let recipe = &mut recipes[tile.written()];
            recipe.tiles.push(id);
            recipe.seconds += seconds;
            if in_arena[tile.written()] {
                recipe.inputs.extend(tile.reads().filter(|&piece| in_arena[piece]));
                recipe.expires = recipe.expires.min(expires.unwrap_or(usize::MAX));
            }
        }
        for recipe in &mut recipes {
            recipe.inputs.sort_unstable();
            recipe.inputs.dedup();
        }
        Self { tiling, schedule, recipes, in_arena, clock }
    }

    /// The time of the step without recomputation.
    pub fn seconds(&self) -> f64 {
        self.clock[self.clock.len() - 1]
    }
}
