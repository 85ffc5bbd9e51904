//! Evict: walk the schedule, and under pressure drop pieces or move them to the offload tier.
//!
//! Dropping a piece books a use of its inputs for the moment when it is needed again, so they stay
//! or are booked in their turn, and later choices see the true cost. [`victim`] makes the choices.

mod custom;
mod victim;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashSet;
use victim::Way;

use super::lineage::Lineage;
use super::program::Program;
use super::split::{PieceId, TileId};
use super::timeline::{Move, Run, Slot, SlotId, Timeline};
use crate::graph::{Hint, TierCosts};

/// Under pressure, a step may take this many times as long as it would with the same pieces and
/// room to spare...
const MAX_SLOWDOWN: f64 = 4.0;
/// ...or this many, counting transfers.
const MAX_SLOWDOWN_WITH_TRANSFERS: f64 = 16.0;

/// Even within its loop, a transient piece is dropped rather than wait this many times as long as
/// it takes to make.
const MAX_TRANSIENT_WAIT: f64 = 32.0;

/// Runs the schedule with at most `limit` bytes live in the arena, if that can be done.
pub(super) fn evict(
    program: &Program,
    lineage: &Lineage,
    tier: Option<TierCosts>,
    limit: u64,
) -> Option<Timeline> {
    let pieces = (lineage.recipes.iter())
        .map(|recipe| PieceState {
            uses: recipe.uses.clone(),
            // Nothing makes a source, and one in the arena comes from the tier.
            in_tier: recipe.tiles.is_empty(),
            ..PieceState::default()
        })
        .collect();
    let mut walk = Walk {
        program,
        lineage,
        tier,
        limit,
        now: 0,
        live: 0,
        pieces,
        booked: vec![Vec::new(); lineage.schedule.tiles.len()],
        candidates: BinaryHeap::new(),
        pricings: 0,
        done_early: FxHashSet::default(),
        with_workspace: FxHashSet::default(),
        computing_seconds: lineage.seconds(),
        timeline: Timeline::default(),
    };
    for (position, &tile) in lineage.schedule.tiles.iter().enumerate() {
        walk.now = position;
        walk.advance(tile)?;
    }
    walk.timeline.seconds += walk.computing_seconds;
    Some(walk.timeline)
}

#[derive(Default)]
struct PieceState {
    slot: Option<SlotId>,
    /// Whether the tier has its current contents.
    in_tier: bool,
    /// How many of its tiles have yet to run, once the first has.
    unwritten: usize,
    /// The positions at which it is read or booked, last first.
    uses: Vec<usize>,
    /// How many runs at the current position have yet to read it.
    pins: usize,
    /// Whether the run that is being prepared uses it.
    busy: bool,
    /// Whether it is about to be recomputed at the current position.
    returning: bool,
    /// Tells its latest entry among the candidates from older ones.
    offers: usize,
    last_priced: usize,
}

impl PieceState {
    fn is_available(&self) -> bool {
        self.slot.is_some() || self.in_tier || self.returning
    }

    fn next_use(&self) -> Option<usize> {
        self.uses.last().copied()
    }
}

struct Walk<'a> {
    program: &'a Program,
    lineage: &'a Lineage,
    tier: Option<TierCosts>,
    limit: u64,
    now: usize,
    live: u64,
    pieces: Vec<PieceState>,
    /// For each position, the pieces with a booked use there.
    booked: Vec<Vec<PieceId>>,
    /// `(score, piece, offer)`. A score is a lower bound, and is brought up to date at the top.
    candidates: BinaryHeap<Reverse<(u64, PieceId, usize)>>,
    pricings: usize,
    /// The tiles whose piece was written along with another output of their custom operator.
    done_early: FxHashSet<TileId>,
    with_workspace: FxHashSet<TileId>,
    computing_seconds: f64,
    /// Until the walk ends, its seconds are those of transfers alone.
    timeline: Timeline,
}

