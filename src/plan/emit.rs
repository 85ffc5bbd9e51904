//! Writes a layout out as launches that a device can run.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::evict::{Run, SlotId};
use super::lineage::Lineage;
use super::program::{Access, Home, Operation, Program};
use super::search::Layout;
use super::split::{Effect, PieceId, Tiling};
use super::{Contents, Holder, Plan, Purpose};
use crate::graph::kernel::{
    Addressing, Body, Bounds, Instruction, Kernel, KernelKind, Launch, Operand, Region,
};
use crate::graph::{DType, Profile, WORD};

pub(super) fn emit(
    program: &Program,
    lineage: &Lineage,
    layout: &Layout,
    profile: &Profile,
) -> Plan {
    let tiling = &lineage.tiling;
    let mut plan = Plan {
        buffers: layout.placement.buffers.clone(),
        arena_buffers: layout.placement.buffers.len(),
        unconstrained: layout.is_unconstrained(),
        holders: holders(program, tiling, layout),
        ..Plan::default()
    };
    let pages = add_pages(&mut plan, program, tiling);
    plan.contents = (tiling.pieces.iter().zip(&lineage.recipes).zip(&pages))
        .map(|((piece, recipe), &page)| Contents {
            home: program.values[piece.value].home,
            page,
            writes: recipe.tiles.len(),
            is_check: program.checks.contains(&piece.value),
        })
        .collect();

    let mut emitter = Emitter { tiling, layout, pages, plan, kernels: FxHashMap::default() };
    for (position, run) in layout.timeline.runs.iter().enumerate() {
        emitter.run(run, program);
        if profile.scrub {
            let slots = run.slots.iter().flatten();
            for &slot in slots.filter(|&&slot| layout.timeline.slots[slot].last == position) {
                emitter.scrub(slot);
            }
        }
    }
    let mut plan = emitter.plan;
    let is_update = |purpose: &Purpose| {
        purpose.pieces[0].is_some_and(|piece| matches!(plan.contents[piece].home, Home::Updated(_)))
    };
    plan.first_update = plan.purposes.iter().position(is_update).unwrap_or(plan.launches.len());
    plan
}

/// Lists the pages of the sources and then of the outputs as buffers. Returns each piece's.
fn add_pages(plan: &mut Plan, program: &Program, tiling: &Tiling) -> Vec<Option<usize>> {
    let mut housed: Vec<((bool, usize), Range<PieceId>)> = Vec::new();
    for (value, pieces) in program.values.iter().zip(&tiling.pieces_of) {
        match value.home {
            Home::Source(n) | Home::Updated(n) => housed.push(((false, n), pieces.clone())),
            Home::Output(n) => housed.push(((true, n), pieces.clone())),
            Home::Arena => {}
        }
    }
    housed.sort_by_key(|(home, _)| *home);
    let mut pages = vec![None; tiling.pieces.len()];
    for versions in housed.chunk_by(|a, b| a.0 == b.0) {
        let first = plan.buffers.len();
        plan.buffers.extend(versions[0].1.clone().map(|piece| tiling.pieces[piece].bytes()));
        for (page, piece) in versions.iter().flat_map(|(_, pieces)| pieces.clone().enumerate()) {
            pages[piece] = Some(first + page);
        }
    }
    pages
}

/// What the arena holds when it is fullest, largest first.
fn holders(program: &Program, tiling: &Tiling, layout: &Layout) -> Vec<Holder> {
    let slots = &layout.timeline.slots;
    let mut change = vec![0i64; layout.timeline.runs.len() + 1];
    for slot in slots {
        change[slot.first] += slot.bytes as i64;
        change[slot.last + 1] -= slot.bytes as i64;
    }
    let live = change.iter().scan(0, |live, change| {
        *live += change;
        Some(*live)
    });
    let peak = live.enumerate().max_by_key(|&(_, live)| live).map_or(0, |(at, _)| at);

    let mut tenants = FxHashMap::default();
    for run in layout.timeline.runs.iter().take(peak + 1) {
        if let Some(slot) = run.slots[0].filter(|&slot| slots[slot].last >= peak) {
            tenants.insert(slot, tiling.pieces[tiling.tiles[run.tile].written()].value);
        }
    }
    let mut bytes_of = FxHashMap::default();
    for (slot, value) in tenants {
        *bytes_of.entry(program.values[value].origin).or_default() += slots[slot].bytes;
    }
    let mut holders: Vec<Holder> =
        bytes_of.into_iter().map(|(origin, bytes)| Holder { origin, bytes }).collect();
    holders.sort_by_key(|holder| (std::cmp::Reverse(holder.bytes), holder.origin));
    holders
}

struct Emitter<'a> {
    tiling: &'a Tiling,
    layout: &'a Layout,
    pages: Vec<Option<usize>>,
    plan: Plan,
    kernels: FxHashMap<Kernel, usize>,
}

