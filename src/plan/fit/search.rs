//! Tries piece sizes for one program, each half of the one before.

use std::rc::Rc;

use super::candidate::{Candidate, Tier};
use super::effort::Effort;
use super::evict::Stop;
use super::layout::Layout;
use super::residency::{resident_bytes, streamed_bytes};
use crate::graph::{Profile, WORD};
use crate::plan::Observer;
use crate::plan::lower::{Dependencies, Program};
use crate::plan::tile::{Liveness, Outline, Schedule, Tiler, Tiling, order};
use crate::{Error, ErrorKind, Result};

/// The most launches in a plan, before recomputation.
const MAX_TILES: usize = 1 << 23;

/// Pieces smaller than this save less than their padding costs.
const MIN_PIECE_LEN: usize = 256;

/// The tier that a layout may use, and the fastest layout so far.
pub(super) struct Goal {
    pub tier: Option<Tier>,
    pub best: Option<Layout>,
}

impl Goal {
    pub fn is_met(&self) -> bool {
        self.best.as_ref().is_some_and(|best| best.unconstrained)
    }

    /// With transfers counted in full, which a walk can add up as it goes.
    fn to_beat(&self) -> f64 {
        self.best.as_ref().map_or(f64::INFINITY, |best| best.timeline.seconds)
    }

    fn admits(&self, tier_bytes: u64) -> bool {
        tier_bytes <= self.tier.map_or(0, |tier| tier.bytes)
    }
}

/// What is shared by all residencies and piece sizes of one lowered program.
pub(super) struct Search<'a> {
    /// With every source and output resident.
    pub program: Rc<Program>,
    dependencies: Dependencies,
    tiler: Tiler<'a>,
    profile: &'a Profile,
    observer: &'a dyn Observer,
}

impl<'a> Search<'a> {
    pub fn new(program: Program, profile: &'a Profile, observer: &'a dyn Observer) -> Self {
        let (dependencies, tiler) = (Dependencies::new(&program), Tiler::new(&program, profile));
        Self { program: Rc::new(program), dependencies, tiler, profile, observer }
    }

    /// The pieces are as large as the device's limits allow.
    fn coarsest(&mut self, program: &Program) -> Result<Outline> {
        let outline =
            self.tiler.outline(program, self.profile.limits.binding_elements(), MAX_TILES);
        outline.ok_or_else(|| {
            let message = format!("the step needs more than {MAX_TILES} kernel launches");
            Error::new(ErrorKind::TooLarge, message)
        })
    }

    /// The next outline that is worth making, whose pieces fit in the arena.
    fn finer(
        &mut self,
        program: &Program,
        [coarsest_tiles, largest_piece]: [usize; 2],
        arena_bytes: u64,
    ) -> Option<Outline> {
        let max_tiles = (16 * coarsest_tiles + 50_000).min(MAX_TILES);
        let fitting = usize::try_from(arena_bytes / WORD).unwrap_or(usize::MAX).max(MIN_PIECE_LEN);
        let piece_len = (largest_piece.next_power_of_two() / 2).min(1 << fitting.ilog2());
        (largest_piece > MIN_PIECE_LEN)
            .then(|| self.tiler.outline(program, piece_len, max_tiles))?
    }

