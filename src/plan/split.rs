//! Split: cut values into contiguous pieces, and operations into tiles.
//!
//! Only the cuts of values are chosen. Each loop nest is then bisected until every access of a tile
//! stays in one piece, which needs no knowledge of the operator beyond its strides: a cut parallel
//! axis gives independent tiles, a cut serial axis gives tiles that accumulate in a fixed order,
//! and an axis indexed by data gives one gated pass for each piece.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::program::{Access, Operation, OperationId, Program, ValueId};
use crate::graph::kernel::{KernelKind, RESULT, WORKGROUP};
use crate::graph::{Costs, DType, Limits, Products, Unit, WORD, Work, aligned};

pub(super) type PieceId = usize;
pub(super) type TileId = usize;

/// The most elements in a piece of a transient value.
const TRANSIENT_PIECE: usize = 1 << 21;

/// The most results, or terms, of one launch. Kernels count both in 32 bits.
const MAX_POINTS: usize = 1 << 30;

#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub value: ValueId,
    pub elements: Range<usize>,
    pub dtype: DType,
}

impl Piece {
    pub fn bytes(&self) -> u64 {
        aligned(self.elements.len(), self.dtype)
    }

    /// Where it lies in its value.
    pub fn span(&self) -> Range<u64> {
        let size = self.dtype.bytes();
        self.elements.start as u64 * size..self.elements.end as u64 * size
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    /// Zeroes the piece that a scatter adds to, and reads nothing.
    Clear,
    Store,
    Accumulate,
}

/// A box of an operation's loop nest.
#[derive(Clone, Debug)]
pub(super) struct Tile {
    pub operation: OperationId,
    pub ranges: Vec<Range<usize>>,
    /// The piece that each access stays in.
    pub pieces: Vec<Option<PieceId>>,
    pub effect: Effect,
}

impl Tile {
    pub fn written(&self) -> PieceId {
        self.pieces[RESULT].expect("the result access has a piece")
    }

    /// The pieces that it reads, each once.
    pub fn reads(&self) -> impl Iterator<Item = PieceId> + '_ {
        let reads = &self.pieces[1..];
        (0..reads.len()).filter(|&at| !reads[..at].contains(&reads[at])).filter_map(|at| reads[at])
    }

    pub fn points(&self) -> u64 {
        points(&self.ranges)
    }

    pub fn flops(&self, operation: &Operation) -> u64 {
        match &operation.call {
            Some(call) => call.part(self.ranges[0].len()).flops(),
            None if self.effect == Effect::Clear => 0,
            None => self.points() * operation.flops_per_point(),
        }
    }

    /// Room for a deep product to sum its depth in parallel parts. It shrinks with the tile.
    pub fn workspace_bytes(&self, operation: &Operation, products: &Products) -> u64 {
        const PARTS: u64 = 16;
        const LEAST_DEPTH: u64 = 512;
        let (KernelKind::Matmul, [.., m, n, k]) = (operation.kind, &self.ranges[..]) else {
            return 0;
        };
        let [m, n, k] = [m, n, k].map(|range| range.len() as u64);
        let bytes = aligned(
            (PARTS * m * n).min((m + n) * k / 2).min(products.workspace_bytes / WORD) as usize,
            DType::F32,
        );
        if k >= LEAST_DEPTH && bytes >= 2 * WORD * self.points() / k { bytes } else { 0 }
    }

    /// The time that the cost table gives it.
    pub fn seconds(&self, operation: &Operation, costs: &Costs) -> f64 {
        let touched = |access: &Access| -> f64 {
            let axes = self.ranges.iter().zip(&access.strides);
            axes.filter(|(_, stride)| **stride != 0).map(|(range, _)| range.len() as f64).product()
        };
        let elements = match (&operation.call, self.effect) {
            (Some(call), _) => call.part(self.ranges[0].len()).elements() as f64,
            (None, Effect::Clear) => self.points() as f64,
            (None, effect) => {
                let again = operation.accesses.first().filter(|_| effect == Effect::Accumulate);
                let accesses = operation.accesses.iter().chain(again);
                accesses.filter(|access| access.value.is_some()).map(touched).sum()
            }
        };
        let unit = match operation.kind {
            KernelKind::Matmul => Unit::Product(DType::F32),
            _ => Unit::Pointwise,
        };
        costs.seconds(Work { unit, flops: self.flops(operation), bytes: elements as u64 * WORD })
    }
}

