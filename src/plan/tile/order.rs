//! Order: interleave the tiles of neighbouring operations, so that pieces die young.
//!
//! Operations that share cut temporaries form one loop. Each tile gets a *phase* between 0 and 1:
//! how far it is through its largest cut temporary, or the phase of what it waits for if that is
//! later. Running the loop in order of phase takes one piece through all its operations, forward
//! and backward, before the next is made. Phases never precede those of their inputs, so the order
//! is valid whichever operations the loop takes in.

use std::fmt::{self, Display};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{TileId, Tiling};
use crate::plan::lower::{Dependencies, OperationId, Program, ValueId};

/// A loop closes after this many operations in a row have stayed out of it.
const LOOKAHEAD: usize = 48;

#[derive(Default)]
pub(in crate::plan) struct Schedule {
    pub tiles: Vec<TileId>,
    /// For each position, the position at which its loop has ended.
    pub loop_end: Vec<usize>,
}

impl Schedule {
    /// One whole operation after another.
    pub fn plain(tiling: &Tiling) -> Self {
        let count = tiling.tile_count();
        Self { tiles: (0..count).collect(), loop_end: vec![count; count] }
    }

    /// A line for each tile, and an empty one between loops.
    pub fn printed(&self, tiling: &Tiling) -> impl Display {
        fmt::from_fn(move |f| {
            for (position, (&tile, &end)) in self.tiles.iter().zip(&self.loop_end).enumerate() {
                let is_last = position + 1 == end && end < self.tiles.len();
                writeln!(f, "{}{}", tiling.describe(tile), if is_last { "\n" } else { "" })?;
            }
            Ok(())
        })
    }
}

pub(in crate::plan) fn order(
    program: &Program,
    dependencies: &Dependencies,
    tiling: &Tiling,
) -> Schedule {
    let mut schedule = Schedule::default();
    let mut scan = Scan {
        program,
        dependencies,
        tiling,
        done: vec![false; program.operations.len()],
        ends: FxHashMap::default(),
        phases: vec![0.0; tiling.tile_count()],
        finished_at: vec![0.0; tiling.pieces.len()],
    };
    for seed in 0..scan.done.len() {
        if scan.done[seed] {
            continue;
        }
        let first = schedule.tiles.len();
        for id in scan.gather_loop(seed) {
            schedule.tiles.extend(tiling.tiles_of[id].clone());
            scan.done[id] = true;
        }
        // Positive floats sort as their bits do.
        schedule.tiles[first..].sort_unstable_by_key(|&tile| (scan.phases[tile].to_bits(), tile));
        schedule.loop_end.resize(schedule.tiles.len(), schedule.tiles.len());
        scan.forget_phases();
    }
    schedule
}

/// The search for each loop's operations.
struct Scan<'a> {
    program: &'a Program,
    dependencies: &'a Dependencies,
    tiling: &'a Tiling,
    done: Vec<bool>,
    /// For each operation that this loop has considered, its last phase if it could run inside.
    ends: FxHashMap<OperationId, Option<f64>>,
    /// The phase of each of their tiles.
    phases: Vec<f64>,
    /// The phase at which each of their pieces is complete, and zero for all others.
    finished_at: Vec<f64>,
}

impl Scan<'_> {
    fn gather_loop(&mut self, seed: OperationId) -> FxHashSet<OperationId> {
        let mut members = FxHashSet::default();
        let mut streamed: FxHashSet<ValueId> = FxHashSet::default();
        let mut misses = 0;
        for id in seed..self.done.len() {
            if self.done[id] {
                continue;
            }
            let operation = &self.program.operations[id];
            let shares = id == seed || operation.inputs().any(|input| streamed.contains(&input));
            if !(shares && self.can_join(id)) {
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
                    streamed.extend(operation.results().filter(|&v| self.tiling.is_cut(v)));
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
        (operation.inputs().chain(operation.results()))
            .filter(|&value| self.program.is_in_arena(value) && self.tiling.is_cut(value))
    }

    fn pending_producers(&self, id: OperationId) -> impl Iterator<Item = OperationId> {
        self.dependencies.producers(&self.program.operations[id]).filter(|&p| !self.done[p])
    }

    /// Considers an operation, after all that it waits for.
    fn can_join(&mut self, id: OperationId) -> bool {
        let mut stack = vec![id];
        while let Some(&id) = stack.last() {
            let is_barred = self.dependencies.barriers[id].iter().any(|&other| !self.done[other])
                || self.pending_producers(id).any(|p| self.ends.get(&p) == Some(&None));
            let unknown = self.pending_producers(id).find(|p| !self.ends.contains_key(p));
            if let Some(producer) = unknown.filter(|_| !is_barred) {
                stack.push(producer);
                continue;
            }
            if !self.ends.contains_key(&id) {
                let end = if is_barred { None } else { self.assign_phases(id) };
                self.ends.insert(id, end);
            }
            stack.pop();
        }
        self.ends[&id].is_some()
    }

    /// Gives an operation's tiles their phases, and returns the last unless it gains nothing from
    /// being in the loop.
    fn assign_phases(&mut self, id: OperationId) -> Option<f64> {
        let (program, tiling) = (self.program, self.tiling);
        let len = |value: ValueId| program.values[value].len();
        let leader = self.cut_temporaries(id).max_by_key(|&value| len(value));
        let (leader_len, tiles) = (leader.map_or(1, len) as f64, tiling.tiles_of[id].clone());
        for tile in tiles.clone() {
            let progress = (tiling.touches(tile).iter().map(|&piece| &tiling.pieces[piece]))
                .find(|piece| Some(piece.value) == leader)
                .map_or(0.0, |piece| piece.elements.start as f64 / leader_len);
            let awaited = tiling.touches(tile).iter().map(|&piece| self.finished_at[piece]);
            self.phases[tile] = awaited.fold(progress, f64::max);
            tiling
                .writes(tile)
                .iter()
                .for_each(|&piece| self.finished_at[piece] = self.phases[tile]);
        }

        tiling.clear_just_in_time(id, &mut self.phases);

        let (operation, phases) = (&program.operations[id], &self.phases[tiles]);
        let starts = phases.iter().copied().fold(1.0, f64::min);
        let written = &self.finished_at[tiling.pieces_of[operation.result()].clone()];
        let first_finished = written.iter().copied().fold(1.0, f64::min);
        let gains_nothing = self.pending_producers(id).any(|producer| {
            let ends = self.ends[&producer].expect("it can run inside the loop");
            let input = program.operations[producer].result();
            // If all of the result needs all of an input, one of the two is whole: the smaller.
            let holds_more = first_finished >= ends && len(operation.result()) > len(input);
            ends > 0.0 && (starts >= ends || holds_more)
        });
        (!gains_nothing).then(|| phases.iter().copied().fold(0.0, f64::max))
    }

    fn forget_phases(&mut self) {
        for id in std::mem::take(&mut self.ends).into_keys() {
            for result in self.program.operations[id].results() {
                self.finished_at[self.tiling.pieces_of[result].clone()].fill(0.0);
            }
        }
    }
}
