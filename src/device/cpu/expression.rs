//! Evaluates a fused expression for a block of neighbouring points at a time.
//!
//! A block stays in the first-level cache, so choosing each instruction costs little beside running
//! it, and memory is read once however long the expression is.

use super::block;
use super::memory::Words;
use super::narrow::Narrow;
use crate::graph::kernel::{Bounds, Instruction, Kernel, Launch, Register};

/// The most points in a block.
pub(super) const BLOCK: usize = 512;

/// How often a register's value changes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pace {
    Launch,
    Block,
    Point,
}

/// A launch's expression, arranged for blocks along one axis.
pub(super) struct Expression<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    bindings: &'a [Words<'a>],
    arguments: &'a [u32],
    /// For each access, its stride along a block.
    pub steps: Vec<i32>,
    /// The points in a whole block.
    pub width: usize,
    paces: Vec<Pace>,
    /// Whether a register is read for each point, so that even a steady value fills its block.
    spread: Vec<bool>,
    /// Which block of scratch memory each register has. Few are used, so that they stay in cache.
    slots: Vec<usize>,
}

impl<'a> Expression<'a> {
    pub fn new(
        kernel: &'a Kernel,
        launch: &'a Launch,
        bindings: &'a [Words<'a>],
        arguments: &'a [u32],
        axis: Option<usize>,
    ) -> Self {
        let steps: Vec<i32> = launch
            .accesses
            .iter()
            .map(|access| axis.map_or(0, |axis| access.strides[axis]))
            .collect();
        let body = &kernel.body;
        let count = body.instructions.len();
        let mut paces: Vec<Pace> = Vec::with_capacity(count);
        let mut spread = vec![false; count];
        let mut last_use = vec![0; count];
        for (register, &(instruction, _)) in body.instructions.iter().enumerate() {
            let own = match instruction {
                Instruction::Index(access) | Instruction::Load { access, .. } => {
                    if steps[access] == 0 { Pace::Block } else { Pace::Point }
                }
                _ => Pace::Launch,
            };
            let pace = instruction.operands().map(|operand| paces[operand]).fold(own, Pace::max);
            for operand in instruction.operands() {
                spread[operand] |= pace == Pace::Point;
                last_use[operand] = register;
            }
            paces.push(pace);
        }
        for result in body.displacement.into_iter().chain([body.value]) {
            (spread[result], last_use[result]) = (true, count);
        }

        let mut slots: Vec<usize> = Vec::with_capacity(count);
        let (mut free, mut fresh) = (Vec::new(), 0..);
        for (register, &(instruction, _)) in body.instructions.iter().enumerate() {
            let reused = if paces[register] == Pace::Launch { None } else { free.pop() };
            slots.extend(reused.or_else(|| fresh.next()));
            for operand in instruction.operands() {
                let dies = last_use[operand] == register && paces[operand] != Pace::Launch;
                if dies && !free.contains(&slots[operand]) {
                    free.push(slots[operand]);
                }
            }
        }
        let width = axis.map_or(1, |axis| launch.extents[axis].min(BLOCK));
        Self { kernel, launch, bindings, arguments, steps, width, paces, spread, slots }
    }

    pub fn is_steady(&self, register: Register) -> bool {
        self.paces[register] != Pace::Point
    }
}

/// The values of one block.
pub(super) struct Block<'a> {
    pub values: &'a [u32],
    /// For a scatter, where each value goes.
    pub displacements: Option<&'a [u32]>,
    /// Nonzero for the points that count, unless all do.
    pub live: Option<&'a [u32]>,
}

/// One thread's registers.
pub(super) struct Evaluator<'a> {
    expression: &'a Expression<'a>,
    scratch: Vec<u32>,
    /// Where each register's values are: in scratch, or still in an input.
    views: Vec<*const u32>,
    live: Vec<u32>,
    all_live: bool,
}

impl<'a> Evaluator<'a> {
    pub fn new(expression: &'a Expression<'a>) -> Self {
        let slots = expression.slots.iter().max().map_or(0, |last| last + 1);
        let mut evaluator = Self {
            expression,
            scratch: vec![0; slots * expression.width + LINE],
            views: vec![std::ptr::null(); expression.slots.len()],
            live: vec![0; expression.width],
            all_live: true,
        };
        for register in (0..expression.paces.len()).filter(|&r| expression.paces[r] == Pace::Launch)
        {
            // SAFETY: an instruction of this pace reads no binding.
            unsafe { evaluator.execute(register, &[], expression.width) };
        }
        evaluator
    }

