//! The planner: a pure function from a graph, a device's profile and a budget to a [`Plan`].
//!
//! | pass | job |
//! |---|---|
//! | [`simplify`] | keep broadcasts symbolic, merge duplicates, add index checks |
//! | [`fuse`], [`stage`] | choose what is stored, and build a loop nest for each stored value |
//! | [`sequence`] | order the nests, with each update as early as is safe |
//! | [`split`] | cut values into pieces and nests into tiles |
//! | [`order`] | interleave tiles so that pieces die young |
//! | [`evict`] | drop or offload pieces under pressure |
//! | [`overlap`] | stretch transfers under kernels |
//! | [`place`] | give each piece an address |
//! | [`emit`], [`verify`] | write the launches, and replay them independently |
//! | [`chain`], [`epilogue`] | mark neighbouring launches that may run as one |
//!
//! [`search`] runs the passes from `split` to `place` for a few piece sizes, and [`strategy`]
//! runs that for a few layouts and choices of [`residency`].

mod call;
mod chain;
mod emit;
mod epilogue;
mod evict;
mod fuse;
mod lineage;
mod order;
mod overlap;
mod place;
mod program;
mod reason;
mod residency;
mod search;
mod sequence;
mod simplify;
mod split;
mod stage;
mod strategy;
#[cfg(test)]
mod tests;
mod timeline;
mod traffic;
mod verify;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use fuse::{Credit, Fused};
pub(crate) use program::Storage;
use program::{Value, ValueId};
pub(crate) use reason::Reason;
pub(crate) use simplify::{CHECK_PASSED, Check};

use crate::graph::kernel::{Kernel, Launch, Region};
use crate::graph::{Graph, NodeId, Profile};
use crate::{Error, ErrorKind, Result};

/// Everything that a step will do, as plain data.
#[derive(Clone, Default)]
pub(crate) struct Plan {
    pub kernels: Vec<Kernel>,
    pub commands: Vec<Command>,
    /// In the order in which the commands name them.
    pub launches: Vec<Launch>,
    pub transfers: Vec<Transfer>,
    /// The size of each buffer that launches name: the arena's, then the pages of each resident
    /// source, of each resident output, and of each check.
    pub buffers: Vec<u64>,
    pub arena_buffers: usize,
    /// The sources and outputs that live in the offload tier, before the step and after it, sorted.
    pub streamed: Vec<Storage>,
    /// The size of the tier's space for intermediate values.
    pub spill_bytes: u64,
    /// That, and the streamed values.
    pub tier_bytes: u64,
    /// For a plan that does without the tier because of its cap, what it would have taken there.
    pub wanted_tier_bytes: Option<u64>,
    pub checks: Vec<Check>,
    /// How long the table of costs says that it takes.
    pub seconds: f64,
    pub flops: u64,
    pub recomputed_flops: u64,
    /// Whether a larger budget would give the same plan.
    pub unconstrained: bool,
    pub values: Vec<Value>,
    /// The result of each operation, and what it stands for.
    pub operations: Vec<(ValueId, Arc<Credit>)>,
    /// One for each launch.
    pub purposes: Vec<Purpose>,
    /// One for each piece.
    pub contents: Vec<Contents>,
}

impl Plan {
    /// The peak: every buffer exists for the whole step.
    pub fn bytes(&self) -> u64 {
        self.buffers.iter().sum()
    }

    pub fn is_streamed(&self, storage: Storage) -> bool {
        self.streamed.binary_search(&storage).is_ok()
    }

    pub fn arena(&self) -> &[u64] {
        &self.buffers[..self.arena_buffers]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    Launch(usize),
    /// Begins a transfer, once all earlier launches are done.
    Start(usize),
    /// Makes later commands wait for a transfer.
    Wait(usize),
    /// Reads the checks. Nothing that existed before the step is changed until after this.
    Check,
}

/// A copy between the arena and the offload tier.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub is_fetch: bool,
    pub region: Region,
    /// The value whose space in the tier it uses. Intermediate values share that of `Arena`.
    pub storage: Storage,
    pub offset: u64,
    pub piece: usize,
}

/// What a launch means to read and write.
#[derive(Clone, Default)]
pub(crate) struct Purpose {
    /// `None` for a launch that only scrubs dead memory.
    pub operation: Option<usize>,
    /// The piece behind each access.
    pub pieces: Vec<Option<usize>>,
    /// Whether it is the first to write its piece.
    pub begins: bool,
    pub recomputes: bool,
}

#[derive(Clone)]
pub(crate) struct Contents {
    pub value: ValueId,
    /// Which of its value's pieces it is.
    pub number: usize,
    pub storage: Storage,
    /// Where it lies in its value.
    pub bytes: Range<u64>,
    /// The buffer, for a resident piece.
    pub page: Option<usize>,
    /// How many launches make it whole.
    writes: usize,
    is_check: bool,
}

/// Why there is no plan at any budget.
#[derive(Debug)]
pub(crate) enum Failure {
    /// This node is [`Hint::NeverStore`](crate::Hint::NeverStore), but has to be stored.
    Stored {
        origin: NodeId,
        reason: Reason,
    },
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// The fastest plan found that takes at most `room` bytes, resident sources and outputs included.
///
/// If there is none, the result is the smallest plan found. That one does not depend on `room`, so
/// a step is accepted whenever it has at least that much.
pub(crate) fn plan(graph: &Graph, profile: &Profile, room: u64) -> Result<Plan, Failure> {
    let attempt = |profile: &Profile, room: u64| {
        strategy::choose(graph, profile, room).map(|layout| emit::emit(&layout, profile))
    };
    let mut plan = attempt(profile, room)?;
    if plan.tier_bytes > profile.tier_bytes {
        let wanted = plan.tier_bytes;
        plan = attempt(&Profile { tier: None, ..*profile }, room)?;
        if plan.bytes() > room {
            let smallest = Some(attempt(profile, 0)?)
                .filter(|smallest| smallest.tier_bytes <= profile.tier_bytes);
            plan = smallest.unwrap_or(Plan { wanted_tier_bytes: Some(wanted), ..plan });
        }
    }
    verify::verify(&plan, &profile.limits).map_err(|fault| {
        Error::new(ErrorKind::Internal, format!("the planner made an invalid plan: {fault}"))
    })?;
    if profile.chains {
        chain::chain(&mut plan);
    }
    if let Some(large) = profile.costs.large.filter(|_| profile.optimize) {
        epilogue::add_epilogues(&mut plan, &profile.limits, large.points);
    }
    Ok(plan)
}

/// Where an item is in a list, to which it is added if it is new.
fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
