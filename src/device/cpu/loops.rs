//! The loops around a fused expression: maps, reductions and scatters, spread over threads.
//!
//! Threads divide the results, never the terms of one result, so the bits do not depend on how
//! many threads there are.

use std::ops::Range;

use rayon::prelude::*;

use super::block;
use super::expression::{BLOCK, Block, Evaluator, Expression};
use super::memory::Words;
use super::narrow::Narrow;
use crate::graph::kernel::{Kernel, KernelKind, Launch, RESULT};
use crate::graph::{BinaryOp, DType, ReduceOp};

/// Less work than this is not worth another thread.
pub(super) const WORK_PER_TASK: u64 = 1 << 18;

/// A running sum is set aside after this many terms, so that it never dwarfs the next one.
const TERMS_PER_SUBTOTAL: usize = 128;

/// # Safety
/// The launch must have passed the verifier, and nothing else may use its bindings meanwhile.
pub(super) unsafe fn run(kernel: &Kernel, launch: &Launch, bindings: &[Words], arguments: &[u32]) {
    let axis = block_axis(kernel, launch);
    let expression = Expression::new(kernel, launch, bindings, arguments, axis);
    let offsets: Vec<i32> = launch.accesses.iter().map(|access| access.offset).collect();
    let results = Odometer::new(launch, 0..kernel.parallel, axis, offsets);
    let terms = Odometer::new(launch, kernel.parallel..kernel.rank, axis, Vec::new());
    let nest = Nest { kernel, launch, expression: &expression, memory: bindings[RESULT] };

    let count = results.count();
    let most_tasks = (4 * rayon::current_num_threads()).min(count);
    let tasks = ((launch.work / WORK_PER_TASK) as usize).clamp(1, most_tasks);
    let run_task = |task: usize| {
        let share = |task: usize| (count as u64 * task as u64 / tasks as u64) as usize;
        // SAFETY: tasks have disjoint results, and a point reads no other point's result.
        unsafe { nest.run(share(task)..share(task + 1), results.clone(), terms.clone()) }
    };
    if tasks == 1 { run_task(0) } else { (0..tasks).into_par_iter().for_each(run_task) }
}

/// The axis along which blocks are cheapest for each point: long, and contiguous in memory.
fn block_axis(kernel: &Kernel, launch: &Launch) -> Option<usize> {
    let cost = |axis: usize| {
        let is_serial = axis >= kernel.parallel;
        let strided = (launch.accesses.iter().zip(&kernel.operands))
            .filter(|(_, operand)| operand.binding.is_some())
            .map(|(access, _)| match access.strides[axis].unsigned_abs() {
                0..=1 => 0.0,
                2..=16 => 0.6,
                _ => 2.0,
            });
        let overhead = 20 + 5 * kernel.body.instructions.len() + 40 * usize::from(is_serial);
        strided.sum::<f64>()
            + overhead as f64 / launch.extents[axis].min(BLOCK) as f64
            + f64::from(is_serial && kernel.kind == KernelKind::Scatter)
    };
    (0..kernel.rank).min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
}

/// Steps through some axes of a nest, and keeps every access's address up to date.
#[derive(Clone)]
struct Odometer {
    /// The extent, and each access's stride. Blocks, if they run along one of these axes, are last.
    axes: Vec<(usize, Vec<i32>)>,
    /// The points along the axis of the blocks, if that is one of these.
    blocked_extent: Option<usize>,
    position: Vec<usize>,
    addresses: Vec<i32>,
}

impl Odometer {
    fn new(
        launch: &Launch,
        axes: Range<usize>,
        block_axis: Option<usize>,
        start: Vec<i32>,
    ) -> Self {
        let blocked = block_axis.filter(|axis| axes.contains(axis));
        let describe = |axis: usize, points: usize| {
            let strides =
                launch.accesses.iter().map(|a| a.strides[axis].wrapping_mul(points as i32));
            (launch.extents[axis].div_ceil(points), strides.collect())
        };
        let axes: Vec<(usize, Vec<i32>)> = (axes.filter(|&axis| Some(axis) != blocked))
            .map(|axis| describe(axis, 1))
            .chain(blocked.map(|axis| describe(axis, BLOCK)))
            .collect();
        let blocked_extent = blocked.map(|axis| launch.extents[axis]);
        Self { position: vec![0; axes.len()], axes, blocked_extent, addresses: start }
    }

