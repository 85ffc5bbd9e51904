//! Evict: walk the schedule, and under pressure drop pieces to compute them again later.
//!
//! The victim is the piece that costs least time for each byte and each second that it stays away.
//! Dropping a piece books a use of its inputs for the moment when it is needed again, so they stay
//! or are booked in their turn, and later choices see the true cost.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::lineage::Lineage;
use super::program::Program;
use super::split::{PieceId, TileId};

/// A plan may take this many times as long as the same tiles would without recomputation.
const MAX_SLOWDOWN: f64 = 4.0;

/// How many missing ancestors are priced before a piece is taken to be as dear as the whole step.
const MAX_PRICED_ANCESTORS: usize = 256;

pub(super) type SlotId = usize;

/// A stretch of the arena for a stretch of time. A piece made in place takes over its input's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub bytes: u64,
    /// The first and the last run that use it.
    pub first: usize,
    pub last: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Run {
    pub tile: TileId,
    /// For each access that goes to the arena, its slot.
    pub slots: Vec<Option<SlotId>>,
    pub recomputed: bool,
}

#[derive(Default)]
pub(super) struct Timeline {
    pub runs: Vec<Run>,
    pub slots: Vec<Slot>,
    /// The most bytes that are live at once.
    pub peak: u64,
    pub seconds: f64,
    /// Whether the limit made any piece go.
    pub constrained: bool,
}

/// Runs the schedule with at most `limit` bytes live in the arena, if that can be done.
pub(super) fn evict(program: &Program, lineage: &Lineage, limit: u64) -> Option<Timeline> {
    let pieces = (lineage.recipes.iter())
        .map(|recipe| PieceState { uses: recipe.uses.clone(), ..PieceState::default() })
        .collect();
    let mut walk = Walk {
        program,
        lineage,
        limit,
        now: 0,
        live: 0,
        pieces,
        booked: vec![Vec::new(); lineage.schedule.tiles.len()],
        candidates: BinaryHeap::new(),
        pricings: 0,
        timeline: Timeline { seconds: lineage.seconds(), ..Timeline::default() },
    };
    for (position, &tile) in lineage.schedule.tiles.iter().enumerate() {
        walk.now = position;
        walk.advance(tile)?;
    }
    Some(walk.timeline)
}

#[derive(Default)]
struct PieceState {
    slot: Option<SlotId>,
    /// How many of its tiles have yet to run since it got its slot.
    unwritten: usize,
    /// The positions at which it is read or booked, last first.
    uses: Vec<usize>,
    /// How many runs at the current position have yet to read it.
    pins: usize,
    /// Whether it is about to be recomputed at the current position.
    returning: bool,
    /// Tells its latest entry among the candidates from older ones.
    offers: usize,
    last_priced: usize,
}

impl PieceState {
    fn is_available(&self) -> bool {
        self.slot.is_some() || self.returning
    }

    fn next_use(&self) -> Option<usize> {
        self.uses.last().copied()
    }
}

struct Walk<'a> {
    program: &'a Program,
    lineage: &'a Lineage,
    limit: u64,
    now: usize,
    live: u64,
    pieces: Vec<PieceState>,
    /// For each position, the pieces with a booked use there.
    booked: Vec<Vec<PieceId>>,
    /// `(score, piece, offer)`. A score is a lower bound, and is brought up to date at the top.
    candidates: BinaryHeap<Reverse<(u64, PieceId, usize)>>,
    pricings: usize,
    timeline: Timeline,
}

