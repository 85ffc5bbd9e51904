//! Takes one tiling through eviction, overlap and buffer assignment.

use std::rc::Rc;

use super::assign::assign;
use super::effort::Effort;
use super::evict::{Bounds, Stop, evict};
use super::layout::{Layout, Spills};
use super::overlap::overlap;
use super::residency::streamed_bytes;
use super::timeline::Timeline;
use crate::graph::{Profile, TierCosts};
use crate::plan::Observer;
use crate::plan::lower::Program;
use crate::plan::tile::Liveness;

/// How often the live bytes are lowered to make up for gaps between slots.
const ASSIGNMENT_ATTEMPTS: u64 = 8;

/// A tiling in order.
pub(super) struct Candidate<'a> {
    pub program: Rc<Program>,
    pub liveness: Rc<Liveness>,
    pub tier: Option<TierCosts>,
    /// The time of the transfers that no amount of room would save.
    pub streaming_seconds: f64,
    pub profile: &'a Profile,
    pub effort: &'a Effort<'a>,
    pub observer: &'a dyn Observer,
}

impl Candidate<'_> {
    fn walk(&self, limit: u64, to_beat: f64) -> Result<Timeline, Stop> {
        let bounds = Bounds { limit, to_beat, streaming_seconds: self.streaming_seconds };
        let timeline = evict(&self.program, &self.liveness, self.tier, bounds, self.effort)?;
        self.observer.after("evict", &timeline.printed(&self.liveness.tiling));
        Ok(timeline)
    }

    /// Fits into `arena_bytes`, of which `headroom` is left for transfers in flight.
    pub fn fit(&self, arena_bytes: u64, headroom: u64, to_beat: f64) -> Result<Layout, Stop> {
        self.finish(self.walk(arena_bytes - headroom, to_beat)?, arena_bytes, headroom, to_beat)
    }

    /// A full arena has no room to fetch ahead, so some is set aside if that costs little.
    pub fn fit_with_headroom(
        &self,
        arena_bytes: u64,
        piece_bytes: u64,
        to_beat: f64,
    ) -> Result<Layout, Stop> {
        let full = self.walk(arena_bytes, to_beat)?;
        if full.constrained && !full.moves.is_empty() {
            let (headroom, nearly) = (piece_bytes.min(arena_bytes / 8), 1.03 * full.seconds);
            if let Ok(roomy) = self.fit(arena_bytes, headroom, nearly.min(to_beat)) {
                return Ok(roomy);
            }
        }
        self.finish(full, arena_bytes, 0, to_beat)
    }

    /// Gives a timeline its addresses. If their gaps overflow the arena, it is made again in less.
    fn finish(
        &self,
        mut timeline: Timeline,
        arena_bytes: u64,
        headroom: u64,
        to_beat: f64,
    ) -> Result<Layout, Stop> {
        let (program, liveness, mut limit) = (&self.program, &self.liveness, arena_bytes);
        for attempt in 1.. {
            if let Some(tier) = &self.tier {
                // Transfers that only a hint asked for must not raise the peak.
                let is_needed = timeline.constrained || streamed_bytes(program) > 0;
                let room = limit.min(timeline.peak * if is_needed { 3 } else { 1 });
                overlap(&mut timeline, &liveness.tiling, tier, room);
                self.observer.after("overlap", &timeline.printed(&liveness.tiling));
            }
            self.effort.spend(4 * timeline.slots.len());
            let arena = assign(&timeline.slots, self.profile.limits.buffer_bytes);
            self.observer.after("assign", &arena);
            if arena.bytes() <= arena_bytes {
                return Ok(Layout {
                    spills: Spills::new(program, liveness, &timeline),
                    program: program.clone(),
                    liveness: liveness.clone(),
                    timeline,
                    arena,
                    unconstrained: false,
                    wanted_tier_bytes: None,
                });
            }
            let excess = (arena.bytes() - arena_bytes).max(arena_bytes / 256 * attempt);
            limit = timeline.peak.saturating_sub(excess);
            if attempt == ASSIGNMENT_ATTEMPTS || limit <= headroom {
                break;
            }
            timeline = self.walk(limit - headroom, to_beat)?;
        }
        Err(Stop::NoRoom)
    }
}
