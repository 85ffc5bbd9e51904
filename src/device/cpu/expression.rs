//! Evaluates a fused expression for a block of neighbouring points at a time.
//!
//! A block stays in the first-level cache, so choosing each instruction costs little beside running
//! it, and memory is read once however long the expression is.

use super::block;
use super::blocking::{Blocking, Span};
use super::branches::{self, Guard};
use super::memory::Words;
use super::narrow::Narrow;
use super::strided::Spacing;
use crate::graph::kernel::{Bounds, Instruction, Kernel, Launch, RESULT, Register};

/// How often a register's value changes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pace {
    Launch,
    Block,
    Point,
}

/// A launch's expression, arranged for blocks of one shape.
pub(super) struct Expression<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    bindings: &'a [Words<'a>],
    arguments: &'a [u32],
    /// One for each access.
    pub spacings: Vec<Spacing>,
    whole: Span,
    /// The words in a block of scratch memory.
    room: usize,
    /// For each [`Instruction::Index`] whose rows lie apart, its points' distances from the first.
    offsets: Vec<Vec<u32>>,
    paces: Vec<Pace>,
    guards: Vec<Option<Guard>>,
    /// Whether a register is the condition of a guard.
    decides: Vec<bool>,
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
        blocking: Blocking,
    ) -> Self {
        let (whole, accesses) = (blocking.whole(), launch.accesses.iter());
        let spacings: Vec<Spacing> = accesses.map(|access| blocking.spacing(&access.strides)).collect();
        let moves = |access: usize| spacings[access].step != 0 || spacings[access].jump != 0;
        let body = &kernel.body;
        let count = body.instructions.len();
        let mut paces: Vec<Pace> = Vec::with_capacity(count);
        let mut spread = vec![false; count];
        let mut last_use = vec![0; count];
        for (register, &(instruction, _)) in body.instructions.iter().enumerate() {
            let own = match instruction {
                Instruction::Index(access) | Instruction::Load { access, .. } => {
                    if moves(access) { Pace::Point } else { Pace::Block }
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
        let offsets = spacings.iter().zip(&kernel.operands).map(|(spacing, operand)| {
            let is_listed = operand.binding.is_none() && !spacing.is_even(whole);
            let count = if is_listed { whole.len() } else { 0 };
            spacing.addresses(0, whole).take(count).map(i32::cast_unsigned).collect()
        });
        let (offsets, room) = (offsets.collect(), whole.len().next_multiple_of(LINE));
        let (mut guards, mut decides) = (branches::guards(kernel), vec![false; count]);
        for (guard, _) in guards.iter_mut().zip(&paces).filter(|&(_, &pace)| pace == Pace::Launch) {
            *guard = None;
        }
        guards.iter().flatten().for_each(|guard| decides[guard.condition] = true);
        Self { kernel, launch, bindings, arguments, spacings, whole, room, offsets, paces, guards, decides, spread, slots }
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
    /// For a condition, the [sides](Guard::side) that any point of the block may take.
    taken: Vec<[bool; 2]>,
    live: Vec<u32>,
    all_live: bool,
}

impl<'a> Evaluator<'a> {
    pub fn new(expression: &'a Expression<'a>) -> Self {
        let slots = expression.slots.iter().max().map_or(0, |last| last + 1);
        let mut evaluator = Self {
            expression,
            scratch: vec![0; slots * expression.room + LINE],
            views: vec![std::ptr::null(); expression.slots.len()],
            taken: vec![[true; 2]; expression.slots.len()],
            live: Vec::new(),
            all_live: true,
        };
        for register in (0..expression.paces.len()).filter(|&r| expression.paces[r] == Pace::Launch)
        {
            // SAFETY: an instruction of this pace reads no binding.
            unsafe { evaluator.execute(register, &[], expression.whole) };
        }
        evaluator
    }

    /// Evaluates a block, where `addresses` has each access's address at the first. `None` if
    /// no point counts.
    ///
    /// # Safety
    /// Nothing may write the words that these points read while the block is in use.
    pub unsafe fn evaluate(&mut self, addresses: &[i32], span: Span) -> Option<Block<'_>> {
        let len = span.len();
        assert!(len <= self.expression.whole.len());
        self.all_live = true;
        for register in 0..self.views.len() {
            if self.expression.guards[register].is_some_and(|g| !self.taken[g.condition][g.side]) {
                self.taken[register] = [false; 2];
            } else if self.expression.paces[register] != Pace::Launch {
                // SAFETY: passed on to the caller.
                unsafe { self.execute(register, addresses, span) }?;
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
    unsafe fn execute(&mut self, register: Register, addresses: &[i32], span: Span) -> Option<()> {
        let (expression, len) = (self.expression, span.len());
        let body = &expression.kernel.body;
        let span = if expression.is_steady(register) { Span::POINT } else { span };
        let lanes = span.len();
        let scratch = self.scratch.as_mut_ptr();
        let start = scratch.align_offset(LINE * size_of::<u32>()).min(LINE);
        let slot = scratch.wrapping_add(start + expression.slots[register] * expression.room);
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
                let (first, spacing, offsets) = (addresses[access], expression.spacings[access], &expression.offsets[access]);
                match !offsets.is_empty() && span.width == expression.whole.width {
                    true => block::shift(out, offsets, first),
                    false => block::count(out, spacing.joined(span).width, first, spacing),
                }
            }
            Instruction::Unary(op, a) => block::unary(op, body.dtype(a), out, view(a)),
            Instruction::Binary(op, a, b) => {
                block::binary(op, body.dtype(a), out, view(a), view(b))
            }
            Instruction::Select(condition, a, b) => match self.taken[condition] {
                [true, true] => block::select(out, view(condition), view(a), view(b)),
                [_, is_true] => out.copy_from_slice(view(if is_true { a } else { b })),
            },
            Instruction::Load { access, displacement } => {
                let (first, moves) = match displacement {
                    Some(steady) if expression.is_steady(steady) => {
                        (addresses[access].wrapping_add_unsigned(view(steady)[0]), None)
                    }
                    other => (addresses[access], other.map(view)),
                };
                // SAFETY: passed on to the caller.
                if let Some(in_place) = unsafe { self.load(access, first, moves, span, out) }? {
                    self.views[register] = in_place;
                }
            }
        }
        if expression.decides[register] {
            // SAFETY: the register has just been given this many words.
            let conditions = unsafe { std::slice::from_raw_parts(self.views[register], lanes) };
            self.taken[register] = branches::sides_taken(conditions);
        } else {
            self.taken[register] = [true; 2];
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
        span: Span,
                out: &mut [u32],
    ) -> Option<Option<*const u32>> {
        let Expression { kernel, launch, bindings, spacings, .. } = self.expression;
        let (operand, addressing) = (kernel.operands[access], &launch.accesses[access]);
        let memory = bindings[operand.binding.expect("a load has a binding")];
        let (spacing, narrow) = (spacings[access], operand.narrow.map(|dtype| Narrow { memory, dtype }));
        let [open_from, open_to] = match operand.bounds {
            Bounds::Gated => addressing.gate,
            _ => [i32::MIN, i32::MAX],
        };
        if displacements.is_none() {
            let [low, high] = spacing.reach(first, span);
            if high < open_from.into() || low > open_to.into() {
                return None;
            }
            if low >= 0 && high <= addressing.last.into() {
                // A block that is the result's own memory could not be stored from there.
                let (value, _) = kernel.body.instructions[kernel.body.value];
                let is_result = operand.binding == Some(RESULT) && matches!(value, Instruction::Load { .. });
                // SAFETY: passed on to the caller.
                unsafe {
                    match narrow {
                        Some(narrow) => {
                            let rows = out.chunks_mut(spacing.joined(span).width);
                            for (start, row) in spacing.rows(first).zip(rows) {
                                narrow.load(start, spacing.step, row);
                            }
                        }
                        None if spacing.step == 1 && spacing.is_even(span) && !is_result => {
                            return Some(Some(memory.part(first as usize, out.len()).as_ptr()));
                        }
                        None => memory.load(first, spacing, span, out),
                    }
                }
                return Some(None);
            }
        }
        for (lane, (out, address)) in out.iter_mut().zip(spacing.addresses(first, span)).enumerate() {
            let address = address.wrapping_add_unsigned(displacements.map_or(0, |moves| moves[lane]));
            if !(open_from..=open_to).contains(&address) {
                if std::mem::take(&mut self.all_live) {
                    self.live.splice(.., std::iter::repeat_n(1, span.len()));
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
