//! Tries a few tilings of one program end to end, and keeps the fastest that fits.

use std::rc::Rc;

use super::evict::evict;
use super::lineage::Lineage;
use super::order::{Schedule, order};
use super::overlap::overlap;
use super::place::{Placement, place};
use super::program::Program;
use super::sequence::Dependencies;
use super::split::split;
use super::timeline::Timeline;
use crate::graph::{Profile, WORD};
use crate::{Error, ErrorKind, Result};

/// The most launches in a plan, before recomputation.
const MAX_TILES: usize = 1 << 23;

/// Pieces smaller than this save less than their padding costs.
const MIN_PIECE_LEN: usize = 256;

/// How often the live bytes are lowered to make up for gaps between slots.
const PLACEMENT_ATTEMPTS: u64 = 8;

/// One way to run a program.
pub(super) struct Layout {
    pub program: Rc<Program>,
    pub lineage: Rc<Lineage>,
    pub timeline: Timeline,
    pub placement: Placement,
    /// Whether more memory would have changed nothing.
    pub unconstrained: bool,
}

pub(super) struct Search<'a> {
    program: Rc<Program>,
    profile: &'a Profile,
    dependencies: Dependencies,
    /// Made on demand. Each has pieces half as large as the one before.
    tilings: Vec<Rc<Lineage>>,
    /// The piece size of the last of them, until no finer one is worth making.
    piece_len: Option<usize>,
}