impl Emitter<'_> {
    fn slot_region(&self, slot: SlotId) -> Region {
        let (buffer, offset) = self.layout.placement.addresses[slot];
        Region { buffer, offset, bytes: self.layout.timeline.slots[slot].bytes }
    }

    fn region(&self, piece: PieceId, slot: Option<SlotId>) -> Region {
        match (slot, self.pages[piece]) {
            (Some(slot), _) => self.slot_region(slot),
            (None, Some(buffer)) => Region { buffer, offset: 0, bytes: self.plan.buffers[buffer] },
            (None, None) => unreachable!("eviction gives every temporary of a run a slot"),
        }
    }

    fn kernel_id(&mut self, kernel: Kernel) -> usize {
        *self.kernels.entry(kernel).or_insert_with_key(|kernel| {
            self.plan.kernels.push(kernel.clone());
            self.plan.kernels.len() - 1
        })
    }

    fn run(&mut self, run: &Run, program: &Program) {
        let tile = &self.tiling.tiles[run.tile];
        let operation = &program.operations[tile.operation];
        let flops = tile.flops(operation);
        self.plan.flops += flops;
        self.plan.recomputed_flops += if run.recomputed { flops } else { 0 };
        let launch = match tile.effect {
            Effect::Clear => self.fill(self.region(tile.written(), run.slots[0]), 0),
            _ => self.launch(run, operation),
        };
        self.plan.launches.push(launch);
        self.plan.purposes.push(Purpose { pieces: tile.pieces.clone() });
    }

    fn scrub(&mut self, slot: SlotId) {
        let launch = self.fill(self.slot_region(slot), f32::NAN.to_bits());
        self.plan.launches.push(launch);
        self.plan.purposes.push(Purpose { pieces: vec![None] });
    }

    fn fill(&mut self, region: Region, word: u32) -> Launch {
        let len = (region.bytes / WORD) as usize;
        let kernel = self.kernel_id(Kernel {
            kind: KernelKind::Map,
            body: Arc::new(Body::single(Instruction::Literal(word), DType::I32)),
            rank: 1,
            parallel: 1,
            operands: vec![Operand { binding: Some(0), bounds: Bounds::Inside }],
        });
        let access = Addressing { offset: 0, strides: vec![1], last: len as i32 - 1, gate: OPEN };
        Launch {
            kernel,
            extents: vec![len],
            accesses: vec![access],
            bindings: vec![region],
            scalars: Vec::new(),
            accumulate: false,
            work: len as u64,
        }
    }

    fn launch(&mut self, run: &Run, operation: &Operation) -> Launch {
        let tile = &self.tiling.tiles[run.tile];
        let mut bindings: Vec<Region> = Vec::new();
        let mut operands = Vec::new();
        let mut accesses = Vec::new();
        for ((access, &piece), &slot) in operation.accesses.iter().zip(&tile.pieces).zip(&run.slots)
        {
            let binding = piece.map(|piece| {
                let region = self.region(piece, slot);
                bindings.iter().position(|&bound| bound == region).unwrap_or_else(|| {
                    bindings.push(region);
                    bindings.len() - 1
                })
            });
            operands.push(Operand { binding, bounds: access.bounds });
            accesses.push(self.addressing(access, &tile.ranges, piece));
        }
        // A tile keeps its operation's axes, even at length one, so that all share a kernel.
        let kernel = self.kernel_id(Kernel {
            kind: operation.kind,
            body: operation.body.clone(),
            rank: operation.extents.len(),
            parallel: operation.parallel,
            operands,
        });
        Launch {
            kernel,
            extents: tile.ranges.iter().map(Range::len).collect(),
            accesses,
            bindings,
            scalars: operation.scalars.clone(),
            accumulate: tile.effect == Effect::Accumulate,
            work: tile.points().saturating_mul(operation.work_per_point()),
        }
    }

    fn addressing(
        &self,
        access: &Access,
        ranges: &[Range<usize>],
        id: Option<PieceId>,
    ) -> Addressing {
        let strides = access.strides.iter().map(|&stride| stride as i32).collect();
        let start = access.start(ranges);
        let Some(id) = id else {
            return Addressing { offset: start as i32, strides, last: 0, gate: OPEN };
        };
        let piece = &self.tiling.pieces[id];
        let last = piece.elements.len() as i32 - 1;
        // Addresses beyond the value belong to its outer pieces, so every point has one launch.
        let siblings = &self.tiling.pieces_of[piece.value];
        let gate = [
            if id == siblings.start { OPEN[0] } else { 0 },
            if id + 1 == siblings.end { OPEN[1] } else { last },
        ];
        Addressing { offset: (start - piece.elements.start as i64) as i32, strides, last, gate }
    }
}

const OPEN: [i32; 2] = [i32::MIN, i32::MAX];
