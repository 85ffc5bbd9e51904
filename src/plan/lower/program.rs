//! A step after fusion: values that exist in memory, and the loop nests that compute them.

use std::ops::Range;
use std::sync::Arc;

use super::{Call, Credit, Reason};
use crate::graph::kernel::{Body, Bounds, Instruction, KernelKind, RESULT, Scalar};
use crate::graph::{DType, Hint, NodeId, shape};
use crate::plan::Check;

pub(crate) type ValueId = usize;
pub(in crate::plan) type OperationId = usize;

/// Where a value lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Storage {
    /// In the pages of the step's n-th source, before any update.
    Source(usize),
    /// In those same pages, after the update.
    Updated(usize),
    /// In new pages: the graph's outputs, then its index checks.
    Output(usize),
    Arena,
}

impl Storage {
    /// The storage that names the same memory before the step.
    pub fn before_update(self) -> Self {
        if let Self::Updated(source) = self { Self::Source(source) } else { self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub storage: Storage,
    /// See [`Op::Transient`](crate::graph::Op::Transient).
    pub transient: bool,
    pub hint: Option<Hint>,
    /// Whether its storage is in the offload tier, so that kernels see it only in the arena.
    pub streamed: bool,
    /// The node of the original graph that it stands for.
    pub origin: NodeId,
    pub reason: Reason,
    /// It is cut only at multiples of this, so that a composite finds its rows whole.
    pub grain: usize,
}

impl Value {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The boundaries of pieces that have at most `limit` elements, or one grain.
    pub fn cuts(&self, limit: usize) -> Vec<usize> {
        let limit = limit.max(self.grain);
        Some(shape::cuts(&self.shape, limit))
            .filter(|cuts| cuts.iter().all(|cut| cut.is_multiple_of(self.grain)))
            .unwrap_or_else(|| shape::cuts(&[self.len() / self.grain, self.grain], limit))
    }
}

/// How a loop nest addresses a value, in row-major elements of the whole value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::plan) struct Access {
    /// `None` where the address itself is wanted.
    pub value: Option<ValueId>,
    pub offset: i64,
    pub strides: Vec<i64>,
    pub bounds: Bounds,
    /// The least and the most that index data, or the position in a composite's row, can add.
    pub reach: [i64; 2],
    pub overhangs: Vec<Overhang>,
}

/// An axis of a padded value that an access runs off the ends of. What it reads there is not used,
/// so those points tie it to no other piece.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::plan) struct Overhang {
    /// The position along that axis.
    pub position: Access,
    pub length: i64,
    pub stride: i64,
}

impl Access {
    pub fn plain(value: ValueId, strides: Vec<i64>) -> Self {
        Self { value: Some(value), ..Self::position(0, strides) }
    }

    pub fn position(offset: i64, strides: Vec<i64>) -> Self {
        Self {
            value: None,
            offset,
            strides,
            bounds: Bounds::Inside,
            reach: [0, 0],
            overhangs: Vec::new(),
        }
    }

    /// For a composite's access, how many neighbouring elements each point has.
    pub fn row_width(&self) -> usize {
        self.reach[1] as usize + 1
    }

    /// Applies a change of the nest's axes.
    pub fn change_strides(&mut self, change: &impl Fn(&mut Vec<i64>)) {
        change(&mut self.strides);
        self.overhangs.iter_mut().for_each(|overhang| change(&mut overhang.position.strides));
    }

    /// The address at the first point of a box.
    pub fn start(&self, ranges: &[Range<usize>]) -> i64 {
        let steps = self.strides.iter().zip(ranges);
        self.offset + steps.map(|(stride, range)| stride * range.start as i64).sum::<i64>()
    }

    /// The lowest and highest address that matters over a box.
    pub fn footprint(&self, ranges: &[Range<usize>]) -> [i64; 2] {
        let start = self.start(ranges);
        let [mut low, mut high] = self.reach.map(|reach| start + reach);
        for (stride, range) in self.strides.iter().zip(ranges) {
            let span = stride * (range.len() as i64 - 1);
            low += span.min(0);
            high += span.max(0);
        }
        if self.overhangs.is_empty() {
            return [low, high];
        }
        let [least, most] = self.footprint_without_overhangs(ranges);
        let low = low.max(least);
        [low, high.min(most).max(low)]
    }

    /// Another bound: the axes that stay inside, plus each overhanging axis clamped on its own.
    fn footprint_without_overhangs(&self, ranges: &[Range<usize>]) -> [i64; 2] {
        let mut inside = Self::position(self.offset, self.strides.clone());
        let mut clamped = [0; 2];
        for Overhang { position, length, stride } in &self.overhangs {
            inside.offset -= stride * position.offset;
            for (total, part) in inside.strides.iter_mut().zip(&position.strides) {
                *total -= stride * part;
            }
            for (sum, end) in clamped.iter_mut().zip(position.footprint(ranges)) {
                *sum += stride * end.clamp(0, length - 1);
            }
        }
        let [low, high] = inside.footprint(ranges);
        [low + clamped[0], high + clamped[1]]
    }

    /// Whether each point has the same address in both, so that one may overwrite the other.
    pub fn coincides_with(&self, other: &Self) -> bool {
        [self.bounds, other.bounds] == [Bounds::Inside; 2]
            && (self.offset, &self.strides) == (other.offset, &other.strides)
    }
}