impl<'a> Search<'a> {
    pub fn new(program: Program, profile: &'a Profile) -> Result<Self> {
        let (dependencies, program) = (Dependencies::new(&program), Rc::new(program));
        let mut search =
            Self { program, profile, dependencies, tilings: Vec::new(), piece_len: None };
        search.add_tiling(profile.limits.binding_elements(), MAX_TILES);
        if search.tilings.is_empty() {
            let message = format!("the step needs more than {MAX_TILES} kernel launches");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(search)
    }

    fn add_tiling(&mut self, piece_len: usize, max_tiles: usize) {
        let (program, profile) = (&*self.program, self.profile);
        self.piece_len = split(program, &profile.limits, piece_len, max_tiles).map(|tiling| {
            let schedule = match profile.optimize {
                true => order(program, &self.dependencies, &tiling),
                false => Schedule::plain(&tiling),
            };
            let mut lineage = Lineage::new(program, tiling, schedule, profile);
            // A custom operator's rows stay whole however small the other pieces get.
            let largest = lineage.largest_piece.min(piece_len);
            lineage.largest_piece = largest;
            self.tilings.push(Rc::new(lineage));
            largest
        });
    }

    /// Whether there is an n-th tiling. They are asked for in order.
    fn has_tiling(&mut self, n: usize, arena_bytes: u64) -> bool {
        if n == self.tilings.len()
            && let Some(largest) = self.piece_len.filter(|&len| len > MIN_PIECE_LEN)
        {
            let max_tiles = (16 * self.tilings[0].tiling.tiles.len() + 50_000).min(MAX_TILES);
            let fitting =
                usize::try_from(arena_bytes / WORD).unwrap_or(usize::MAX).max(MIN_PIECE_LEN);
            self.add_tiling((largest.next_power_of_two() / 2).min(1 << fitting.ilog2()), max_tiles);
        }
        n < self.tilings.len()
    }

    /// Fits a tiling into `arena_bytes`, of which `headroom` is left for transfers in flight.
    fn fit(&self, tiling: usize, arena_bytes: u64, headroom: u64) -> Option<Layout> {
        let (lineage, tier) = (&self.tilings[tiling], self.profile.tier);
        let mut limit = arena_bytes;
        for attempt in 1..=PLACEMENT_ATTEMPTS {
            let mut timeline = evict(&self.program, lineage, tier, limit.checked_sub(headroom)?)?;
            if let Some(tier) = &tier {
                // Transfers that only a hint asked for must not raise the peak.
                let is_needed = timeline.constrained || lineage.least_seconds() > lineage.seconds();
                let room = limit.min(timeline.peak * if is_needed { 3 } else { 1 });
                overlap(&mut timeline, lineage, tier, room);
            }
            let placement = place(&timeline.slots, self.profile.limits.buffer_bytes);
            if placement.bytes() <= arena_bytes {
                let unconstrained = tiling == 0 && !timeline.constrained;
                let (program, lineage) = (self.program.clone(), lineage.clone());
                return Some(Layout { program, lineage, timeline, placement, unconstrained });
            }
            let excess = (placement.bytes() - arena_bytes).max(arena_bytes / 256 * attempt);
            limit = timeline.peak.checked_sub(excess)?;
        }
        None
    }

    /// The fastest layout found whose arena is at most `arena_bytes`, if it beats `to_beat` seconds.
    pub fn fastest(&mut self, arena_bytes: u64, mut to_beat: f64) -> Option<Layout> {
        let mut best = None;
        let mut fruitless = 0;
        for tiling in 0.. {
            if fruitless == 2
                || !self.has_tiling(tiling, arena_bytes)
                || self.tilings[tiling].least_seconds() >= to_beat
            {
                break;
            }
            let Some(layout) = self.fit_with_overlap(tiling, arena_bytes) else { continue };
            // Finer pieces only add launches to a layout that has room to spare.
            fruitless = if !layout.timeline.constrained {
                2
            } else if layout.timeline.seconds < to_beat {
                0
            } else {
                fruitless + 1
            };
            if layout.timeline.seconds < to_beat {
                to_beat = layout.timeline.seconds;
                best = Some(layout);
            }
        }
        best
    }

    /// A full arena has no room to fetch ahead, so some is set aside if that costs little.
    fn fit_with_overlap(&self, tiling: usize, arena_bytes: u64) -> Option<Layout> {
        let lineage = &self.tilings[tiling];
        let piece_bytes = lineage.largest_piece as u64 * WORD;
        // One piece on its way in, one in use and one on its way out.
        if lineage.least_seconds() > lineage.seconds()
            && 4 * piece_bytes > arena_bytes
            && lineage.largest_piece > MIN_PIECE_LEN
        {
            return None;
        }
        let full = self.fit(tiling, arena_bytes, 0)?;
        if full.timeline.moves.is_empty() || !full.timeline.constrained {
            return Some(full);
        }
        let headroom = piece_bytes.min(arena_bytes / 8);
        let roomy = self.fit(tiling, arena_bytes, headroom);
        roomy.filter(|roomy| roomy.timeline.seconds <= 1.03 * full.timeline.seconds).or(Some(full))
    }

    /// The layout for a budget that is no concern.
    pub fn unlimited(&self) -> Layout {
        self.fit(0, u64::MAX, 0).expect("everything fits an unlimited arena")
    }

    /// The smallest layout found, to within `precision` bytes or a few percent.
    ///
    /// It does not depend on the budget. Heuristics can fail at a budget above one where they
    /// succeeded, so this layout is what lets a refusal promise that all larger budgets work.
    pub fn smallest(mut self, precision: u64) -> Layout {
        self.tilings.truncate(1);
        self.piece_len = Some(self.tilings[0].largest_piece);
        let mut best = self.unlimited();
        let mut fruitless = 0;
        for tiling in 0.. {
            if fruitless == 3
                || best.placement.bytes() <= precision
                || !self.has_tiling(tiling, u64::MAX)
            {
                break;
            }
            fruitless += 1;
            let mut too_small = 0;
            let mut probe = best.placement.bytes() - best.placement.bytes() / 16 - WORD;
            loop {
                match self.fit(tiling, probe, 0) {
                    Some(layout) => (best, fruitless) = (layout, 0),
                    None => too_small = probe,
                }
                let gap = best.placement.bytes().saturating_sub(too_small);
                if gap <= precision.max(best.placement.bytes() / 16) + WORD {
                    break;
                }
                probe = too_small + gap / 2;
            }
        }
        best
    }
}
