//! Gives each move between the arena and the offload tier its place in the tier, and its turn.

use rustc_hash::FxHashMap;

use super::place::place;
use super::program::Storage;
use super::search::Layout;
use super::timeline::Slot;
use super::{Command, Transfer};

use crate::graph::kernel::Region;

pub(super) struct Traffic {
    pub transfers: Vec<Transfer>,
    /// The commands that come before each run, and after the last.
    pub commands: Vec<Vec<Command>>,
    /// The size of the tier's space for intermediate values.
    pub spill_bytes: u64,
}

pub(super) fn traffic(layout: &Layout) -> Traffic {
    let (timeline, pieces) = (&layout.timeline, &layout.lineage.tiling.pieces);
    let storage = |piece: usize| layout.program.values[pieces[piece].value].storage.before_update();

    // Intermediate values share one stretch of the tier, placed as the arena is.
    let mut spills: Vec<Slot> = Vec::new();
    let mut spill_of = FxHashMap::default();
    for transfer in
        timeline.moves.iter().filter(|transfer| storage(transfer.piece) == Storage::Arena)
    {
        let spill = *spill_of.entry(transfer.piece).or_insert_with(|| {
            spills.push(Slot {
                bytes: pieces[transfer.piece].bytes(),
                first: transfer.starts,
                last: 0,
            });
            spills.len() - 1
        });
        spills[spill].last = spills[spill].last.max(transfer.ends);
    }
    let placement = place(&spills, u64::MAX);

    let transfers = (timeline.moves.iter())
        .map(|transfer| {
            let (span, (buffer, offset)) =
                (pieces[transfer.piece].span(), layout.placement.addresses[transfer.slot]);
            let spill = spill_of.get(&transfer.piece);
            Transfer {
                is_fetch: transfer.is_fetch,
                region: Region { buffer, offset, bytes: span.end - span.start },
                storage: storage(transfer.piece),
                offset: spill.map_or(span.start, |&spill| placement.addresses[spill].1),
                piece: transfer.piece,
            }
        })
        .collect();

    // Between two runs, stores begin and end before fetches do, which may take their memory.
    let mut commands = vec![Vec::new(); timeline.runs.len() + 1];
    for fetches in [false, true] {
        let moves = || {
            timeline.moves.iter().enumerate().filter(|(_, transfer)| transfer.is_fetch == fetches)
        };
        moves().for_each(|(id, transfer)| commands[transfer.starts].push(Command::Start(id)));
        moves().for_each(|(id, transfer)| commands[transfer.ends].push(Command::Wait(id)));
    }
    Traffic { transfers, commands, spill_bytes: placement.bytes() }
}
