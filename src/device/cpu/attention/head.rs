//! A launch's operands for one head of keys, and the group of query heads that share it.

use std::ops::Range;

use super::product::Matrix;
use crate::device::cpu::memory::Words;
use crate::device::cpu::narrow::Narrow;
use crate::device::cpu::unbiased;
use crate::graph::DType;
use crate::graph::composite::attention::{Attention, Pass};
use crate::graph::kernel::{Kernel, Launch};

/// One side of the matrix of scores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    /// Its rows are the first query of each head in the group, then the second of each, and so on.
    /// So neighbours see the same keys, and a group fills lanes even if it has one query.
    Queries,
    Keys,
}

impl Side {
    /// The side whose rows a pass gives results for, and the side that it sums over.
    pub fn of(pass: Pass) -> [Self; 2] {
        match pass {
            Pass::Forward | Pass::QueryGradient => [Self::Queries, Self::Keys],
            Pass::KeyGradient => [Self::Keys, Self::Queries],
        }
    }

    pub fn rows(self, launch: &Launch) -> usize {
        let (_, [group, queries, keys]) = split(&launch.extents);
        if self == Self::Queries { group * queries } else { keys }
    }
}

/// The batch axes, and the group, the queries and the keys.
pub(super) fn split<T: Copy>(axes: &[T]) -> (&[T], [T; 3]) {
    let (batch, rest) = axes.split_last_chunk().expect("attention has three axes of its own");
    (batch, *rest)
}

#[derive(Clone, Copy)]
pub(super) struct Addresses {
    first: i32,
    strides: [i32; 3],
    group: usize,
}

impl Addresses {
    /// A row's part of an address. That of a pair is its query's part plus its key's.
    #[inline]
    pub fn part(&self, side: Side, row: usize) -> i32 {
        let along = |axis: usize, at: usize| self.strides[axis].wrapping_mul(at as i32);
        match side {
            Side::Queries => (self.first)
                .wrapping_add(along(0, row % self.group))
                .wrapping_add(along(1, row / self.group)),
            Side::Keys => along(2, row),
        }
    }

    /// The whole address, for an access that varies along one side only.
    #[inline]
    fn of(&self, side: Side, row: usize) -> i32 {
        self.part(side, row).wrapping_add(if side == Side::Keys { self.first } else { 0 })
    }
}

/// An operand in memory.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    memory: Words<'a>,
    narrow: Option<DType>,
    pub addresses: Addresses,
}

/// An operand that nothing writes during the launch.
#[derive(Clone, Copy)]
pub(super) struct Input<'a>(Operand<'a>);

impl Operand<'_> {
    /// # Safety
    /// Nothing may write the row meanwhile.
    #[inline]
    pub unsafe fn read(&self, side: Side, row: usize, to: &mut [f32]) {
        // SAFETY: passed on to the caller.
        unsafe { self.read_at(self.addresses.of(side, row), to) }
    }

    /// # Safety
    /// Nothing may write these elements meanwhile.
    #[inline]
    unsafe fn read_at(&self, first: i32, to: &mut [f32]) {
        let (memory, words) = (self.memory, bytemuck::cast_slice_mut(to));
        // SAFETY: passed on to the caller.
        unsafe {
            match self.narrow {
                Some(dtype) => Narrow { memory, dtype }.load_row(first, 1, words),
                None => words.copy_from_slice(memory.slice(first as usize, words.len())),
            }
        }
    }

    /// # Safety
    /// Nothing else may touch the row meanwhile.
    #[inline]
    pub unsafe fn write(&self, side: Side, row: usize, from: &[f32]) {
        let (memory, first) = (self.memory, self.addresses.of(side, row));
        let words = bytemuck::cast_slice(from);
        // SAFETY: passed on to the caller.
        unsafe {
            match self.narrow {
                Some(dtype) => Narrow { memory, dtype }.store_row(first, 1, words),
                None => memory.slice_mut(first as usize, words.len()).copy_from_slice(words),
            }
        }
    }

    /// Multiplies a row of `f32` by `share`, and adds to it.
    ///
    /// # Safety
    /// Nothing else may touch the row meanwhile.
    #[inline]
    pub unsafe fn add(&self, side: Side, row: usize, share: f32, terms: &[f32]) {
        let first = self.addresses.of(side, row) as usize;
        // SAFETY: passed on to the caller.
        let words = unsafe { self.memory.slice_mut(first, terms.len()) };
        let sums: &mut [f32] = bytemuck::cast_slice_mut(words);
        sums.iter_mut().for_each(|sum| *sum *= share);
        unbiased::add_each(sums, terms, 0);
    }
}

impl<'a> Input<'a> {
    pub fn addresses(&self) -> Addresses {
        self.0.addresses
    }

    /// The element at an address, widened if it is a 16-bit float.
    #[inline(always)]
    fn word_at(&self, address: i32) -> u32 {
        let Operand { memory, narrow, .. } = self.0;
        // SAFETY: nothing writes an input.
        unsafe {
            match narrow {
                Some(dtype) => Narrow { memory, dtype }.get(address),
                None => memory.get(address),
            }
        }
    }