    /// Evaluates `len` points, where `addresses` has each access's address at the first. `None` if
    /// no point counts.
    ///
    /// # Safety
    /// Nothing may write the words that these points read while the block is in use.
    pub unsafe fn evaluate(&mut self, addresses: &[i32], len: usize) -> Option<Block<'_>> {
        assert!(len <= self.expression.width);
        self.all_live = true;
        for register in 0..self.views.len() {
            if self.expression.paces[register] != Pace::Launch {
                // SAFETY: passed on to the caller.
                unsafe { self.execute(register, addresses, len) }?;
            }
        }
        let body = &self.expression.kernel.body;
        // SAFETY: result registers are spread, so they hold `len` words, and nothing reuses them.
        let view =
            |register: Register| unsafe { std::slice::from_raw_parts(self.views[register], len) };
        Some(Block {
            values: view(body.value),
            displacements: body.displacement.map(view),
            live: (!self.all_live).then(|| &self.live[..len]),
        })
    }

    /// # Safety
    /// As for [`Self::evaluate`], and all earlier registers have been computed for this block.
    unsafe fn execute(&mut self, register: Register, addresses: &[i32], len: usize) -> Option<()> {
        let expression = self.expression;
        let body = &expression.kernel.body;
        let lanes = if expression.is_steady(register) { 1 } else { len };
        let scratch = self.scratch.as_mut_ptr();
        let start = scratch.align_offset(LINE * size_of::<u32>()).min(LINE);
        let slot = scratch.wrapping_add(start + expression.slots[register] * expression.width);
        self.views[register] = slot;
        // SAFETY: the slot lies in scratch, and no operand shares it: slots are freed after use.
        let whole = unsafe { std::slice::from_raw_parts_mut(slot, len) };
        let out = &mut whole[..lanes];
        // SAFETY: an operand of a per-point instruction is spread, and any other has one word.
        let view =
            |operand: Register| unsafe { std::slice::from_raw_parts(self.views[operand], lanes) };
        match body.instructions[register].0 {
            Instruction::Literal(word) => out[0] = word,
            Instruction::Scalar(n) => {
                out[0] = expression.launch.scalars[n].word(expression.arguments)
            }
            Instruction::Index(access) => {
                block::count(out, addresses[access], expression.steps[access])
            }
            Instruction::Unary(op, a) => block::unary(op, body.dtype(a), out, view(a)),
            Instruction::Binary(op, a, b) => {
                block::binary(op, body.dtype(a), out, view(a), view(b))
            }
            Instruction::Select(condition, a, b) => {
                block::select(out, view(condition), view(a), view(b));
            }
            Instruction::Load { access, displacement } => {
                let (first, moves) = match displacement {
                    Some(steady) if expression.is_steady(steady) => {
                        (addresses[access].wrapping_add_unsigned(view(steady)[0]), None)
                    }
                    other => (addresses[access], other.map(view)),
                };
                // SAFETY: passed on to the caller.
                if let Some(in_place) = unsafe { self.load(access, first, moves, out) }? {
                    self.views[register] = in_place;
                }
            }
        }
        if lanes < len && expression.spread[register] {
            block::fill(whole, whole[0]);
        }
        Some(())
    }

    /// Reads into `out`, or points at the words where they already lie side by side. `None` if the
    /// gate shuts out the whole block.
    ///
    /// # Safety
    /// As for [`Self::evaluate`].
    unsafe fn load(
        &mut self,
        access: usize,
        first: i32,
        displacements: Option<&[u32]>,
        out: &mut [u32],
    ) -> Option<Option<*const u32>> {
        let Expression { kernel, launch, bindings, steps, .. } = self.expression;
        let (operand, addressing) = (kernel.operands[access], &launch.accesses[access]);
        let memory = bindings[operand.binding.expect("a load has a binding")];
        let (step, narrow) = (steps[access], operand.narrow.map(|dtype| Narrow { memory, dtype }));
        let [open_from, open_to] = match operand.bounds {
            Bounds::Gated => addressing.gate,
            _ => [i32::MIN, i32::MAX],
        };
        if displacements.is_none() {
            let end = i64::from(first) + i64::from(step) * (out.len() as i64 - 1);
            let (low, high) = (end.min(first.into()), end.max(first.into()));
            if high < open_from.into() || low > open_to.into() {
                return None;
            }
            if low >= 0 && high <= addressing.last.into() {
                if let Some(narrow) = narrow {
                    // SAFETY: passed on to the caller.
                    unsafe { narrow.load(first, step, out) };
                    return Some(None);
                }
                if step == 1 {
                    return Some(Some(memory.part(first as usize, out.len()).as_ptr()));
                }
                for (out, lane) in out.iter_mut().zip(0i32..) {
                    // SAFETY: passed on to the caller.
                    *out = unsafe { memory.get(first + step * lane) };
                }
                return Some(None);
            }
        }
        for (lane, out) in out.iter_mut().enumerate() {
            let address = (first.wrapping_add(step.wrapping_mul(lane as i32)))
                .wrapping_add_unsigned(displacements.map_or(0, |moves| moves[lane]));
            if !(open_from..=open_to).contains(&address) {
                if std::mem::take(&mut self.all_live) {
                    self.live.fill(1);
                }
                self.live[lane] = 0;
            }
            let address = address.clamp(0, addressing.last);
            // SAFETY: passed on to the caller.
            *out =
                unsafe { narrow.map_or_else(|| memory.get(address), |narrow| narrow.get(address)) };
        }
        Some(None)
    }
}

/// The words in a cache line. Scratch starts at one, so that no vector straddles two.
const LINE: usize = 16;
