//! Writes a layout out as launches that a device can run.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::program::{Access, Operation, Program, Storage};
use super::search::Layout;
use super::split::{Effect, PieceId, Tiling};
use super::timeline::{Run, SlotId};
use super::traffic::{Traffic, traffic};
use super::{Command, Contents, Plan, Purpose, intern};
use crate::graph::kernel::{
    Addressing, Body, Bounds, CustomLaunch, Instruction, Kernel, KernelKind, Launch, Operand,
    Region,
};
use crate::graph::{DType, Large, Profile, WORD};

pub(super) fn emit(layout: &Layout, profile: &Profile) -> Plan {
    let (program, lineage, tiling) = (&*layout.program, &*layout.lineage, &layout.lineage.tiling);
    let Traffic { transfers, commands, spill_bytes } = traffic(layout);
    let streamed = program.values.iter().filter(|value| value.streamed);
    let distinct = streamed.clone().filter(|value| !matches!(value.storage, Storage::Updated(_)));
    let tier_bytes =
        spill_bytes + distinct.map(|value| value.dtype.bytes_of(&value.shape)).sum::<u64>();
    let streamed: BTreeSet<Storage> = streamed.map(|value| value.storage.before_update()).collect();
    let mut plan = Plan {
        transfers,
        buffers: layout.placement.buffers.clone(),
        arena_buffers: layout.placement.buffers.len(),
        streamed: streamed.into_iter().collect(),
        spill_bytes,
        tier_bytes,
        seconds: layout.timeline.seconds,
        checks: program.check_reasons.clone(),
        unconstrained: layout.unconstrained,
        values: program.values.clone(),
        operations: program.operations.iter().map(|op| (op.result(), op.credit.clone())).collect(),
        ..Plan::default()
    };
    for piece in &tiling.pieces {
        plan.values[piece.value].dtype = piece.dtype;
    }
    let pages = add_pages(&mut plan, program, tiling);
    plan.contents = (tiling.pieces.iter().zip(&lineage.recipes).zip(&pages).enumerate())
        .map(|(id, ((piece, recipe), &page))| Contents {
            value: piece.value,
            number: id - tiling.pieces_of[piece.value].start,
            storage: program.values[piece.value].storage,
            bytes: piece.span(),
            page,
            writes: recipe.tiles.len(),
            is_check: program.checks.contains(&piece.value),
        })
        .collect();

    let mut dead_before = vec![Vec::new(); commands.len()];
    for (id, slot) in layout.timeline.slots.iter().enumerate().filter(|_| profile.scrub) {
        dead_before[slot.last + 1].push(id);
    }
    let mut emitter = Emitter {
        tiling,
        layout,
        pages,
        plan,
        kernels: FxHashMap::default(),
        large: profile.costs.large,
        checked: false,
    };
    for (position, (commands, dead)) in commands.iter().zip(dead_before).enumerate() {
        let is_store = |command: &Command| matches!(*command, Command::Start(id) | Command::Wait(id) if !emitter.plan.transfers[id].is_fetch);
        let (stores, fetches) = commands.split_at(commands.partition_point(is_store));
        emitter.plan.commands.extend(stores);
        dead.into_iter().for_each(|slot| emitter.scrub(slot));
        emitter.plan.commands.extend(fetches);
        if let Some(run) = layout.timeline.runs.get(position) {
            emitter.run(run, program);
        }
    }
    emitter.check_once();
    emitter.plan
}

/// Lists the pages of the sources and then of the outputs as buffers. Returns each piece's.
fn add_pages(plan: &mut Plan, program: &Program, tiling: &Tiling) -> Vec<Option<usize>> {
    let mut persistent: Vec<((bool, usize), Range<PieceId>)> = Vec::new();
    for (value, pieces) in program.values.iter().zip(&tiling.pieces_of) {
        match value.storage {
            _ if value.streamed => {}
            Storage::Source(n) | Storage::Updated(n) => {
                persistent.push(((false, n), pieces.clone()))
            }
            Storage::Output(n) => persistent.push(((true, n), pieces.clone())),
            Storage::Arena => {}
        }
    }
    persistent.sort_by_key(|(storage, _)| *storage);
    let mut pages = vec![None; tiling.pieces.len()];
    for versions in persistent.chunk_by(|a, b| a.0 == b.0) {
        let first = plan.buffers.len();
        plan.buffers.extend(versions[0].1.clone().map(|piece| tiling.pieces[piece].bytes()));
        for (page, piece) in versions.iter().flat_map(|(_, pieces)| pieces.clone().enumerate()) {
            pages[piece] = Some(first + page);
        }
    }
    pages
}

