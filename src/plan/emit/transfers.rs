//! The moves between the arena and the offload tier: where each goes, and when.

use crate::graph::kernel::Region;
use crate::plan::Command;
use crate::plan::executable::Transfer;
use crate::plan::fit::Layout;

pub(super) fn transfers(layout: &Layout) -> Vec<Transfer> {
    let transfers = layout.timeline.moves.iter().map(|each| {
        let piece = &layout.liveness.tiling.pieces[each.piece];
        let (span, (buffer, offset)) = (piece.span(), layout.arena.addresses[each.slot]);
        Transfer {
            is_fetch: each.is_fetch,
            region: Region { buffer, offset, bytes: span.end - span.start },
            storage: layout.program.values[piece.value].storage.before_update(),
            offset: layout.spills.offsets.get(&each.piece).copied().unwrap_or(span.start),
            piece: each.piece,
        }
    });
    transfers.collect()
}

/// For the fetches or for the stores, the commands that come before each run, and after the last.
pub(super) fn commands(layout: &Layout, is_fetch: bool) -> Vec<Vec<Command>> {
    let mut commands = vec![Vec::new(); layout.timeline.runs.len() + 1];
    let moves = || layout.timeline.moves.iter().enumerate().filter(|(_, m)| m.is_fetch == is_fetch);
    moves().for_each(|(id, each)| commands[each.starts].push(Command::Start(id)));
    moves().for_each(|(id, each)| commands[each.ends].push(Command::Wait(id)));
    commands
}