    /// The elements of one key after another from an address on, as a mask has them.
    #[inline]
    pub fn read_along_keys(&self, first: i32, to: &mut [f32]) {
        let step = self.0.addresses.strides[2];
        if step == 1 {
            // SAFETY: nothing writes an input.
            return unsafe { self.0.read_at(first, to) };
        }
        for (element, n) in to.iter_mut().zip(0..) {
            *element = f32::from_bits(self.word_at(first.wrapping_add(step.wrapping_mul(n))));
        }
    }

    /// A row's first element.
    #[inline]
    pub fn word(&self, side: Side, row: usize) -> u32 {
        self.word_at(self.0.addresses.of(side, row))
    }

    #[inline]
    pub fn read(&self, side: Side, row: usize, to: &mut [f32]) {
        // SAFETY: nothing writes an input.
        unsafe { self.0.read(side, row, to) }
    }

    /// The rows of some keys where they lie, if a product can read them there.
    pub fn in_place(&self, keys: Range<usize>, width: usize) -> Option<Matrix<'a>> {
        let Operand { memory, narrow: None, addresses } = self.0 else { return None };
        let stride = usize::try_from(addresses.strides[2]).ok()?;
        let first = addresses.of(Side::Keys, keys.start) as usize;
        // SAFETY: nothing writes an input's binding.
        let words = unsafe { memory.slice(first, (keys.len() - 1) * stride + width) };
        let elements = bytemuck::cast_slice(words);
        Some(Matrix { elements, shape: [keys.len(), width], strides: [stride, 1] })
    }
}

/// What the gradients need to know of a query.
#[derive(Clone, Copy)]
pub(super) struct Upstream<T> {
    pub shift: T,
    /// What turns an exponential into a weight.
    pub normaliser: T,
    pub delta: T,
}

/// What a row's exponentials are divided by. Their total is at least 1, unless the row sees nothing.
pub(super) const LEAST_TOTAL: f32 = 0.5;

pub(super) struct Head<'a> {
    pub attention: Attention,
    pub accumulates: bool,
    /// The second is the first again if the pass has only one.
    pub results: [Operand<'a>; 2],
    queries: Input<'a>,
    keys: Input<'a>,
    values: Input<'a>,
    upstream: Option<[Input<'a>; 3]>,
    pub mask: Option<Input<'a>>,
    documents: Option<[Input<'a>; 2]>,
    pub distance: Addresses,
    pub position: Addresses,
}

impl<'a> Head<'a> {
    /// The head at a row-major position in the batch.
    ///
    /// # Safety
    /// Nothing may write the bindings of the launch's inputs while it is in use.
    pub unsafe fn new(
        attention: Attention,
        kernel: &Kernel,
        launch: &Launch,
        bindings: &[Words<'a>],
        number: usize,
    ) -> Self {
        let (batch, [group, ..]) = split(&launch.extents);
        let addresses = |access: usize| {
            let (outer, strides) = split(&launch.accesses[access].strides);
            let (mut first, mut rest) = (launch.accesses[access].offset, number);
            for (extent, stride) in batch.iter().zip(outer).rev() {
                first = first.wrapping_add(stride.wrapping_mul((rest % extent) as i32));
                rest /= extent;
            }
            Addresses { first, strides, group }
        };
        let operand = |access: usize| Operand {
            memory: bindings[kernel.operands[access].binding.expect("it is in memory")],
            narrow: kernel.operands[access].narrow,
            addresses: addresses(access),
        };
        let (input, accesses) = (|access| Input(operand(access)), attention.accesses());
        Self {
            attention,
            accumulates: launch.accumulate,
            results: [0, attention.results() - 1].map(operand),
            queries: input(accesses.queries),
            keys: input(accesses.keys),
            values: input(accesses.values),
            upstream: accesses.upstream.map(|all| all.map(input)),
            mask: accesses.mask.map(input),
            documents: accesses.documents.map(|both| both.map(input)),
            distance: addresses(accesses.distance),
            position: addresses(accesses.position),
        }
    }

    /// A side's factor in the scores, and its factor in the weights' gradient.
    pub fn factors(&self, side: Side) -> (Input<'a>, Option<Input<'a>>) {
        match side {
            Side::Queries => (self.queries, self.upstream.map(|[gradient, ..]| gradient)),
            Side::Keys => (self.keys, Some(self.values)),
        }
    }

    /// Without documents, every row is in the same one.
    #[inline]
    pub fn document(&self, side: Side, row: usize) -> u32 {
        self.documents.as_ref().map_or(0, |both| both[side as usize].word(side, row))
    }

    pub fn upstream(&self, query: usize) -> Upstream<f32> {
        let [_, statistics, delta] = self.upstream.as_ref().expect("it is a gradient's pass");
        let mut pair = [0.0; 2];
        statistics.read(Side::Queries, query, &mut pair);
        let [shift, total] = pair;
        let delta = f32::from_bits(delta.word(Side::Queries, query));
        Upstream { shift, normaliser: 1.0 / total.max(LEAST_TOTAL), delta }
    }
}
