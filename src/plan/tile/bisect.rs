//! Cuts a loop nest into boxes, each of which keeps every access inside one piece.

use std::ops::Range;

use crate::graph::kernel::Bounds;
use crate::graph::{DType, aligned};
use crate::plan::lower::{Access, Operation};

/// The most results, or terms, of one launch. Kernels count both in 32 bits.
pub(super) const MAX_POINTS: usize = 1 << 30;

/// How a value is cut into pieces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Partition {
    /// From zero to the number of elements in a row.
    pub cuts: Vec<usize>,
    /// See [`Strip::rows`](crate::plan::lower::Strip::rows).
    pub rows: usize,
    /// Those of the cuts that lie between strips, if they are known.
    pub between_strips: Vec<usize>,
    pub dtype: DType,
}

impl Partition {
    pub fn new(cuts: Vec<usize>, dtype: DType) -> Self {
        Self { cuts, rows: 1, between_strips: Vec::new(), dtype }
    }

    pub fn count(&self) -> usize {
        self.cuts.len() - 1
    }

    pub fn piece(&self, number: usize) -> Range<usize> {
        self.cuts[number]..self.cuts[number + 1]
    }

    pub fn elements(&self, number: usize) -> usize {
        self.piece(number).len() * self.rows
    }

    pub fn bytes(&self, number: usize) -> u64 {
        aligned(self.elements(number), self.dtype)
    }

    /// The first and last piece of a footprint. Addresses in padding count for the nearest piece.
    pub fn touched(&self, footprint: [i64; 2]) -> [usize; 2] {
        let inner = &self.cuts[1..self.count()];
        footprint.map(|at| inner.partition_point(|&cut| cut as i64 <= at))
    }

    /// Where to cut a box in which an access straddles two pieces, if a cut can help.
    pub fn straddle(&self, access: &Access, ranges: &[Range<usize>]) -> Option<Cut> {
        if self.count() == 1 {
            return None;
        }
        let [low, high] = access.footprint(ranges);
        let [first, last] = self.touched([low, high]);
        let axis = outermost(access, ranges).filter(|_| first < last)?;
        let stride = access.strides[axis].abs();
        if stride <= access.reach[1] - access.reach[0] {
            return None;
        }
        // Take the slabs along that axis that lie wholly in the piece where the walk starts.
        let slab = high - low - stride * (ranges[axis].len() as i64 - 1);
        let room = match access.strides[axis] > 0 {
            true => self.piece(first).end as i64 - 1 - low,
            false => high - self.piece(last).start as i64,
        };
        let length = (room - slab).max(0) / stride + 1;
        Some(Cut { axis, length: (length as usize).min(ranges[axis].len() - 1) })
    }
}

/// Of the axes that can still be cut, the one along which an access goes furthest. Where windows
/// overlap, that keeps a window whole for as long as it can be.
pub(super) fn outermost(access: &Access, ranges: &[Range<usize>]) -> Option<usize> {
    let open = (0..ranges.len()).filter(|&axis| ranges[axis].len() > 1);
    open.max_by_key(|&axis| access.strides[axis].abs() * (ranges[axis].len() as i64 - 1))
}

/// At least this many boxes are needed for each of these accesses to stay in one piece.
pub(super) fn least_boxes(
    extents: &[usize],
    accesses: &[Access],
    partitions: &[Option<&Partition>],
) -> f64 {
    let mut longest = extents.to_vec();
    for (access, partition) in accesses.iter().zip(partitions) {
        let Some(partition) = partition.filter(|_| access.bounds == Bounds::Inside) else {
            continue;
        };
        let largest = (0..partition.count()).map(|n| partition.piece(n).len()).max().unwrap_or(0);
        for (length, stride) in longest.iter_mut().zip(&access.strides).filter(|(_, s)| **s != 0) {
            *length = largest.div_ceil(stride.unsigned_abs() as usize).clamp(1, *length);
        }
    }
    extents.iter().zip(longest).map(|(&extent, longest)| extent as f64 / longest as f64).product()
}

/// The finest cuts of a value that leave each of these footprints in one piece.
pub(super) fn cuts_around(footprints: impl Iterator<Item = [i64; 2]>) -> Vec<usize> {
    let mut footprints = Vec::from_iter(footprints);
    footprints.sort_unstable();
    let (mut cuts, mut end) = (Vec::new(), 0);
    for [low, high] in footprints {
        if low >= end {
            cuts.push(low as usize);
        }
        end = end.max(high + 1);
    }
    cuts.push(end as usize);
    cuts
}

pub(super) fn points<'a>(ranges: impl IntoIterator<Item = &'a Range<usize>>) -> u64 {
    ranges.into_iter().fold(1, |points, range| points.saturating_mul(range.len() as u64))
}

/// Takes the first `length` positions of `axis` off a box.
pub(super) struct Cut {
    pub axis: usize,
    pub length: usize,
}

impl Cut {
    /// Halves the longest of some axes, at a power of two.
    pub fn halving(ranges: &[Range<usize>], axes: impl Iterator<Item = usize>) -> Option<Self> {
        let axis = axes.max_by_key(|&axis| ranges[axis].len())?;
        let length = ranges[axis].len().next_power_of_two() / 2;
        (length > 0).then_some(Self { axis, length })
    }
}

/// The boxes that remain when a nest is cut until `cut` is content, lower positions first.
pub(super) fn bisect(
    operation: &Operation,
    cut: impl Fn(&[Range<usize>]) -> Option<Cut>,
) -> impl Iterator<Item = Vec<Range<usize>>> {
    let mut pending = vec![operation.ranges()];
    std::iter::from_fn(move || {
        let mut ranges = pending.pop()?;
        while let Some(Cut { axis, length }) = cut(&ranges) {
            let mut rest = ranges.clone();
            rest[axis].start += length;
            ranges[axis].end = rest[axis].start;
            pending.push(rest);
        }
        Some(ranges)
    })
}

/// Whether a box adds to results that an earlier box has begun.
pub(super) fn continues(operation: &Operation, ranges: &[Range<usize>]) -> bool {
    (0..ranges.len()).any(|axis| ranges[axis].start > 0 && operation.is_summed_axis(axis))
}
