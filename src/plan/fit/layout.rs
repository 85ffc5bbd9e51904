//! One way to run a program, with an address for everything.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::assign::{Assignment, assign};
use super::residency::{resident_bytes, streamed_bytes};
use super::timeline::{Slot, Timeline};
use crate::graph::{Limits, NodeId};
use crate::plan::lower::Program;
use crate::plan::tile::{Liveness, PieceId};

pub(in crate::plan) struct Layout {
    pub program: Rc<Program>,
    pub liveness: Rc<Liveness>,
    pub timeline: Timeline,
    pub arena: Assignment,
    pub spills: Spills,
    /// With transfers hidden behind kernels where they can be.
    pub seconds: f64,
    /// Whether more memory would have changed nothing.
    pub unconstrained: bool,
    /// If it does without the tier because of the cap, what it would have taken there.
    pub wanted_tier_bytes: Option<u64>,
    /// See [`Plan::couplings`](crate::plan::Plan::couplings).
    pub couplings: Vec<NodeId>,
}

impl Layout {
    pub fn bytes(&self, limits: &Limits) -> u64 {
        resident_bytes(&self.program, limits) + self.arena.bytes()
    }

    pub fn tier_bytes(&self) -> u64 {
        streamed_bytes(&self.program) + self.spills.bytes
    }
}

/// Temporaries share one stretch of the tier, which is assigned as the arena is.
pub(in crate::plan) struct Spills {
    pub offsets: FxHashMap<PieceId, u64>,
    pub bytes: u64,
}

impl Spills {
    pub(super) fn new(program: &Program, liveness: &Liveness, timeline: &Timeline) -> Self {
        let pieces = &liveness.tiling.pieces;
        let (mut slots, mut slot_of) = (Vec::<Slot>::new(), FxHashMap::default());
        for each in timeline.moves.iter().filter(|m| program.is_temporary(pieces[m.piece].value)) {
            let slot = *slot_of.entry(each.piece).or_insert_with(|| {
                slots.push(Slot { bytes: pieces[each.piece].bytes(), first: each.starts, last: 0 });
                slots.len() - 1
            });
            slots[slot].last = slots[slot].last.max(each.ends);
        }
        let assignment = assign(&slots, u64::MAX);
        let offset = |(piece, slot): (PieceId, usize)| (piece, assignment.addresses[slot].1);
        Self { offsets: slot_of.into_iter().map(offset).collect(), bytes: assignment.bytes() }
    }
}