fn points(ranges: &[Range<usize>]) -> u64 {
    ranges.iter().fold(1, |points, range| points.saturating_mul(range.len() as u64))
}

#[derive(Default)]
pub(super) struct Tiling {
    pub pieces: Vec<Piece>,
    /// For each value, in order of address.
    pub pieces_of: Vec<Range<PieceId>>,
    /// Tiles that write one piece have to run in this order.
    pub tiles: Vec<Tile>,
    pub tiles_of: Vec<Range<TileId>>,
    /// By call, output and first row.
    pub custom_tiles: FxHashMap<(usize, usize, usize), TileId>,
}

/// Cuts what passes through the arena to at most `piece_len` elements. `None` if it takes over `max_tiles` tiles.
pub(super) fn split(
    program: &Program,
    limits: &Limits,
    piece_len: usize,
    max_tiles: usize,
) -> Option<Tiling> {
    let mut tiling = Tiling { pieces_of: vec![0..0; program.values.len()], ..Tiling::default() };
    for (id, value) in program.values.iter().enumerate() {
        if value.streamed {
            tiling.add_pieces(id, value.dtype, &value.cuts(piece_len));
        } else if !program.is_temporary(id) {
            tiling.add_pieces(id, value.dtype, &limits.pages(&value.shape));
        }
    }
    for (id, operation) in program.operations.iter().enumerate() {
        let result = operation.result();
        if let Some(call) = &operation.call {
            tiling.add_call(id, operation, call, limits, piece_len);
            if tiling.tiles.len() > max_tiles {
                return None;
            }
            continue;
        }
        if program.is_temporary(result) {
            let value = &program.values[result];
            let limit = if value.transient { piece_len.min(TRANSIENT_PIECE) } else { piece_len };
            if value.len() / limit > max_tiles {
                return None;
            }
            let cuts = (tiling.inherited_cuts(program, operation, limit))
                .unwrap_or_else(|| value.cuts(limit));
            tiling.add_pieces(result, value.dtype, &cuts);
        }
        let first = tiling.tiles.len();
        tiling.add_tiles(id, operation, limits, max_tiles)?;
        tiling.tiles_of.push(first..tiling.tiles.len());
        // Partial sums are never rounded, so a 16-bit product that is cut along its depth stays wide.
        if tiling.tiles[first..].iter().any(|tile| tile.effect == Effect::Accumulate) {
            let pieces = &mut tiling.pieces[tiling.pieces_of[result].clone()];
            pieces.iter_mut().for_each(|piece| piece.dtype = piece.dtype.widened());
        }
    }
    Some(tiling)
}

impl Tiling {
    pub fn is_cut(&self, value: ValueId) -> bool {
        self.pieces_of[value].len() > 1
    }

    fn add_pieces(&mut self, value: ValueId, dtype: DType, cuts: &[usize]) {
        let first = self.pieces.len();
        self.pieces.extend(cuts.windows(2).map(|cut| Piece {
            value,
            elements: cut[0]..cut[1],
            dtype,
        }));
        self.pieces_of[value] = first..self.pieces.len();
    }

    /// Cuts for a result that follow those of the largest temporary that it is made from. A row
    /// statistic is then ready, piece by piece, while its rows are still in memory. A product
    /// starts afresh, which keeps one large value from cutting up the whole graph.
    fn inherited_cuts(
        &self,
        program: &Program,
        operation: &Operation,
        limit: usize,
    ) -> Option<Vec<usize>> {
        if !matches!(operation.kind, KernelKind::Map | KernelKind::Reduce(_)) {
            return None;
        }
        let (_, leader) = (operation.accesses[1..].iter())
            .filter_map(|access| Some((access.value?, access)))
            .filter(|&(value, _)| program.is_in_arena(value) && self.is_cut(value))
            .max_by_key(|&(value, _)| program.values[value].len())?;
        let mut written: Vec<[i64; 2]> = Bisection::new(operation, |r| self.crossing(leader, r))
            .map(|ranges| operation.accesses[RESULT].footprint(&ranges))
            .collect();
        written.sort_unstable();
        let mut cuts = Vec::new();
        let mut end = 0;
        for [low, high] in written {
            if low >= end {
                cuts.push(low as usize);
            }
            end = end.max(high + 1);
        }
        cuts.push(end as usize);
        let grain = program.values[operation.result()].grain;
        cuts.windows(2)
            .all(|cut| cut[1] - cut[0] <= limit && cut[0].is_multiple_of(grain))
            .then_some(cuts)
    }

