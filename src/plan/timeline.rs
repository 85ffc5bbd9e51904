//! What happens in a step, in order, before anything has an address.

use super::split::{PieceId, TileId};

pub(super) type SlotId = usize;

/// A stretch of memory for a stretch of time. A piece made in place takes over its input's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub bytes: u64,
    /// The first and the last run that it is reserved for.
    pub first: usize,
    pub last: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Run {
    pub tile: TileId,
    /// For each access that goes to the arena, its slot.
    pub slots: Vec<Option<SlotId>>,
    pub recomputed: bool,
    pub workspace: Option<SlotId>,
    /// For a custom operator, where each output and then the scratch goes, and the piece if it is kept.
    pub results: Vec<(SlotId, Option<PieceId>)>,
}

/// A copy between the arena and the offload tier. It lasts from just before one run until just
/// before another, or the same. Moves that meet at one run happen in their own order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Move {
    pub piece: PieceId,
    pub slot: SlotId,
    pub is_fetch: bool,
    pub starts: usize,
    pub ends: usize,
}

#[derive(Default)]
pub(super) struct Timeline {
    pub runs: Vec<Run>,
    pub moves: Vec<Move>,
    pub slots: Vec<Slot>,
    /// The most bytes that are live at once.
    pub peak: u64,
    pub seconds: f64,
    /// Whether the limit made any piece go.
    pub constrained: bool,
}

/// The bytes that are reserved during each of so many runs, and after the last.
pub(super) fn live_bytes(slots: &[Slot], runs: usize) -> Vec<u64> {
    let mut live = vec![0u64; runs + 1];
    for slot in slots {
        live[slot.first] = live[slot.first].wrapping_add(slot.bytes);
        live[slot.last + 1] = live[slot.last + 1].wrapping_sub(slot.bytes);
    }
    for run in 1..live.len() {
        live[run] = live[run].wrapping_add(live[run - 1]);
    }
    live
}
