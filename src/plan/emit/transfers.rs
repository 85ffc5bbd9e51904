//! The moves between the arena and the offload tier: where each goes, and when.

use crate::graph::TierCosts;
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

/// The time of a step by the table of costs, as its commands are issued.
#[derive(Default)]
pub(super) struct Clock {
    pub now: f64,
    /// When the stores so far will be done, and the fetches.
    idle_at: [f64; 2],
    /// When each transfer that has started will be done.
    done_at: Vec<f64>,
}

impl Clock {
    pub fn issue(&mut self, command: Command, transfers: &[Transfer], tier: &TierCosts) {
        match command {
            Command::Start(id) => {
                let Transfer { is_fetch, region, .. } = transfers[id];
                let idle_at = &mut self.idle_at[usize::from(is_fetch)];
                *idle_at = idle_at.max(self.now) + tier.seconds(region.bytes, is_fetch);
                self.done_at.resize(transfers.len(), 0.0);
                self.done_at[id] = *idle_at;
                if !tier.overlaps {
                    self.now = *idle_at;
                }
            }
            Command::Wait(id) => self.now = self.now.max(self.done_at[id]),
            Command::Launch(_) | Command::Check => {}
        }
    }
}