    /// Adds a custom operator's tiles, each with a piece of its own. All outputs get the same rows.
    fn add_call(
        &mut self,
        id: OperationId,
        operation: &Operation,
        call: &Call,
        limits: &Limits,
        piece_len: usize,
    ) {
        let cut = |ranges: &[Range<usize>]| {
            let rows = ranges[0].len();
            let halved = || {
                (rows > 1 && call.is_too_much(rows, limits, piece_len))
                    .then(|| Cut { axis: 0, length: rows.next_power_of_two() / 2 })
            };
            operation.accesses[1..]
                .iter()
                .find_map(|access| self.crossing(access, ranges))
                .or_else(halved)
        };
        let boxes: Vec<Vec<Range<usize>>> = Bisection::new(operation, cut).collect();
        let width = operation.accesses[RESULT].strides[0] as usize;
        let cuts: Vec<usize> =
            [0].into_iter().chain(boxes.iter().map(|rows| rows[0].end * width)).collect();
        self.add_pieces(operation.result(), call.definition.outputs[call.output].dtype, &cuts);
        let first = self.tiles.len();
        for ranges in boxes {
            self.custom_tiles.insert((call.id, call.output, ranges[0].start), self.tiles.len());
            let pieces = self.passes(operation, &ranges).remove(0);
            self.tiles.push(Tile { operation: id, ranges, pieces, effect: Effect::Store });
        }
        self.tiles_of.push(first..self.tiles.len());
    }

    fn add_tiles(
        &mut self,
        id: OperationId,
        operation: &Operation,
        limits: &Limits,
        max_tiles: usize,
    ) -> Option<()> {
        let mut tiles = Vec::new();
        if operation.kind == KernelKind::Scatter {
            tiles.extend(self.pieces_of[operation.result()].clone().map(|piece| Tile {
                operation: id,
                ranges: vec![self.pieces[piece].elements.clone()],
                pieces: vec![Some(piece)],
                effect: Effect::Clear,
            }));
        }
        let cut = |ranges: &[Range<usize>]| {
            (operation.accesses.iter().find_map(|access| self.crossing(access, ranges)))
                .or_else(|| over_limit(operation, limits, ranges))
        };
        for ranges in Bisection::new(operation, cut) {
            let continues = operation.kind == KernelKind::Scatter
                || (0..ranges.len())
                    .any(|axis| ranges[axis].start > 0 && operation.is_summed_axis(axis));
            for (pass, pieces) in self.passes(operation, &ranges).into_iter().enumerate() {
                let accumulates = continues || (pass > 0 && operation.kind != KernelKind::Map);
                let effect = if accumulates { Effect::Accumulate } else { Effect::Store };
                tiles.push(Tile { operation: id, ranges: ranges.clone(), pieces, effect });
            }
            if self.tiles.len() + tiles.len() > max_tiles {
                return None;
            }
        }
        self.tiles.append(&mut tiles);
        Some(())
    }

    /// Each combination of pieces that a box touches. There is one unless data picks the piece.
    fn passes(&self, operation: &Operation, ranges: &[Range<usize>]) -> Vec<Vec<Option<PieceId>>> {
        let mut passes = vec![Vec::with_capacity(operation.accesses.len())];
        for access in &operation.accesses {
            let touched = access.value.map(|value| self.touched(value, access.footprint(ranges)));
            passes = match touched {
                Some([first, last]) if first < last => (passes.iter())
                    .flat_map(|pass| (first..=last).map(move |p| [pass, &[Some(p)][..]].concat()))
                    .collect(),
                _ => {
                    passes.iter_mut().for_each(|pass| pass.push(touched.map(|[only, _]| only)));
                    passes
                }
            };
        }
        passes
    }

