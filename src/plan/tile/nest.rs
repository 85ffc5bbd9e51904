//! The tiles of a map, a reduction, a scatter or a product.
//!
//! Only the cuts of the result are chosen. The nest is then bisected until every access of a tile
//! stays in one piece, which needs no knowledge of the operator beyond its strides: a cut parallel
//! axis gives independent tiles, a cut serial axis gives tiles that accumulate in a fixed order,
//! and an axis indexed by data gives one gated pass for each piece.

use std::ops::Range;

use super::bisect::{
    Cut, MAX_POINTS, Partition, bisect, continues, cuts_around, least_boxes, points,
};
use super::pattern::{Cell, Effect};
use crate::graph::kernel::{Bounds, KernelKind, RESULT, WORKGROUP};
use crate::graph::{Few, Limits};
use crate::plan::lower::{Access, Operation, Value};

/// Cuts for a result that follow those of what `leader` reads, if they suit. A row statistic is
/// then ready, piece by piece, while its rows are still in memory.
pub(super) fn inherited_cuts(
    operation: &Operation,
    (leader, partition): (&Access, &Partition),
    result: &Value,
    limit: usize,
) -> Option<Vec<usize>> {
    let boxes = bisect(operation, |ranges| partition.straddle(leader, ranges));
    let cuts = cuts_around(boxes.map(|ranges| operation.accesses[RESULT].footprint(&ranges)));
    let suits = |cut: &[usize]| cut[1] - cut[0] <= limit && cut[0].is_multiple_of(result.grain);
    cuts.windows(2).all(suits).then_some(cuts)
}

/// `partitions` has one for each access. `None` if it takes over `max_tiles` tiles.
pub(super) fn cells(
    operation: &Operation,
    partitions: &[Option<&Partition>],
    limits: &Limits,
    max_tiles: usize,
) -> Option<Vec<Cell>> {
    if least_boxes(&operation.extents, &operation.accesses, partitions) > max_tiles as f64 {
        return None;
    }
    let mut cells = Vec::new();
    let scattered = partitions[RESULT].filter(|_| operation.kind == KernelKind::Scatter);
    let mut uncleared = Vec::from_iter(scattered.into_iter().flat_map(|result| {
        (0..result.count()).map(|number| {
            Some(Cell::new(vec![result.piece(number)], [Some(number)][..].into(), Effect::Clear))
        })
    }));
    let cut = |ranges: &[Range<usize>]| {
        let mut accesses = operation.accesses.iter().zip(partitions);
        (accesses.find_map(|(access, partition)| (*partition)?.straddle(access, ranges)))
            .or_else(|| over_limit(operation, limits, ranges))
    };
    for ranges in bisect(operation, cut) {
        let continues = operation.kind == KernelKind::Scatter || continues(operation, &ranges);
        for (pass, pieces) in passes(operation, partitions, &ranges).into_iter().enumerate() {
            let accumulates = continues || (pass > 0 && operation.kind != KernelKind::Map);
            let effect = if accumulates { Effect::Accumulate } else { Effect::Store };
            cells.extend(pieces[RESULT].and_then(|number| uncleared.get_mut(number)?.take()));
            cells.push(Cell::new(ranges.clone(), pieces, effect));
        }
        if cells.len() > max_tiles {
            return None;
        }
    }
    cells.extend(uncleared.into_iter().flatten());
    Some(cells)
}

/// Each combination of pieces that a box touches. There is one unless data picks the piece.
pub(super) fn passes(
    operation: &Operation,
    partitions: &[Option<&Partition>],
    ranges: &[Range<usize>],
) -> Vec<Few<Option<usize>>> {
    let mut passes = vec![Few::new()];
    for (access, partition) in operation.accesses.iter().zip(partitions) {
        // Any piece serves a read in padding, so it takes one that is needed anyway.
        let is_used = |other: &&Access| {
            other.value == access.value
                && other.bounds != Bounds::Gated
                && !other.is_in_padding(ranges)
        };
        let used = access.is_in_padding(ranges).then(|| operation.reads().iter().find(is_used));
        let access = used.flatten().unwrap_or(access);
        match partition.map(|partition| partition.touched(access.footprint(ranges))) {
            Some([first, last]) if first < last => {
                let with_each = |pass: &Few<Option<usize>>| {
                    let pass = pass.clone();
                    (first..=last).map(move |n| pass.iter().copied().chain([Some(n)]).collect())
                };
                passes = passes.iter().flat_map(with_each).collect();
            }
            touched => passes.iter_mut().for_each(|pass| pass.push(touched.map(|[only, _]| only))),
        }
    }
    passes
}

/// Where to cut a box that is too much for one launch.
fn over_limit(operation: &Operation, limits: &Limits, ranges: &[Range<usize>]) -> Option<Cut> {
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
        Cut::halving(ranges, operation.parallel..ranges.len())
    } else if points(parallel) > MAX_POINTS as u64 {
        Cut::halving(ranges, 0..operation.parallel)
    } else if points(ranges).saturating_mul(operation.work_per_point()) > limits.work {
        Cut::halving(ranges, 0..ranges.len())
    } else {
        None
    }
}