impl<'a> Walk<'a> {
    fn arena_reads(&self, tile: TileId) -> impl Iterator<Item = PieceId> + use<'a> {
        let lineage = self.lineage;
        lineage.tiling.tiles[tile].reads().filter(|&piece| lineage.in_arena[piece])
    }

    fn bytes(&self, piece: PieceId) -> u64 {
        self.lineage.tiling.pieces[piece].bytes()
    }

    /// Runs one scheduled tile, after whatever has to be recomputed for it.
    fn advance(&mut self, tile: TileId) -> Option<()> {
        let booked = std::mem::take(&mut self.booked[self.now]);
        let due = (!self.done_early.remove(&tile)).then_some(tile);
        for piece in self.arena_reads(tile).chain(booked.iter().copied()) {
            self.pieces[piece].uses.pop_if(|position| *position == self.now);
        }
        let mut recomputed = Vec::new();
        for piece in self.arena_reads(tile).filter(|_| due.is_some()) {
            self.bring_back(piece, &mut recomputed);
        }
        // A booking can turn out to be needless, and the piece's next use has counted on it.
        for &piece in &booked {
            match self.pieces[piece].next_use() {
                Some(_) if self.pieces[piece].is_available() => {}
                Some(next) if next <= self.lineage.recipes[piece].expires => self.book(piece, next),
                Some(_) => self.bring_back(piece, &mut recomputed),
                None => {}
            }
        }
        if self.timeline.constrained && self.is_too_slow() {
            return None;
        }

        for &tile in recomputed.iter().chain(&due) {
            for piece in self.arena_reads(tile) {
                self.pieces[piece].pins += 1;
            }
        }
        for piece in booked {
            self.settle(piece);
        }
        for tile in recomputed {
            self.run(tile, true)?;
        }
        due.map_or(Some(()), |tile| self.run(tile, false))
    }

    fn is_too_slow(&self) -> bool {
        let with_transfers = self.computing_seconds + self.timeline.seconds;
        self.computing_seconds > MAX_SLOWDOWN * self.lineage.seconds()
            || with_transfers > MAX_SLOWDOWN_WITH_TRANSFERS * self.lineage.least_seconds()
    }

    /// Lists the tiles that make a missing piece, each after those that make its missing inputs.
    fn bring_back(&mut self, piece: PieceId, tiles: &mut Vec<TileId>) {
        enum Task {
            Make(PieceId),
            Run(TileId),
        }
        let mut tasks = vec![Task::Make(piece)];
        while let Some(task) = tasks.pop() {
            match task {
                Task::Run(tile) => tiles.push(tile),
                Task::Make(piece) if self.pieces[piece].is_available() => {}
                Task::Make(piece) => {
                    let recipe = &self.lineage.recipes[piece];
                    self.pieces[piece].returning = true;
                    self.computing_seconds += recipe.seconds;
                    for &tile in recipe.tiles.iter().rev() {
                        tasks.push(Task::Run(tile));
                        tasks.extend(self.arena_reads(tile).map(Task::Make));
                    }
                }
            }
        }
    }

    fn run(&mut self, id: TileId, recomputed: bool) -> Option<()> {
        let tile = &self.lineage.tiling.tiles[id];
        let written = Some(tile.written()).filter(|&piece| self.lineage.in_arena[piece]);
        for piece in self.arena_reads(id).chain(written) {
            self.pieces[piece].busy = true;
        }
        for piece in
            self.arena_reads(id).chain(written.filter(|&piece| self.pieces[piece].unwritten > 0))
        {
            if self.pieces[piece].slot.is_none() {
                self.pieces[piece].slot = Some(self.new_slot(self.bytes(piece))?);
                self.transfer(piece, true);
            }
        }
        let mut donor = None;
        if let Some(written) = written.filter(|&piece| self.pieces[piece].unwritten == 0) {
            donor = self.dying_input(id);
            let slot = match donor {
                Some(input) => self.pieces[input].slot,
                None => Some(self.new_slot(self.bytes(written))?),
            };
            let state = &mut self.pieces[written];
            (state.slot, state.returning) = (slot, false);
            state.unwritten = self.lineage.recipes[written].tiles.len();
        }

        let results = self.reserve_results(id, recomputed)?;
        // Workspace only makes a product faster, so a first run evicts nothing for it. It also
        // changes the order of the sums, so a recomputation does as the first run did.
        let bytes =
            tile.workspace_bytes(&self.program.operations[tile.operation], &self.lineage.products);
        if !recomputed && bytes > 0 && self.live + bytes <= self.limit {
            self.with_workspace.insert(id);
        }
        let workspace =
            if self.with_workspace.contains(&id) { Some(self.new_slot(bytes)?) } else { None };
        self.live -= workspace.map_or(0, |_| bytes);
        let slots: Vec<Option<SlotId>> =
            tile.pieces.iter().map(|&piece| self.pieces[piece?].slot).collect();
        for &slot in slots.iter().flatten() {
            self.timeline.slots[slot].last = self.timeline.runs.len();
        }
        self.timeline.runs.push(Run {
            tile: id,
            slots,
            recomputed,
            workspace,
            results: results.clone(),
        });
        self.release_results(id, &results);

        if let Some(input) = donor {
            self.pieces[input].slot = None;
        }
        if let Some(written) = written {
            let state = &mut self.pieces[written];
            (state.unwritten, state.in_tier) = (state.unwritten - 1, false);
            let value = self.lineage.tiling.pieces[written].value;
            if state.unwritten == 0 && self.program.values[value].streamed {
                self.transfer(written, false);
            }
        }
        for piece in self.arena_reads(id) {
            self.pieces[piece].pins -= 1;
        }
        for piece in written.into_iter().chain(self.arena_reads(id)) {
            self.pieces[piece].busy = false;
            self.settle(piece);
        }
        Some(())
    }

    /// An input that this tile reads for the last time, and can overwrite as it goes.
    fn dying_input(&self, id: TileId) -> Option<PieceId> {
        let tiling = &self.lineage.tiling;
        let tile = &tiling.tiles[id];
        if self.lineage.recipes[tile.written()].tiles.len() > 1 {
            return None;
        }
        let written = &tiling.pieces[tile.written()];
        self.arena_reads(id).find(|&input| {
            let (state, piece) = (&self.pieces[input], &tiling.pieces[input]);
            // A result that has just begun its way to the tier is left to finish it.
            let is_leaving = self.program.values[piece.value].streamed
                && !self.lineage.recipes[input].tiles.is_empty();
            state.pins == 1
                && state.uses.is_empty()
                && !is_leaving
                && piece.elements == written.elements
                && piece.dtype.bytes() == written.dtype.bytes()
                && self.program.operations[tile.operation].can_overwrite(piece.value)
        })
    }

    fn new_slot(&mut self, bytes: u64) -> Option<SlotId> {
        while self.live + bytes > self.limit {
            let (victim, way) = self.cheapest_victim()?;
            self.timeline.constrained = true;
            self.send_away(victim, way);
        }
        self.live += bytes;
        self.timeline.peak = self.timeline.peak.max(self.live);
        let now = self.timeline.runs.len();
        self.timeline.slots.push(Slot { bytes, first: now, last: now });
        Some(self.timeline.slots.len() - 1)
    }

    fn transfer(&mut self, piece: PieceId, is_fetch: bool) {
        let (Some(tier), Some(slot)) = (self.tier, self.pieces[piece].slot) else {
            unreachable!("only a piece with a slot moves, and only if there is a tier");
        };
        // A store starts right after the run that used the slot last, so the slot need not last longer.
        let at =
            if is_fetch { self.timeline.runs.len() } else { self.timeline.slots[slot].last + 1 };
        self.timeline.moves.push(Move { piece, slot, is_fetch, starts: at, ends: at });
        self.timeline.seconds += tier.seconds(self.bytes(piece), is_fetch);
        self.pieces[piece].in_tier = true;
    }

    fn send_away(&mut self, piece: PieceId, way: Way) {
        match way {
            _ if self.pieces[piece].in_tier => {}
            Way::Offload => self.transfer(piece, false),
            Way::Recompute(position) => self.book(piece, position),
        }
        self.free(piece);
    }

    fn free(&mut self, piece: PieceId) {
        self.pieces[piece].slot = None;
        self.live -= self.bytes(piece);
    }

    /// Frees a piece that is dead, sends one away that is not meant to stay, and offers any other
    /// for eviction.
    fn settle(&mut self, piece: PieceId) {
        if self.pieces[piece].slot.is_none() {
            return;
        }
        let Some(next) = self.next_need(piece) else { return self.free(piece) };
        let id = self.lineage.tiling.pieces[piece].value;
        let value = &self.program.values[id];
        let awaits_backward = !self.lineage.is_backward[self.now] && self.lineage.is_backward[next];
        let absence = self.lineage.clock[next] - self.lineage.clock[self.now];
        let is_far = next >= self.lineage.schedule.loop_end[self.now]
            || absence > MAX_TRANSIENT_WAIT * self.lineage.recipes[piece].seconds;
        let unwanted = match value.hint {
            Some(Hint::Keep) => return,
            Some(Hint::Offload) if awaits_backward && self.tier.is_some() => {
                return self.send_away(piece, Way::Offload);
            }
            Some(Hint::Recompute) if awaits_backward => true,
            _ => value.transient && self.lineage.tiling.is_cut(id) && is_far,
        };
        if unwanted && self.can_recompute(piece, next) {
            self.send_away(piece, Way::Recompute(next));
        } else {
            self.offer(piece, next);
        }
    }

    /// The position that next reads or writes the piece.
    fn next_need(&self, piece: PieceId) -> Option<usize> {
        let (state, tiles) = (&self.pieces[piece], &self.lineage.recipes[piece].tiles);
        match (state.unwritten, state.pins) {
            (0, 0) => state.next_use(),
            (0, _) => Some(self.now),
            (unwritten, _) => {
                Some(self.lineage.position_of[tiles[tiles.len() - unwritten]].max(self.now))
            }
        }
    }

    fn can_recompute(&self, piece: PieceId, position: usize) -> bool {
        let state = &self.pieces[piece];
        state.unwritten == 0 && state.pins == 0 && position <= self.lineage.recipes[piece].expires
    }

    /// Books what a missing piece needs to be made at `position`.
    fn book(&mut self, piece: PieceId, position: usize) {
        let mut missing = vec![piece];
        while let Some(piece) = missing.pop() {
            for &input in &self.lineage.recipes[piece].inputs {
                let state = &mut self.pieces[input];
                let Err(at) = state.uses.binary_search_by(|other| position.cmp(other)) else {
                    continue;
                };
                let is_next = at == state.uses.len();
                state.uses.insert(at, position);
                self.booked[position].push(input);
                if is_next && !state.is_available() {
                    missing.push(input);
                }
            }
        }
    }
}