    /// The first and last piece of a footprint. Addresses in padding count for the nearest piece.
    fn touched(&self, value: ValueId, footprint: [i64; 2]) -> [PieceId; 2] {
        let ids = &self.pieces_of[value];
        let later = &self.pieces[ids.start + 1..ids.end];
        footprint.map(|at| ids.start + later.partition_point(|p| p.elements.start as i64 <= at))
    }

    /// Where to cut a box whose access leaves its piece, if a cut can help.
    fn crossing(&self, access: &Access, ranges: &[Range<usize>]) -> Option<Cut> {
        let [low, high] = access.footprint(ranges);
        let [first, last] = self.touched(access.value?, [low, high]);
        if first == last {
            return None;
        }
        let open = (0..ranges.len()).filter(|&axis| ranges[axis].len() > 1);
        let axis = open.max_by_key(|&axis| access.strides[axis].abs())?;
        let stride = access.strides[axis].abs();
        if stride <= access.reach[1] - access.reach[0] {
            return None;
        }
        // Take the slabs along that axis that lie wholly in the piece where the walk starts.
        let slab = high - low - stride * (ranges[axis].len() as i64 - 1);
        let room = match access.strides[axis] > 0 {
            true => self.pieces[first].elements.end as i64 - 1 - low,
            false => high - self.pieces[last].elements.start as i64,
        };
        let length = (room - slab).max(0) / stride + 1;
        Some(Cut { axis, length: (length as usize).min(ranges[axis].len() - 1) })
    }
}

/// Where to cut a box that is too much for one launch.
fn over_limit(operation: &Operation, limits: &Limits, ranges: &[Range<usize>]) -> Option<Cut> {
    let halve_longest = |axes: Range<usize>| {
        let axis = axes.max_by_key(|&axis| ranges[axis].len())?;
        let length = ranges[axis].len().next_power_of_two() / 2;
        (length > 0).then_some(Cut { axis, length })
    };
    // One launch writes each result once, so a summed batch takes a launch for each matrix.
    let is_summed_batch = |&axis: &usize| operation.is_summed_axis(axis) && ranges[axis].len() > 1;
    if let Some(axis) = (0..operation.parallel).find(is_summed_batch) {
        return Some(Cut { axis, length: 1 });
    }
    let (parallel, serial) = ranges.split_at(operation.parallel);
    let threads_per_result = match operation.kind {
        KernelKind::Reduce(_) => WORKGROUP,
        _ => 1,
    };
    let max_terms = limits.iterations.saturating_mul(threads_per_result).min(MAX_POINTS);
    if points(serial) > max_terms as u64 {
        halve_longest(operation.parallel..ranges.len())
    } else if points(parallel) > MAX_POINTS as u64 {
        halve_longest(0..operation.parallel)
    } else if points(ranges).saturating_mul(operation.work_per_point()) > limits.work {
        halve_longest(0..ranges.len())
    } else {
        None
    }
}

/// Takes the first `length` positions of `axis` off a box.
struct Cut {
    axis: usize,
    length: usize,
}

/// The boxes that remain when a nest is cut until `cut` is content, lower positions first.
struct Bisection<F> {
    pending: Vec<Vec<Range<usize>>>,
    cut: F,
}

impl<F: Fn(&[Range<usize>]) -> Option<Cut>> Bisection<F> {
    fn new(operation: &Operation, cut: F) -> Self {
        Self { pending: vec![operation.extents.iter().map(|&extent| 0..extent).collect()], cut }
    }
}

impl<F: Fn(&[Range<usize>]) -> Option<Cut>> Iterator for Bisection<F> {
    type Item = Vec<Range<usize>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut ranges = self.pending.pop()?;
        while let Some(Cut { axis, length }) = (self.cut)(&ranges) {
            let mut rest = ranges.clone();
            rest[axis].start += length;
            ranges[axis].end = rest[axis].start;
            self.pending.push(rest);
        }
        Some(ranges)
    }
}