    fn candidate<'b>(
        &self,
        program: &Rc<Program>,
        outline: &Outline,
        tier: Option<Tier>,
        effort: &'b Effort<'b>,
    ) -> Candidate<'b>
    where
        'a: 'b,
    {
        effort.spend(2 * outline.tiles);
        let (profile, observer) = (self.profile, self.observer);
        let tiling = Tiling::new(program, outline);
        observer.after("tile", &tiling);
        let schedule = match profile.optimize {
            true => order(program, &self.dependencies, &tiling),
            false => Schedule::plain(&tiling),
        };
        observer.after("order", &schedule.printed(&tiling));
        Candidate {
            program: program.clone(),
            liveness: Rc::new(Liveness::new(program, tiling, schedule)),
            tier,
            piece_bytes: outline.largest_piece as u64 * WORD,
            streaming_seconds: tier
                .map_or(0.0, |tier| outline.streaming_seconds(program, &tier.costs)),
            profile,
            effort,
            observer,
        }
    }

    /// Looks for a layout within `room` that is faster than the goal's best.
    pub fn improve(
        &mut self,
        program: &Rc<Program>,
        room: u64,
        goal: &mut Goal,
        effort: &Effort,
    ) -> Result<()> {
        let arena = room.checked_sub(resident_bytes(program, &self.profile.limits));
        let Some(arena) = arena.filter(|_| goal.admits(streamed_bytes(program))) else {
            return Ok(());
        };
        let coarsest = self.coarsest(program)?;
        let (coarsest_tiles, mut next) = (coarsest.tiles, Some(coarsest));
        let (mut fruitless, mut furthest, mut is_coarsest) = (0, 0.0, true);
        let mut tight = None;
        while let Some(outline) = next {
            let streaming =
                goal.tier.map_or(0.0, |tier| outline.streaming_seconds(program, &tier.costs));
            if outline.seconds + streaming >= goal.to_beat() {
                break;
            }
            // Streaming has one piece on its way in, one in use and one on its way out.
            let piece_bytes = outline.largest_piece as u64 * WORD;
            let can_stream = 4 * piece_bytes <= arena || outline.largest_piece <= MIN_PIECE_LEN;
            if outline.working_set <= arena && (streaming == 0.0 || can_stream) {
                let candidate = self.candidate(program, &outline, goal.tier, effort);
                match candidate.fastest(arena, goal.to_beat()) {
                    Ok(layout)
                        if goal.best.as_ref().is_none_or(|best| layout.seconds < best.seconds) =>
                    {
                        // Finer pieces only add launches to a layout that has room to spare.
                        let has_room = !layout.timeline.constrained;
                        let unconstrained = has_room && is_coarsest && streamed_bytes(program) == 0;
                        goal.best = Some(Layout { unconstrained, ..layout });
                        tight = (!has_room).then_some(candidate);
                        (fruitless, furthest) = (if has_room { 2 } else { 0 }, 1.0);
                    }
                    Err(Stop::Beaten { progress }) if progress > furthest => furthest = progress,
                    Ok(_) | Err(Stop::Beaten { .. }) => fruitless += 1,
                    Err(Stop::NoRoom) => {}
                }
            }
            if fruitless == 2 || effort.is_exhausted() {
                break;
            }
            is_coarsest = false;
            next = self.finer(program, [coarsest_tiles, outline.largest_piece], arena);
        }
        if let Some(candidate) = tight {
            goal.best = goal.best.take().map(|best| candidate.trim(best));
        }
        Ok(())
    }

    /// The layout for a budget that is no concern.
    pub fn unlimited(
        &mut self,
        program: &Rc<Program>,
        tier: Option<Tier>,
        effort: &Effort,
    ) -> Result<Layout> {
        let coarsest = self.coarsest(program)?;
        let layout =
            self.candidate(program, &coarsest, tier, effort).fit(u64::MAX, 0, f64::INFINITY);
        let layout = layout.expect("everything fits an unlimited arena");
        Ok(Layout { unconstrained: streamed_bytes(program) == 0, ..layout })
    }

    /// The smallest layout found, to within `precision` bytes or a few percent.
    ///
    /// It does not depend on the budget. Heuristics can fail at a budget above one where they
    /// succeeded, so this layout is what lets a refusal promise that all larger budgets work.
    pub fn smallest(
        &mut self,
        program: &Rc<Program>,
        tier: Option<Tier>,
        precision: u64,
        effort: &Effort,
    ) -> Result<Layout> {
        let mut best = self.unlimited(program, tier, effort)?;
        let coarsest = self.coarsest(program)?;
        let (coarsest_tiles, mut next, mut fruitless) = (coarsest.tiles, Some(coarsest), 0);
        while let Some(outline) = next.filter(|_| best.arena.bytes() > precision) {
            fruitless += 1;
            let smaller = best.arena.bytes() - best.arena.bytes() / 16 - WORD;
            let layout = (smaller >= outline.working_set).then(|| {
                let candidate = self.candidate(program, &outline, tier, effort);
                candidate.smallest(outline.working_set..=smaller, precision)
            });
            if let Some(layout) =
                layout.flatten().filter(|new| new.arena.bytes() < best.arena.bytes())
            {
                (best, fruitless) = (layout, 0);
            }
            if fruitless == 3 || effort.is_exhausted() {
                break;
            }
            next = self.finer(program, [coarsest_tiles, outline.largest_piece], u64::MAX);
        }
        Ok(best)
    }
}