    fn count(&self) -> usize {
        self.axes.iter().map(|(extent, _)| extent).product()
    }

    /// The points in the current block, if blocks run along one of these axes.
    fn block_len(&self) -> Option<usize> {
        Some((self.blocked_extent? - self.position.last()? * BLOCK).min(BLOCK))
    }

    /// Moves on, and wraps round to the start after the last step.
    fn advance(&mut self, mut steps: usize) {
        for ((extent, strides), position) in self.axes.iter().zip(&mut self.position).rev() {
            let (before, sum) = (*position, *position + steps);
            (steps, *position) =
                if sum < *extent { (0, sum) } else { (sum / extent, sum % extent) };
            let moved = *position as i32 - before as i32;
            for (address, stride) in self.addresses.iter_mut().zip(strides) {
                *address = address.wrapping_add(stride.wrapping_mul(moved));
            }
            if steps == 0 {
                break;
            }
        }
    }
}

struct Nest<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    expression: &'a Expression<'a>,
    /// The result's binding.
    memory: Words<'a>,
}

impl Nest<'_> {
    /// # Safety
    /// Nothing else may use the results of these `steps` of `results`, or write any input.
    unsafe fn run(&self, steps: Range<usize>, mut results: Odometer, mut terms: Odometer) {
        let mut evaluator = Evaluator::new(self.expression);
        let dtype = self.kernel.body.dtype(self.kernel.body.value);
        let mut totals = match self.kernel.kind {
            KernelKind::Reduce(op) => Some(Totals::new(op, dtype, self.expression.width)),
            _ => None,
        };
        let term_count = terms.count();
        results.advance(steps.start);
        for _ in steps {
            terms.addresses.clone_from(&results.addresses);
            for _ in 0..term_count {
                let len = results.block_len().or(terms.block_len()).unwrap_or(1);
                let address = terms.addresses[RESULT];
                // SAFETY: the only input that this task writes is the result of a map in place,
                // and `store` allows for that.
                unsafe {
                    match (evaluator.evaluate(&terms.addresses, len), &mut totals) {
                        (None, _) => {}
                        (Some(block), Some(totals)) => totals.add(&block),
                        (Some(block), None) if self.kernel.kind == KernelKind::Map => {
                            self.store(address, block.values, len, block.live);
                        }
                        (Some(block), None) => self.scatter(address, &block, dtype),
                    }
                }
                terms.advance(1);
            }
            if let Some(totals) = &mut totals {
                // SAFETY: these results are this task's.
                unsafe { self.finish(results.addresses[RESULT], totals, results.block_len()) };
            }
            results.advance(1);
        }
    }

    /// # Safety
    /// Nothing else may use the words written. `values` may be those very words.
    unsafe fn store(&self, first: i32, values: *const [u32], len: usize, live: Option<&[u32]>) {
        let (step, values) = (self.expression.steps[RESULT], values.cast::<u32>());
        // SAFETY: `values` has `len` words, `memory` checks its bounds, and no reference is made
        // to either while the other is written.
        unsafe {
            if let Some(dtype) = self.kernel.operands[RESULT].narrow {
                // 16-bit loads are widened into scratch, so `values` is never the result's memory.
                let (narrow, words) = (
                    Narrow { memory: self.memory, dtype },
                    std::slice::from_raw_parts(values, len),
                );
                let Some(live) = live else { return narrow.store(first, step, words) };
                let lanes = (0..len).filter(|&lane| live[lane] != 0);
                return lanes.for_each(|lane| narrow.set(first + step * lane as i32, words[lane]));
            }
            if step == 1 && live.is_none() {
                return values.copy_to(self.memory.part(first as usize, len).as_ptr(), len);
            }
            for lane in (0..len).filter(|&lane| live.is_none_or(|live| live[lane] != 0)) {
                self.memory.set(first + step * lane as i32, values.add(lane).read());
            }
        }
    }

    /// Writes a block of `len` results, or one result if the block ran along the terms.
    ///
    /// # Safety
    /// Nothing else may use the words written.
    unsafe fn finish(&self, first: i32, totals: &mut Totals, len: Option<usize>) {
        let (op, dtype) = (totals.op, totals.dtype);
        let (values, earlier) = totals.take(len);
        // SAFETY: passed on to the caller.
        unsafe {
            if self.launch.accumulate {
                for (word, lane) in earlier.iter_mut().zip(0i32..) {
                    *word = self.memory.get(first + self.expression.steps[RESULT] * lane);
                }
                block::accumulate(op, dtype, values, earlier);
            }
            self.store(first, values, values.len(), None);
        }
    }

    /// # Safety
    /// Nothing else may use the words that these points can reach.
    unsafe fn scatter(&self, first: i32, block: &Block, dtype: DType) {
        let step = self.expression.steps[RESULT];
        let [open_from, open_to] = self.launch.accesses[RESULT].gate;
        let address = |lane: usize| {
            (first.wrapping_add(step.wrapping_mul(lane as i32)))
                .wrapping_add_unsigned(block.displacements.map_or(0, |moves| moves[lane]))
        };
        let len = block.values.len();
        let together = self.kernel.body.displacement.is_none_or(|r| self.expression.is_steady(r));
        if together && step == 1 && block.live.is_none() {
            let (low, high) = (address(0), address(len - 1));
            if high < open_from || low > open_to {
                return;
            }
            if low >= open_from && high <= open_to {
                // SAFETY: passed on to the caller. A scatter never works in place.
                let totals = unsafe { self.memory.slice_mut(low as usize, len) };
                return block::accumulate(BinaryOp::Add, dtype, totals, block.values);
            }
        }
        for lane in (0..len).filter(|&lane| block.live.is_none_or(|live| live[lane] != 0)) {
            let (address, term) = (address(lane), block.values[lane]);
            if (open_from..=open_to).contains(&address) {
                // SAFETY: passed on to the caller.
                let total = unsafe { &mut self.memory.slice_mut(address as usize, 1)[0] };
                *total = match dtype {
                    DType::F32 => (f32::from_bits(*total) + f32::from_bits(term)).to_bits(),
                    _ => total.wrapping_add(term),
                };
            }
        }
    }
}

