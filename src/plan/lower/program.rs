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
    pub strip: Option<Strip>,
}

/// How a temporary follows an axis that the step takes a strip at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Strip {
    /// How often the value runs through the axis. A piece has the same columns of all these rows.
    pub rows: usize,
    /// The steps along the axis. A strip has a whole number of them.
    pub length: usize,
    /// The elements in the largest value that has the axis.
    pub widest: usize,
    /// Strips begin at multiples of this many columns.
    pub unit: usize,
}

impl Strip {
    /// The steps in a strip, if that of the widest value is to fit in a piece.
    pub fn width(&self, piece_len: usize) -> usize {
        match piece_len / self.widest.div_ceil(self.length) {
            fitting if fitting >= self.length => self.length,
            fitting => 1 << fitting.max(1).ilog2(),
        }
    }
}

impl Value {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// See [`Strip::rows`].
    pub fn rows(&self) -> usize {
        self.strip.map_or(1, |strip| strip.rows)
    }

    /// The columns in one of those rows.
    pub fn pitch(&self) -> usize {
        self.len() / self.rows()
    }

    /// The boundaries of pieces that have at most `limit` elements, or one grain.
    pub fn cuts(&self, limit: usize) -> Vec<usize> {
        self.cuts_within(0..self.len(), limit)
    }

    /// The same for a part, which has those inner axes of the value that it holds whole.
    pub fn cuts_within(&self, part: Range<usize>, limit: usize) -> Vec<usize> {
        let (limit, len) = (limit.max(self.grain), part.len());
        let holds = |axes: &&[usize]| {
            let row: usize = axes.iter().product();
            len.is_multiple_of(row) && part.start.is_multiple_of(row)
        };
        let inner = (0..self.shape.len()).map(|first| &self.shape[first..]).find(holds);
        let inner = inner.unwrap_or_default();
        let outer = len / inner.iter().product::<usize>().max(1);
        let cuts = Some(shape::cuts(&[&[outer], inner].concat(), limit))
            .filter(|cuts| cuts.iter().all(|cut| cut.is_multiple_of(self.grain)))
            .unwrap_or_else(|| shape::cuts(&[len / self.grain, self.grain], limit));
        cuts.into_iter().map(|cut| part.start + cut).collect()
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
    /// If the value has several [rows](Strip::rows), the row. All else then describes the column.
    pub row: Option<Box<Access>>,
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
            row: None,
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

    /// Whether the address changes along an axis.
    pub fn moves_along(&self, axis: usize) -> bool {
        self.strides[axis] != 0 || self.row.as_ref().is_some_and(|row| row.moves_along(axis))
    }

    /// Adds a multiple of another position.
    pub fn add(&mut self, position: &Self, scale: i64) {
        self.offset += scale * position.offset;
        self.strides.iter_mut().zip(&position.strides).for_each(|(sum, part)| *sum += scale * part);
    }

    /// The position that the axes which stay inside give.
    pub fn without_overhangs(&self) -> Self {
        let mut inside = Self::position(self.offset, self.strides.clone());
        self.overhangs.iter().for_each(|each| inside.add(&each.position, -each.stride));
        inside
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
        let mut clamped = [0; 2];
        for Overhang { position, length, stride } in &self.overhangs {
            for (sum, end) in clamped.iter_mut().zip(position.footprint(ranges)) {
                *sum += stride * end.clamp(0, length - 1);
            }
        }
        let [low, high] = self.without_overhangs().footprint(ranges);
        [low + clamped[0], high + clamped[1]]
    }

    /// Whether each point has the same address in both, so that one may overwrite the other.
    pub fn coincides_with(&self, other: &Self) -> bool {
        [self.bounds, other.bounds] == [Bounds::Inside; 2]
            && (self.offset, &self.strides, &self.row) == (other.offset, &other.strides, &other.row)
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

    /// The box of all its points.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        self.extents.iter().map(|&extent| 0..extent).collect()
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
            None => axis >= self.parallel || !self.accesses[RESULT].moves_along(axis),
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

    pub fn has_staged_scatter(&self) -> bool {
        let mut scatters = self.operations.iter().filter(|each| each.kind == KernelKind::Scatter);
        scatters.any(|scatter| self.values[scatter.result()].reason == Reason::Partial)
    }

    pub fn is_stripped(&self) -> bool {
        self.values.iter().any(|value| value.strip.is_some())
    }

    pub fn is_in_arena(&self, value: ValueId) -> bool {
        self.is_temporary(value) || self.values[value].streamed
    }

    pub fn is_temporary(&self, value: ValueId) -> bool {
        self.values[value].storage == Storage::Arena
    }
}
