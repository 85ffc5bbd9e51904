//! One thread's registers, and the running of an [`Expression`] in them.

use std::ptr::slice_from_raw_parts;

use super::block::{self, Lanes};
use super::blocking::{PerAccess, Span};
use super::branches::sides_taken;
use super::cache_line::{self, LINE};
use super::expression::{Expression, PerRegister, Step};
use super::narrow::Narrow;
use super::prefetch::Prefetcher;
use crate::graph::kernel::{Bounds, Instruction, RESULT, Register};
use crate::graph::{BinaryOp, DType};

/// The values of one block.
pub(super) struct Block<'a> {
    pub values: &'a [u32],
    /// For a scatter, where each value goes.
    pub displacements: Option<&'a [u32]>,
    /// Nonzero for the points that count, unless all do.
    pub live: Option<&'a [u32]>,
}

/// No point of a block counts, because a gate shuts them all out.
struct Shut;

pub(super) struct Evaluator<'a> {
    expression: &'a Expression<'a>,
    scratch: Vec<u32>,
    /// Where each register's words are: in scratch, or still in an input.
    views: PerRegister<*const [u32]>,
    /// For a condition, the [sides](super::branches::Guard::side) that any point of the block may take.
    taken: PerRegister<[bool; 2]>,
    /// The addresses that the steady registers were computed from, if they have been.
    steady_addresses: Option<PerAccess<i32>>,
    /// Empty if all points count.
    live: Vec<u32>,
}

impl<'a> Evaluator<'a> {
    pub fn new(expression: &'a Expression<'a>) -> Self {
        let registers = expression.kernel.body.instructions.len();
        Self {
            expression,
            scratch: vec![0; expression.scratch_len + LINE],
            views: PerRegister::from_elem(&[] as *const [u32], registers),
            taken: PerRegister::from_elem([true; 2], registers),
            steady_addresses: None,
            live: Vec::new(),
        }
    }

