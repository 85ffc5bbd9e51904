//! Order: interleave the tiles of neighbouring operations, so that pieces die young.
//!
//! Operations that share cut temporaries form one loop. Each tile gets a *phase* between 0 and 1:
//! how far it is through its largest cut temporary, or the phase of what it waits for if that is
//! later. Running the loop in order of phase takes one piece through all its operations, forward
//! and backward, before the next is made. Phases never precede those of their inputs, so the order
//! is valid whichever operations the loop takes in.

use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{OperationId, Program, ValueId};
use super::sequence::Dependencies;
use super::split::{PieceId, TileId, Tiling};

/// A loop closes after this many operations in a row have stayed out of it.
const LOOKAHEAD: usize = 48;

#[derive(Default)]
pub(super) struct Schedule {
    pub tiles: Vec<TileId>,
    /// For each position, the position at which its loop has ended.
    pub loop_end: Vec<usize>,
}

impl Schedule {
    /// One whole operation after another.
    pub fn plain(tiling: &Tiling) -> Self {
        let count = tiling.tiles.len();
        Self { tiles: (0..count).collect(), loop_end: vec![count; count] }
    }
}

pub(super) fn order(program: &Program, dependencies: &Dependencies, tiling: &Tiling) -> Schedule {
    let mut schedule = Schedule::default();
    let mut done = vec![false; program.operations.len()];
    for seed in 0..done.len() {
        if done[seed] {
            continue;
        }
        let mut scan = Scan {
            program,
            dependencies,
            tiling,
            done: &done,
            phases: FxHashMap::default(),
            finished_at: FxHashMap::default(),
        };
        let members = scan.gather_loop(seed);
        let mut tiles: Vec<(f64, TileId)> = (members.iter())
            .flat_map(|id| scan.phases[id].iter().copied().zip(tiling.tiles_of[*id].clone()))
            .collect();
        tiles.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        schedule.tiles.extend(tiles.iter().map(|&(_, tile)| tile));
        schedule.loop_end.resize(schedule.tiles.len(), schedule.tiles.len());
        for id in members {
            done[id] = true;
        }
    }
    schedule
}

/// The search for one loop's operations.
struct Scan<'a> {
    program: &'a Program,
    dependencies: &'a Dependencies,
    tiling: &'a Tiling,
    done: &'a [bool],
    /// The phase of each tile, for the operations that could run inside the loop.
    phases: FxHashMap<OperationId, Vec<f64>>,
    /// The phase at which each of their pieces is complete.
    finished_at: FxHashMap<PieceId, f64>,
}

impl Scan<'_> {
    fn gather_loop(&mut self, seed: OperationId) -> FxHashSet<OperationId> {
        let mut members = FxHashSet::default();
        let mut streamed: FxHashSet<ValueId> = FxHashSet::default();
        let mut misses = 0;
        for id in (seed..self.done.len()).filter(|&id| !self.done[id]) {
            let operation = &self.program.operations[id];
            let shares = id == seed || operation.inputs().any(|input| streamed.contains(&input));
            if !(self.assign_phases(id) && shares) {
                misses += 1;
                if misses > LOOKAHEAD {
                    break;
                }
                continue;
            }
            misses = 0;
            let mut joining = vec![id];
            while let Some(id) = joining.pop() {
                if !self.done[id] && members.insert(id) {
                    let operation = &self.program.operations[id];
                    joining.extend(self.dependencies.producers(operation));
                    streamed.extend(self.cut_temporaries(id));
                    streamed.extend(Some(operation.result()).filter(|&v| self.tiling.is_cut(v)));
                }
            }
            if streamed.is_empty() {
                break;
            }
        }
        members
    }

    fn cut_temporaries(&self, id: OperationId) -> impl Iterator<Item = ValueId> {
        let operation = &self.program.operations[id];
        (operation.inputs().chain([operation.result()]))
            .filter(|&value| self.program.is_in_arena(value) && self.tiling.is_cut(value))
    }

    /// Gives an operation's tiles their phases, unless it gains nothing from being in the loop.
    fn assign_phases(&mut self, id: OperationId) -> bool {
        let operation = &self.program.operations[id];
        let pending = || self.dependencies.producers(operation).filter(|&p| !self.done[p]);
        if self.dependencies.barriers[id].iter().any(|&barrier| !self.done[barrier])
            || pending().any(|producer| !self.phases.contains_key(&producer))
        {
            return false;
        }

        let len = |value: ValueId| self.program.values[value].len();
        let leader = self.cut_temporaries(id).max_by_key(|&value| len(value));
        let mut finished_at: FxHashMap<PieceId, f64> = FxHashMap::default();
        let mut phases = Vec::new();
        for tile in &self.tiling.tiles[self.tiling.tiles_of[id].clone()] {
            let progress = (tile.pieces.iter().flatten().map(|&piece| &self.tiling.pieces[piece]))
                .find(|piece| Some(piece.value) == leader)
                .map_or(0.0, |piece| piece.elements.start as f64 / len(piece.value) as f64);
            let inputs = tile.reads().filter_map(|piece| self.finished_at.get(&piece).copied());
            let written = finished_at.entry(tile.written()).or_default();
            *written = inputs.fold(written.max(progress), f64::max);
            phases.push(*written);
        }

        let starts = phases.iter().copied().fold(1.0, f64::min);
        let first_finished = finished_at.values().copied().fold(1.0, f64::min);
        let gains_nothing = pending().any(|producer| {
            let ends = self.phases[&producer].iter().copied().fold(0.0, f64::max);
            let input = self.program.operations[producer].result();
            // If all of the result needs all of an input, one of the two is whole: the smaller.
            let holds_more = first_finished >= ends && len(operation.result()) > len(input);
            ends > 0.0 && (starts >= ends || holds_more)
        });
        if !gains_nothing {
            self.phases.insert(id, phases);
            self.finished_at.extend(finished_at);
        }
        !gains_nothing
    }
}