impl<'a> Walk<'a> {
    fn arena_reads(&self, tile: TileId) -> impl Iterator<Item = PieceId> + use<'a> {
        let lineage = self.lineage;
        lineage.tiling.tiles[tile].reads().filter(|&piece| lineage.in_arena[piece])
    }

    /// Runs one scheduled tile, after whatever has to be recomputed for it.
    fn advance(&mut self, tile: TileId) -> Option<()> {
        let booked = std::mem::take(&mut self.booked[self.now]);
        for piece in self.arena_reads(tile).chain(booked.iter().copied()) {
            self.pieces[piece].uses.pop_if(|position| *position == self.now);
        }
        let mut recomputed = Vec::new();
        for piece in self.arena_reads(tile) {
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
        if self.timeline.seconds > MAX_SLOWDOWN * self.lineage.seconds()
            && self.timeline.constrained
        {
            return None;
        }

        for &tile in recomputed.iter().chain([&tile]) {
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
        self.run(tile, false)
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
                    self.timeline.seconds += recipe.seconds;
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
        let written = tile.written();
        let mut donor = None;
        if self.lineage.in_arena[written] && self.pieces[written].slot.is_none() {
            donor = self.dying_input(id);
            let slot = match donor {
                Some(input) => self.pieces[input].slot,
                None => Some(self.new_slot(written)?),
            };
            let state = &mut self.pieces[written];
            (state.slot, state.returning) = (slot, false);
            state.unwritten = self.lineage.recipes[written].tiles.len();
        }

        let slots: Vec<Option<SlotId>> =
            tile.pieces.iter().map(|&piece| self.pieces[piece?].slot).collect();
        for &slot in slots.iter().flatten() {
            self.timeline.slots[slot].last = self.timeline.runs.len();
        }
        self.timeline.runs.push(Run { tile: id, slots, recomputed });

        if let Some(input) = donor {
            self.pieces[input].slot = None;
        }
        if self.lineage.in_arena[written] {
            self.pieces[written].unwritten -= 1;
            self.settle(written);
        }
        for piece in self.arena_reads(id) {
            self.pieces[piece].pins -= 1;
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
        self.arena_reads(id).find(|&input| {
            let (state, piece) = (&self.pieces[input], &tiling.pieces[input]);
            state.pins == 1
                && state.uses.is_empty()
                && piece.elements == tiling.pieces[tile.written()].elements
                && self.program.operations[tile.operation].can_overwrite(piece.value)
        })
    }

    fn new_slot(&mut self, piece: PieceId) -> Option<SlotId> {
        let bytes = self.lineage.tiling.pieces[piece].bytes();
        while self.live + bytes > self.limit {
            let (victim, next) = self.cheapest_victim()?;
            self.timeline.constrained = true;
            self.free(victim);
            self.book(victim, next);
        }
        self.live += bytes;
        self.timeline.peak = self.timeline.peak.max(self.live);
        let now = self.timeline.runs.len();
        self.timeline.slots.push(Slot { bytes, first: now, last: now });
        Some(self.timeline.slots.len() - 1)
    }

    fn free(&mut self, piece: PieceId) {
        self.pieces[piece].slot = None;
        self.live -= self.lineage.tiling.pieces[piece].bytes();
    }

    fn is_idle(&self, piece: PieceId) -> bool {
        let state = &self.pieces[piece];
        state.slot.is_some() && state.unwritten == 0 && state.pins == 0
    }

    /// Frees a piece that is dead or transient, and offers any other for eviction.
    fn settle(&mut self, piece: PieceId) {
        if !self.is_idle(piece) {
            return;
        }
        let recipe = &self.lineage.recipes[piece];
        let value = self.lineage.tiling.pieces[piece].value;
        let transient = self.program.values[value].transient && self.lineage.tiling.is_cut(value);
        match self.pieces[piece].next_use() {
            None => self.free(piece),
            Some(next) if next > recipe.expires => {}
            Some(next) if transient && next >= self.lineage.schedule.loop_end[self.now] => {
                self.free(piece);
                self.book(piece, next);
            }
            Some(next) => self.offer(piece, self.score(piece, recipe.seconds, next)),
        }
    }

    fn offer(&mut self, piece: PieceId, score: u64) {
        self.pieces[piece].offers += 1;
        self.candidates.push(Reverse((score, piece, self.pieces[piece].offers)));
    }

    /// Positive floats sort as their bits do.
    fn score(&self, piece: PieceId, seconds: f64, next: usize) -> u64 {
        let absence = self.lineage.clock[next] - self.lineage.clock[self.now];
        (seconds / (self.lineage.tiling.pieces[piece].bytes() as f64 * absence)).to_bits()
    }

    /// The piece to drop, and the position that needs it next.
    fn cheapest_victim(&mut self) -> Option<(PieceId, usize)> {
        loop {
            let Reverse((offered, piece, offer)) = self.candidates.pop()?;
            let state = &self.pieces[piece];
            let Some(next) = state.next_use() else { continue };
            if offer != state.offers
                || !self.is_idle(piece)
                || next > self.lineage.recipes[piece].expires
            {
                continue;
            }
            let seconds = self.price(piece, next);
            let score = self.score(piece, seconds, next);
            if score <= offered {
                return Some((piece, next));
            }
            self.offer(piece, score);
        }
    }

    /// The time to make a piece at `position`, with the ancestors that will be missing then.
    fn price(&mut self, piece: PieceId, position: usize) -> f64 {
        self.pricings += 1;
        let mut seconds = 0.0;
        let mut missing = vec![piece];
        for _ in 0..MAX_PRICED_ANCESTORS {
            let Some(piece) = missing.pop() else { return seconds };
            let recipe = &self.lineage.recipes[piece];
            seconds += recipe.seconds;
            for &input in &recipe.inputs {
                let state = &mut self.pieces[input];
                let present =
                    state.is_available() || state.next_use().is_some_and(|at| at <= position);
                if !present && state.last_priced != self.pricings {
                    state.last_priced = self.pricings;
                    missing.push(input);
                }
            }
        }
        self.lineage.seconds()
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
