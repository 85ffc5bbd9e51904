//! Tries a few tilings end to end, and keeps the fastest that fits.

use super::evict::{Timeline, evict};
use super::lineage::Lineage;
use super::order::order;
use super::place::{Placement, place};
use super::program::Program;
use super::sequence::Dependencies;
use super::split::split;
use crate::graph::{Profile, WORD};
use crate::{Error, ErrorKind, Result};

/// The most launches in a plan, before recomputation.
const MAX_TILES: usize = 1 << 23;

/// Pieces smaller than this save less than their padding costs.
const MIN_PIECE_LEN: usize = 256;

/// How often the live bytes are lowered to make up for gaps between slots.
const PLACEMENT_ATTEMPTS: usize = 8;

/// One way to run a program.
pub(super) struct Layout {
    /// A position in the search's tilings.
    tiling: usize,
    pub timeline: Timeline,
    pub placement: Placement,
}

pub(super) struct Search<'a> {
    program: &'a Program,
    profile: &'a Profile,
    dependencies: Dependencies,
    /// Made on demand. Each has pieces half as large as the one before.
    tilings: Vec<Lineage>,
    /// The piece size of the last of them, until no finer one is worth making.
    piece_len: Option<usize>,
}

impl<'a> Search<'a> {
    pub fn new(program: &'a Program, profile: &'a Profile) -> Result<Self> {
        let dependencies = Dependencies::new(program);
        let mut search =
            Self { program, profile, dependencies, tilings: Vec::new(), piece_len: None };
        search.add_tiling(profile.limits.binding_elements(), MAX_TILES);
        if search.tilings.is_empty() {
            let message = format!("the step needs more than {MAX_TILES} kernel launches");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(search)
    }

    pub fn lineage(&self, layout: &Layout) -> &Lineage {
        &self.tilings[layout.tiling]
    }

    fn add_tiling(&mut self, piece_len: usize, max_tiles: usize) {
        let (program, profile) = (self.program, self.profile);
        self.piece_len = split(program, &profile.limits, piece_len, max_tiles).map(|tiling| {
            let temporaries = tiling.pieces.iter().filter(|p| program.is_temporary(p.value));
            let largest = temporaries.map(|piece| piece.elements.len()).max().unwrap_or(0);
            let schedule = order(program, &self.dependencies, &tiling);
            self.tilings.push(Lineage::new(program, tiling, schedule, &profile.costs));
            largest
        });
    }

    /// Whether there is an n-th tiling. They are asked for in order.
    fn has_tiling(&mut self, n: usize) -> bool {
        if n == self.tilings.len()
            && let Some(largest) = self.piece_len.filter(|&len| len > MIN_PIECE_LEN)
        {
            let max_tiles = (16 * self.tilings[0].tiling.tiles.len() + 50_000).min(MAX_TILES);
            self.add_tiling(largest.next_power_of_two() / 2, max_tiles);
        }
        n < self.tilings.len()
    }

    fn fit(&self, tiling: usize, arena_bytes: u64) -> Option<Layout> {
        let mut limit = arena_bytes;
        for attempt in 1..=PLACEMENT_ATTEMPTS as u64 {
            let timeline = evict(self.program, &self.tilings[tiling], limit)?;
            let placement = place(&timeline.slots, self.profile.limits.buffer_bytes);
            if placement.bytes() <= arena_bytes {
                return Some(Layout { tiling, timeline, placement });
            }
            let excess = (placement.bytes() - arena_bytes).max(arena_bytes / 256 * attempt);
            limit = timeline.peak.checked_sub(excess)?;
        }
        None
    }

    /// The fastest layout found whose arena is at most `arena_bytes`.
    pub fn fastest(&mut self, arena_bytes: u64) -> Option<Layout> {
        let mut best: Option<Layout> = None;
        for tiling in 0.. {
            let to_beat = best.as_ref().map_or(f64::INFINITY, |best| best.timeline.seconds);
            if !self.has_tiling(tiling) || self.tilings[tiling].seconds() >= to_beat {
                break;
            }
            let Some(layout) = self.fit(tiling, arena_bytes) else { continue };
            let constrained = layout.timeline.constrained;
            if layout.timeline.seconds < to_beat {
                best = Some(layout);
            }
            // Finer pieces only add launches to a layout that has room to spare.
            if !constrained {
                break;
            }
        }
        best
    }

    /// The smallest layout found, to within `precision` bytes or a few percent.
    ///
    /// It does not depend on the budget. Heuristics can fail at a budget above one where they
    /// succeeded, so this layout is what lets a refusal promise that all larger budgets work.
    pub fn smallest(&mut self, precision: u64) -> Layout {
        let mut best = self.fit(0, u64::MAX).expect("everything fits an unlimited arena");
        let mut fruitless = 0;
        for tiling in 0.. {
            if fruitless == 3 || best.placement.bytes() <= precision || !self.has_tiling(tiling) {
                break;
            }
            fruitless += 1;
            let mut too_small = 0;
            let mut probe = best.placement.bytes() - best.placement.bytes() / 16 - WORD;
            loop {
                match self.fit(tiling, probe) {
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

impl Layout {
    /// Whether more memory would have changed nothing.
    pub fn is_unconstrained(&self) -> bool {
        self.tiling == 0 && !self.timeline.constrained
    }
}