/// One running result for each lane of a block.
struct Totals {
    op: BinaryOp,
    dtype: DType,
    identity: u32,
    recent: Vec<u32>,
    /// The subtotals that were set aside.
    older: Vec<u32>,
    masked: Vec<u32>,
    terms: usize,
}

impl Totals {
    fn new(op: ReduceOp, dtype: DType, width: usize) -> Self {
        let [recent, older, masked] = [(); 3].map(|()| vec![0; width]);
        Self {
            op: op.combiner(),
            dtype,
            identity: op.identity(dtype),
            recent,
            older,
            masked,
            terms: 0,
        }
    }

    fn add(&mut self, block: &Block) {
        if self.terms.is_multiple_of(TERMS_PER_SUBTOTAL) {
            match self.terms / TERMS_PER_SUBTOTAL {
                0 => {}
                1 => self.older.copy_from_slice(&self.recent),
                _ => block::accumulate(self.op, self.dtype, &mut self.older, &self.recent),
            }
            block::fill(&mut self.recent, self.identity);
        }
        self.terms += 1;
        let mut values = block.values;
        if let Some(live) = block.live {
            for ((masked, &value), &live) in self.masked.iter_mut().zip(values).zip(live) {
                *masked = if live != 0 { value } else { self.identity };
            }
            values = &self.masked[..values.len()];
        }
        block::accumulate(self.op, self.dtype, &mut self.recent, values);
    }

    /// The first `len` lanes, or all lanes combined, and as much spare room. Starts afresh.
    fn take(&mut self, len: Option<usize>) -> (&mut [u32], &mut [u32]) {
        match std::mem::take(&mut self.terms) {
            0 => block::fill(&mut self.recent, self.identity),
            1..=TERMS_PER_SUBTOTAL => {}
            _ => block::accumulate(self.op, self.dtype, &mut self.recent, &self.older),
        }
        let mut lanes = len.unwrap_or(self.recent.len());
        while len.is_none() && lanes > 1 {
            let (low, high) = self.recent[..lanes].split_at_mut(lanes.div_ceil(2));
            block::accumulate(self.op, self.dtype, low, high);
            lanes = low.len();
        }
        (&mut self.recent[..lanes], &mut self.masked[..lanes])
    }
}
