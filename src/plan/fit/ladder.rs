//! The piece sizes that are worth trying, from the largest down.

use crate::graph::{Profile, WORD};
use crate::plan::lower::Program;
use crate::plan::tile::{Outline, Tiler};
use crate::{Error, ErrorKind, Result};

/// The most launches in a plan, before recomputation.
const MAX_TILES: usize = 1 << 23;

/// Pieces smaller than this save less than their padding costs.
const MIN_PIECE_LEN: usize = 256;

/// The outline whose pieces are as large as the device's limits allow.
pub(super) fn coarsest(tiler: &mut Tiler, program: &Program, profile: &Profile) -> Result<Outline> {
    tiler.outline(program, profile.limits.binding_elements(), MAX_TILES).ok_or_else(|| {
        let message = format!("the step needs more than {MAX_TILES} kernel launches");
        Error::new(ErrorKind::TooLarge, message)
    })
}

/// After the coarsest outline come those whose pieces fit in the arena, each with half the size.
pub(super) struct Ladder {
    coarsest: Option<Outline>,
    rungs: usize,
    /// The elements in the largest piece of the latest outline.
    largest_piece: usize,
    /// The most that the arena holds, rounded down to a power of two.
    fitting: usize,
    max_tiles: usize,
}

impl Ladder {
    pub fn new(
        tiler: &mut Tiler,
        program: &Program,
        profile: &Profile,
        arena_bytes: u64,
    ) -> Result<Self> {
        let coarsest = coarsest(tiler, program, profile)?;
        let fitting = usize::try_from(arena_bytes / WORD).unwrap_or(usize::MAX).max(MIN_PIECE_LEN);
        Ok(Self {
            rungs: 0,
            largest_piece: coarsest.largest_piece,
            fitting: 1 << fitting.ilog2(),
            max_tiles: (16 * coarsest.tiles + 50_000).min(MAX_TILES),
            coarsest: Some(coarsest),
        })
    }

    pub fn descend(&mut self, tiler: &mut Tiler, program: &Program) -> Option<Outline> {
        let piece_len = (self.largest_piece.next_power_of_two() / 2).min(self.fitting);
        let outline = match self.coarsest.take() {
            Some(coarsest) => coarsest,
            None if self.has_more() => tiler.outline(program, piece_len, self.max_tiles)?,
            None => return None,
        };
        (self.rungs, self.largest_piece) = (self.rungs + 1, outline.largest_piece);
        Some(outline)
    }

    /// Whether the latest outline is the coarsest.
    pub fn is_at_top(&self) -> bool {
        self.rungs == 1
    }

    pub fn has_more(&self) -> bool {
        self.largest_piece > MIN_PIECE_LEN
    }
}
