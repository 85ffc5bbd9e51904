//! The planner: a pure function from a graph, a device's profile and a budget to a [`Plan`].
//!
//! | pass | job |
//! |---|---|
//! | [`simplify`] | keep broadcasts symbolic, merge duplicates, add index checks |
//! | [`fuse`], [`stage`] | choose what is stored, and build a loop nest for each stored value |
//! | [`sequence`] | order the nests, with each update as early as is safe |
//! | [`split`] | cut values into pieces and nests into tiles |
//! | [`order`] | interleave tiles so that pieces die young |
//! | [`evict`] | drop and recompute pieces under pressure |
//! | [`place`] | give each piece an address |
//! | [`emit`], [`verify`] | write the launches, and replay them independently |
//!
//! [`search`] runs the passes from `split` to `place` for a few piece sizes.

mod emit;
mod evict;
mod fuse;
mod lineage;
mod order;
mod place;
mod program;
mod search;
mod sequence;
mod simplify;
mod split;
mod stage;
#[cfg(test)]
mod tests;
mod verify;

use program::Home;
pub(crate) use simplify::{INDICES_IN_RANGE, IndexCheck};

use crate::graph::kernel::{Kernel, Launch};
use crate::graph::{Graph, NodeId, Profile};
use crate::{Error, ErrorKind, Result};

/// Everything that a step will do, as plain data.
#[derive(Clone, Default)]
pub(crate) struct Plan {
    pub kernels: Vec<Kernel>,
    pub launches: Vec<Launch>,
    /// The size of each buffer that launches name: the arena's, then the pages of each source, of
    /// each output, and of each check.
    pub buffers: Vec<u64>,
    pub arena_buffers: usize,
    pub checks: Vec<IndexCheck>,
    /// The launches before this one finish every check, and change nothing that existed before.
    pub first_update: usize,
    pub flops: u64,
    pub recomputed_flops: u64,
    /// Whether a larger budget would give the same plan.
    pub unconstrained: bool,
    /// What the arena holds when it is fullest, largest first.
    pub holders: Vec<Holder>,
    /// One for each launch.
    purposes: Vec<Purpose>,
    /// One for each piece.
    contents: Vec<Contents>,
}

impl Plan {
    /// The peak: every buffer exists for the whole step.
    pub fn bytes(&self) -> u64 {
        self.buffers.iter().sum()
    }

    pub fn arena(&self) -> &[u64] {
        &self.buffers[..self.arena_buffers]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Holder {
    pub origin: NodeId,
    pub bytes: u64,
}

/// What a launch means to read and write.
#[derive(Clone)]
struct Purpose {
    /// The piece behind each access.
    pieces: Vec<Option<usize>>,
}

#[derive(Clone)]
struct Contents {
    home: Home,
    /// The buffer, for a piece outside the arena.
    page: Option<usize>,
    /// How many launches make it whole.
    writes: usize,
    is_check: bool,
}

/// The fastest plan found that takes at most `room` bytes, sources and outputs included.
///
/// If there is none, the result is the smallest plan found. That one does not depend on `room`, so
/// a step is accepted whenever it has at least that much.
pub(crate) fn plan(graph: &Graph, profile: &Profile, room: u64) -> Result<Plan> {
    let simplified = simplify::simplify(graph);
    let mut program = fuse::fuse(&simplified, &profile.limits)?;
    stage::stage(&mut program, &profile.costs);
    sequence::sequence(&mut program);

    let housed: u64 = (program.values.iter())
        .filter(|value| matches!(value.home, Home::Source(_) | Home::Output(_)))
        .flat_map(|value| profile.limits.page_bytes(&value.shape))
        .sum();
    let mut search = search::Search::new(&program, profile)?;
    let layout = (room.checked_sub(housed).and_then(|arena| search.fastest(arena)))
        .unwrap_or_else(|| search.smallest(housed / 256));

    let mut plan = emit::emit(&program, search.lineage(&layout), &layout, profile);
    plan.checks = simplified.checks;
    verify::verify(&plan, &profile.limits).map_err(|fault| {
        Error::new(ErrorKind::Internal, format!("the planner made an invalid plan: {fault}"))
    })?;
    Ok(plan)
}
