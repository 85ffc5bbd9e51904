//! A launch's fused expression, arranged to be evaluated for a block of neighbouring points at a time.
//!
//! A block stays in the first-level cache, so choosing each instruction costs little beside running
//! it, and memory is read once however long the expression is.

use super::blocking::{Blocking, PerAccess, Span};
use super::branches::{self, Guard};
use super::cache_line::{self, LINE};
use super::memory::Words;
use super::strided::Spacing;
use crate::graph::DType;
use crate::graph::kernel::{Instruction, Kernel, Launch, Register};

/// A list with an entry for each register. Most launches are set up without allocating one.
pub(super) type PerRegister<T> = smallvec::SmallVec<[T; 32]>;

/// An instruction, and where its values go.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub register: Register,
    pub instruction: Instruction,
    /// The type of its first operand.
    pub dtype: DType,
    /// Where its words start in scratch memory.
    pub slot: usize,
    pub guard: Option<Guard>,
    /// Whether it is the condition of a guard.
    pub decides: bool,
}

pub(super) struct Expression<'a> {
    pub kernel: &'a Kernel,
    pub launch: &'a Launch,
    pub bindings: &'a [Words<'a>],
    pub arguments: &'a [u32],
    /// One for each access.
    pub spacings: PerAccess<Spacing>,
    pub whole: Span,
    /// The steps that have one value for a whole block, and the accesses that they depend on.
    pub steady: Vec<Step>,
    pub steady_accesses: PerAccess<usize>,
    /// The steps that have a value for each point.
    pub varying: Vec<Step>,
    /// The slots in which the value and the displacement are repeated, if they are steady.
    pub spread: [Option<usize>; 2],
    /// For each [`Instruction::Index`] whose rows lie apart, its points' distances from the first.
    pub offsets: PerAccess<Vec<u32>>,
    pub scratch_len: usize,
}

impl<'a> Expression<'a> {
    pub fn new(
        kernel: &'a Kernel,
        launch: &'a Launch,
        bindings: &'a [Words<'a>],
        arguments: &'a [u32],
        blocking: Blocking,
    ) -> Self {
        let (body, whole, accesses) = (&kernel.body, blocking.whole(), launch.accesses.iter());
        let spacings: PerAccess<Spacing> = accesses.map(|a| blocking.spacing(&a.strides)).collect();
        let count = body.instructions.len();
        let (mut varies, mut last_use) = (PerRegister::new(), PerRegister::from_elem(0, count));
        let mut steady_accesses = PerAccess::new();
        for (register, &(instruction, _)) in body.instructions.iter().enumerate() {
            let mut own = instruction.operands().any(|operand| varies[operand]);
            if let Instruction::Index(access) | Instruction::Load { access, .. } = instruction {
                own |= spacings[access].step != 0 || spacings[access].jump != 0;
                steady_accesses.extend((!own).then_some(access));
            }
            varies.push(own);
            instruction.operands().for_each(|operand| last_use[operand] = register);
        }
        let results = [Some(body.value), body.displacement];
        results.iter().flatten().for_each(|&result| last_use[result] = count);

        // Each steady register has a word. The others share a few blocks, which thus stay in cache.
        let (first_block, room) = (count.next_multiple_of(LINE), cache_line::pitch(whole.len()));
        let (mut free, mut fresh) = (PerRegister::new(), (first_block..).step_by(room));
        let mut fresh = || fresh.next().expect("the range has no end");
        let guards = branches::guards(kernel, &varies);
        let mut steps: Vec<Step> = Vec::with_capacity(count);
        for (register, &(instruction, dtype)) in body.instructions.iter().enumerate() {
            steps.push(Step {
                register,
                instruction,
                dtype: instruction.operands().next().map_or(dtype, |first| body.dtype(first)),
                slot: if varies[register] {
                    free.pop().unwrap_or_else(&mut fresh)
                } else {
                    register
                },
                guard: guards[register],
                decides: false,
            });
            if let Some(guard) = guards[register] {
                steps[guard.condition].decides = true;
            }
            for operand in instruction.operands().filter(|&operand| varies[operand]) {
                if last_use[operand] == register && !free.contains(&steps[operand].slot) {
                    free.push(steps[operand].slot);
                }
            }
        }
        let spread =
            results.map(|result| result.filter(|&result| !varies[result]).map(|_| fresh()));
        let mut varying = Vec::with_capacity(count);
        varying.extend(steps.extract_if(.., |step| varies[step.register]));
        let steady = steps;

        let offsets = spacings.iter().zip(&kernel.operands).map(|(spacing, operand)| {
            let is_listed = operand.binding.is_none() && !spacing.is_even(whole);
            let count = if is_listed { whole.len() } else { 0 };
            spacing.addresses(0, whole).take(count).map(i32::cast_unsigned).collect()
        });
        let (offsets, scratch_len) = (offsets.collect(), fresh());
        Self {
            kernel,
            launch,
            bindings,
            arguments,
            spacings,
            whole,
            steady,
            steady_accesses,
            varying,
            spread,
            offsets,
            scratch_len,
        }
    }
}