    /// Evaluates a block, where `addresses` has each access's address at its first point. `None` if
    /// no point counts.
    ///
    /// # Safety
    /// Nothing may write the words that these points read while the block is in use.
    pub unsafe fn evaluate(
        &mut self,
        addresses: &[i32],
        span: Span,
        prefetcher: &Prefetcher,
    ) -> Option<Block<'_>> {
        let expression = self.expression;
        assert!(span.len() <= expression.whole.len());
        self.live.clear();
        // SAFETY: passed on to the caller. Each step comes after those of its operands.
        unsafe {
            self.update_steady_registers(addresses).ok()?;
            for (turn, step) in expression.varying.iter().enumerate() {
                prefetcher.request(addresses, turn);
                if step.guard.is_some_and(|guard| !self.taken[guard.condition][guard.side]) {
                    self.taken[step.register] = [false; 2];
                } else {
                    self.execute(step, addresses, span).ok()?;
                }
            }
        }
        let body = &expression.kernel.body;
        let [value, displacement] = expression.spread.map(|slot| slot.map(|slot| self.slot(slot)));
        let result = |register: Register, spread: Option<*mut u32>| {
            let first = spread.map_or(self.views[register].cast(), <*mut u32>::cast_const);
            // SAFETY: a result has a word for each point, and nothing reuses its slot.
            unsafe { std::slice::from_raw_parts(first, span.len()) }
        };
        Some(Block {
            values: result(body.value, value),
            displacements: body.displacement.map(|register| result(register, displacement)),
            live: (!self.live.is_empty()).then_some(&self.live),
        })
    }

    fn slot(&mut self, slot: usize) -> *mut u32 {
        let scratch = self.scratch.as_mut_ptr();
        scratch.wrapping_add(cache_line::lead(scratch) + slot)
    }

    /// Computes them, unless they were for an earlier block with the same addresses.
    ///
    /// # Safety
    /// As for [`Self::evaluate`].
    unsafe fn update_steady_registers(&mut self, addresses: &[i32]) -> Result<(), Shut> {
        let Expression { steady, steady_accesses, spread, kernel, whole, .. } = self.expression;
        let wanted = steady_accesses.iter().map(|&access| addresses[access]);
        if self
            .steady_addresses
            .as_ref()
            .is_some_and(|known| known.iter().copied().eq(wanted.clone()))
        {
            return Ok(());
        }
        self.steady_addresses = None;
        for step in steady {
            // SAFETY: passed on to the caller.
            unsafe { self.execute(step, addresses, Span::POINT) }?;
        }
        for (register, slot) in
            [Some(kernel.body.value), kernel.body.displacement].into_iter().zip(spread)
        {
            if let Some((register, slot)) = register.zip(*slot) {
                // SAFETY: the register has its word, and the slot has room for a block.
                unsafe {
                    let word = (*self.views[register])[0];
                    block::fill(std::slice::from_raw_parts_mut(self.slot(slot), whole.len()), word);
                }
            }
        }
        self.steady_addresses = Some(wanted.collect());
        Ok(())
    }

    /// # Safety
    /// As for [`Self::evaluate`], and the operands that it needs have been computed for this block.
    #[inline(always)]
    unsafe fn execute(&mut self, step: &Step, addresses: &[i32], span: Span) -> Result<(), Shut> {
        let expression = self.expression;
        // SAFETY: the slot has room for the span, and no operand shares it: slots are freed after use.
        let out = unsafe { std::slice::from_raw_parts_mut(self.slot(step.slot), span.len()) };
        // SAFETY: passed on to the caller.
        let words = |operand: Register| unsafe { &*self.views[operand] };
        let lanes = |operand: Register| match words(operand) {
            &[word] => Lanes::All(word),
            words => Lanes::Each(words),
        };
        let mut in_place = None;
        match step.instruction {
            Instruction::Literal(word) => out[0] = word,
            Instruction::Scalar(n) => {
                out[0] = expression.launch.scalars[n].word(expression.arguments)
            }
            Instruction::Index(access) => {
                let (first, spacing) = (addresses[access], expression.spacings[access]);
                let (offsets, by) =
                    (&expression.offsets[access], Lanes::All(first.cast_unsigned()));
                match !offsets.is_empty() && span.width == expression.whole.width {
                    true => block::binary(BinaryOp::Add, DType::I32, out, Lanes::Each(offsets), by),
                    false => block::count(out, spacing.joined(span).width, first, spacing),
                }
            }
            Instruction::Unary(op, a) => block::unary(op, step.dtype, out, words(a)),
            Instruction::Binary(op, a, b) => block::binary(op, step.dtype, out, lanes(a), lanes(b)),
            Instruction::Select(condition, a, b) => match (lanes(condition), self.taken[condition])
            {
                (Lanes::Each(conditions), [true, true]) => {
                    block::select(out, conditions, lanes(a), lanes(b))
                }
                _ => block::copy(out, lanes(if words(condition)[0] != 0 { a } else { b })),
            },
            Instruction::Load { access, displacement } => {
                let (first, moves) = match displacement.map(lanes) {
                    None => (addresses[access], None),
                    Some(Lanes::All(by)) => (addresses[access].wrapping_add_unsigned(by), None),
                    Some(Lanes::Each(moves)) => (addresses[access], Some(moves)),
                };
                // SAFETY: passed on to the caller.
                in_place = unsafe { self.load(access, first, moves, span, out) }?;
            }
        }
        let view = slice_from_raw_parts(in_place.unwrap_or(out.as_ptr()), out.len());
        self.views[step.register] = view;
        // SAFETY: these words have just been computed.
        let words = unsafe { &*view };
        self.taken[step.register] = if step.decides { sides_taken(words) } else { [true; 2] };
        Ok(())
    }

    /// Reads into `out`, or points at the words where they already lie side by side.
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
    ) -> Result<Option<*const u32>, Shut> {
        let Expression { kernel, launch, bindings, spacings, .. } = self.expression;
        let (operand, addressing) = (kernel.operands[access], &launch.accesses[access]);
        let memory = bindings[operand.binding.expect("a load has a binding")];
        let (spacing, narrow) =
            (spacings[access], operand.narrow.map(|dtype| Narrow { memory, dtype }));
        let [open_from, open_to] = match operand.bounds {
            Bounds::Gated => addressing.gate,
            _ => [i32::MIN, i32::MAX],
        };
        let [low, high] = spacing.reach(first, span);
        if displacements.is_none() && (high < open_from.into() || low > open_to.into()) {
            return Err(Shut);
        }
        if displacements.is_none() && low >= 0 && high <= addressing.last.into() {
            // The result's own memory could not be stored from where it lies.
            let is_result = operand.binding == Some(RESULT)
                && matches!(
                    kernel.body.instructions[kernel.body.value].0,
                    Instruction::Load { .. }
                );
            if narrow.is_none() && spacing.step == 1 && spacing.is_even(span) && !is_result {
                return Ok(Some(memory.part(first as usize, out.len()).as_ptr()));
            }
            // SAFETY: passed on to the caller.
            unsafe {
                match narrow {
                    Some(narrow) => narrow.load(first, spacing, span, out),
                    None => memory.load(first, spacing, span, out),
                }
            }
            return Ok(None);
        }
        let len = out.len();
        for (lane, (out, address)) in out.iter_mut().zip(spacing.addresses(first, span)).enumerate()
        {
            let address =
                address.wrapping_add_unsigned(displacements.map_or(0, |moves| moves[lane]));
            if !(open_from..=open_to).contains(&address) {
                self.live.resize(len, 1);
                self.live[lane] = 0;
            }
            let address = address.clamp(0, addressing.last);
            // SAFETY: passed on to the caller.
            *out =
                unsafe { narrow.map_or_else(|| memory.get(address), |narrow| narrow.get(address)) };
        }
        Ok(None)
    }
}