struct Emitter<'a> {
    tiling: &'a Tiling,
    layout: &'a Layout,
    pages: Vec<Option<usize>>,
    plan: Plan,
    kernels: FxHashMap<Kernel, usize>,
    large: Option<Large>,
    checked: bool,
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
        let mut pieces = tile.pieces.clone();
        let launch = match (&operation.call, tile.effect) {
            (Some(call), _) => {
                pieces.splice(..1, run.results.iter().map(|&(_, piece)| piece));
                self.custom_launch(run, operation, call)
            }
            (None, Effect::Clear) => self.fill(self.region(tile.written(), run.slots[0]), 0),
            (None, _) => self.launch(run, operation),
        };
        if matches!(program.values[operation.result()].storage, Storage::Updated(_)) {
            self.check_once();
        }
        let begins = self.layout.lineage.recipes[tile.written()].tiles[0] == run.tile;
        let operation = Some(tile.operation);
        self.push(launch, Purpose { operation, pieces, begins, recomputes: run.recomputed });
    }

    fn push(&mut self, launch: Launch, purpose: Purpose) {
        self.plan.commands.push(Command::Launch(self.plan.launches.len()));
        self.plan.launches.push(launch);
        self.plan.purposes.push(purpose);
    }

    fn check_once(&mut self) {
        if !std::mem::replace(&mut self.checked, true) {
            self.plan.commands.push(Command::Check);
        }
    }

    fn scrub(&mut self, slot: SlotId) {
        let launch = self.fill(self.slot_region(slot), NAN_AT_ANY_WIDTH);
        self.push(launch, Purpose { pieces: vec![None], begins: true, ..Purpose::default() });
    }

    fn fill(&mut self, region: Region, word: u32) -> Launch {
        let len = (region.bytes / WORD) as usize;
        let kernel = self.kernel_id(Kernel {
            body: Arc::new(Body::single(Instruction::Literal(word), DType::I32)),
            rank: 1,
            parallel: 1,
            operands: vec![Operand { binding: Some(0), bounds: Bounds::Inside, narrow: None }],
            ..Kernel::of_kind(KernelKind::Map)
        });
        let access = Addressing { offset: 0, strides: vec![1], last: len as i32 - 1, gate: OPEN };
        Launch {
            kernel,
            extents: vec![len],
            accesses: vec![access],
            bindings: vec![region],
            work: len as u64,
            ..Launch::default()
        }
    }

    fn launch(&mut self, run: &Run, operation: &Operation) -> Launch {
        let tile = &self.tiling.tiles[run.tile];
        let mut bindings: Vec<Region> = Vec::new();
        let mut operands = Vec::new();
        let mut accesses = Vec::new();
        for ((access, &piece), &slot) in operation.accesses.iter().zip(&tile.pieces).zip(&run.slots)
        {
            let binding = piece.map(|piece| intern(&mut bindings, self.region(piece, slot)));
            let narrow =
                piece.map(|piece| self.tiling.pieces[piece].dtype).filter(|d| d.is_narrow());
            operands.push(Operand { binding, bounds: access.bounds, narrow });
            accesses.push(self.addressing(access, &tile.ranges, piece));
        }
        let extents: Vec<usize> = tile.ranges.iter().map(Range::len).collect();
        // A tile keeps its operation's axes, even at length one, so that all share a kernel.
        let kernel = self.kernel_id(Kernel {
            body: operation.body.clone(),
            rank: operation.extents.len(),
            parallel: operation.parallel,
            operands,
            is_large: self.large.is_some_and(|large| large.covers(operation.kind, &extents)),
            ..Kernel::of_kind(operation.kind)
        });
        Launch {
            kernel,
            extents,
            accesses,
            bindings,
            scalars: operation.scalars.clone(),
            accumulate: tile.effect == Effect::Accumulate,
            work: tile.points().saturating_mul(operation.work_per_point()),
            workspace: run.workspace.map(|slot| self.slot_region(slot)),
            ..Launch::default()
        }
    }

    fn custom_launch(&mut self, run: &Run, operation: &Operation, call: &Call) -> Launch {
        let tile = &self.tiling.tiles[run.tile];
        let part = call.part(tile.ranges[0].len());
        let results = run.results.iter().map(|&(slot, _)| (self.slot_region(slot), 0));
        let inputs = (1..tile.pieces.len()).map(|at| {
            let offset =
                self.addressing(&operation.accesses[at], &tile.ranges, tile.pieces[at]).offset;
            (self.region(tile.pieces[at].expect("an input has a piece"), run.slots[at]), offset)
        });
        let (mut bindings, mut operands, mut accesses) = (Vec::new(), Vec::new(), Vec::new());
        for ((region, offset), port) in results.chain(inputs).zip(call.definition.ports()) {
            let binding = Some(intern(&mut bindings, region));
            operands.push(Operand { binding, bounds: Bounds::Clamped, narrow: None });
            let last = offset + part.len(port).saturating_sub(1) as i32;
            accesses.push(Addressing { offset, strides: Vec::new(), last, gate: OPEN });
        }
        let shapes = call.definition.ports().map(|port| part.shape(port).to_vec()).collect();
        let custom = Some(call.definition.clone());
        Launch {
            kernel: self.kernel_id(Kernel {
                operands,
                custom,
                ..Kernel::of_kind(KernelKind::Custom)
            }),
            accesses,
            bindings,
            work: part.flops(),
            custom: Some(Box::new(CustomLaunch { shapes, groups: part.groups() })),
            ..Launch::default()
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

const NAN_AT_ANY_WIDTH: u32 = u32::MAX;
const OPEN: [i32; 2] = [i32::MIN, i32::MAX];
