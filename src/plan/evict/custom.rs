//! A custom operator writes all of its outputs, and its scratch, whichever one is wanted.

use super::Walk;
use crate::graph::aligned;
use crate::plan::split::{PieceId, TileId};
use crate::plan::timeline::SlotId;

impl Walk<'_> {
    /// The slots of [`Run::results`](crate::plan::timeline::Run::results). The first run keeps every
    /// output that the step uses. A recomputation keeps only its own.
    pub(super) fn reserve_results(
        &mut self,
        id: TileId,
        recomputed: bool,
    ) -> Option<Vec<(SlotId, Option<PieceId>)>> {
        let tiling = &self.lineage.tiling;
        let tile = &tiling.tiles[id];
        let Some(call) = &self.program.operations[tile.operation].call else {
            return Some(Vec::new());
        };
        let (rows, mut results) = (&tile.ranges[0], Vec::new());
        let part = call.part(rows.len());
        for (output, port) in call.definition.ports().take(call.definition.results()).enumerate() {
            if output == call.output {
                results.push((self.pieces[tile.written()].slot?, Some(tile.written())));
                continue;
            }
            let slot = self.new_slot(aligned(part.len(port).max(1), port.dtype))?;
            let twin =
                tiling.custom_tiles.get(&(call.id, output, rows.start)).filter(|_| !recomputed);
            let piece = twin.map(|&twin| {
                self.done_early.insert(twin);
                // Its turn may be far off, in the backward pass, and must not keep the inputs until then.
                for input in self.arena_reads(twin) {
                    self.pieces[input].uses.retain(|&at| at != self.lineage.position_of[twin]);
                }
                self.pieces[tiling.tiles[twin].written()].slot = Some(slot);
                tiling.tiles[twin].written()
            });
            results.push((slot, piece));
        }
        Some(results)
    }

    pub(super) fn release_results(&mut self, id: TileId, results: &[(SlotId, Option<PieceId>)]) {
        for &(slot, piece) in results {
            match piece {
                None => self.live -= self.timeline.slots[slot].bytes,
                Some(piece) if piece != self.lineage.tiling.tiles[id].written() => {
                    self.settle(piece)
                }
                Some(_) => {}
            }
        }
    }
}