/// A loop nest that computes one whole value, or all the results of a composite.
#[derive(Clone, Debug)]
pub(in crate::plan) struct Operation {
    pub kind: KernelKind,
    pub body: Arc<Body>,
    pub extents: Vec<usize>,
    /// How many leading axes tell results apart.
    pub parallel: usize,
    /// The results first.
    pub accesses: Vec<Access>,
    pub scalars: Vec<Scalar>,
    pub credit: Arc<Credit>,
    pub call: Option<Arc<Call>>,
}

impl Operation {
    pub fn copy(from: ValueId, to: ValueId, len: usize, dtype: DType) -> Self {
        let load = Instruction::Load { access: 1, displacement: None };
        Self {
            kind: KernelKind::Map,
            body: Arc::new(Body::single(load, dtype)),
            extents: vec![len],
            parallel: 1,
            accesses: vec![Access::plain(to, vec![1]), Access::plain(from, vec![1])],
            scalars: Vec::new(),
            credit: Arc::default(),
            call: None,
        }
    }

    /// The first result. Only a composite has more.
    pub fn result(&self) -> ValueId {
        self.accesses[RESULT].value.expect("the result access names a value")
    }

    pub fn result_count(&self) -> usize {
        self.call.as_ref().map_or(1, |call| call.signature.results.len())
    }

    pub fn results(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.accesses[..self.result_count()].iter().filter_map(|access| access.value)
    }

    pub fn reads(&self) -> &[Access] {
        &self.accesses[self.result_count()..]
    }

    /// The values that it reads, each once.
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> + '_ {
        let reads = self.reads();
        reads.iter().enumerate().filter_map(|(position, access)| {
            access.value.filter(|_| reads[..position].iter().all(|seen| seen.value != access.value))
        })
    }

    /// Whether the result may take the place of `input` while it is being read.
    pub fn can_overwrite(&self, input: ValueId) -> bool {
        let mut reads = self.reads().iter().filter(|access| access.value == Some(input));
        reads
            .all(|read| self.kind == KernelKind::Map && read.coincides_with(&self.accesses[RESULT]))
    }

    /// Floating-point operations at each point of the nest.
    pub fn flops_per_point(&self) -> u64 {
        let arithmetic = self.body.instructions.iter().filter(|(instruction, dtype)| {
            *dtype == DType::F32
                && matches!(instruction, Instruction::Unary(..) | Instruction::Binary(..))
        });
        arithmetic.count() as u64
            + match self.kind {
                KernelKind::Map
                | KernelKind::Attention(_)
                | KernelKind::Custom
                | KernelKind::Chain => 0,
                KernelKind::Reduce(_) | KernelKind::Scatter => 1,
                KernelKind::Matmul => 2,
            }
    }

    /// Operations of any type at each point of the nest.
    pub fn work_per_point(&self) -> u64 {
        (self.body.instructions.len() as u64).max(2)
    }

    /// Whether `axis` has a fixed role, and so stays even at length one.
    pub fn is_fixed_axis(&self, axis: usize) -> bool {
        self.kind == KernelKind::Matmul && axis + 3 >= self.extents.len()
    }

    /// Whether points along `axis` add to one result. For a product, batch axes may as well.
    pub fn is_summed_axis(&self, axis: usize) -> bool {
        match &self.call {
            Some(call) => call.is_reduced(axis),
            None => axis >= self.parallel || self.accesses[RESULT].strides[axis] == 0,
        }
    }

    /// Drops axes of length one, and joins neighbours that every access walks as one.
    pub fn coalesce(&mut self) {
        let mut inner: Option<usize> = None;
        for axis in (0..self.extents.len()).rev() {
            if self.is_fixed_axis(axis) {
                continue;
            }
            if axis + 1 == self.parallel {
                inner = None;
            }
            let joins = inner.is_some_and(|extent| {
                let overhangs = self.accesses.iter().flat_map(|access| &access.overhangs);
                let mut all =
                    self.accesses.iter().chain(overhangs.map(|overhang| &overhang.position));
                all.all(|access| access.strides[axis] == access.strides[axis + 1] * extent as i64)
            });
            if joins {
                self.extents[axis + 1] *= self.extents[axis];
                inner = Some(self.extents[axis + 1]);
            } else if self.extents[axis] != 1 {
                inner = Some(self.extents[axis]);
                continue;
            }
            self.extents.remove(axis);
            for access in &mut self.accesses {
                access.change_strides(&|strides| _ = strides.remove(axis));
            }
            self.parallel -= usize::from(axis < self.parallel);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(in crate::plan) struct Program {
    pub values: Vec<Value>,
    /// Producers come before their readers.
    pub operations: Vec<Operation>,
    /// The values that hold the results of checks.
    pub checks: Vec<ValueId>,
    /// What each of them means.
    pub check_reasons: Vec<Check>,
    /// Values of this origin and later belong to the backward pass or the update.
    pub first_backward: Option<NodeId>,
}

impl Program {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        self.values.len() - 1
    }

    pub fn is_in_arena(&self, value: ValueId) -> bool {
        self.is_temporary(value) || self.values[value].streamed
    }

    pub fn is_temporary(&self, value: ValueId) -> bool {
        self.values[value].storage == Storage::Arena
    }
}
