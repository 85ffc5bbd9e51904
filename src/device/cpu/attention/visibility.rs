//! Which queries see which keys: what can be skipped, and what has to be hidden.

use std::ops::Range;

use super::head::{Addresses, Head, Side};
use crate::graph::composite::attention::Band;

/// The least and the greatest part of the distance, and document, among some rows of one side.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    distance: [i32; 2],
    document: [u32; 2],
}

impl Bounds {
    pub fn new(head: &Head, side: Side, rows: Range<usize>) -> Self {
        let mut document = [0; 2];
        if head.attention.has_documents {
            let documents = rows.clone().map(|row| head.document(side, row));
            document = documents.fold([u32::MAX, 0], |[low, high], x| [low.min(x), high.max(x)]);
        }
        Self { distance: distance_bounds(head, side, &rows), document }
    }

    /// Whether any of these rows may meet one of the other side's.
    pub fn may_meet(&self, head: &Head, side: Side, rows: Range<usize>) -> bool {
        // The band is tried first, because it takes no memory to rule out rows by it.
        let anywhere =
            Self { distance: distance_bounds(head, side, &rows), document: [0, u32::MAX] };
        let band = head.attention.band;
        self.overlap(&anywhere, band) && self.overlap(&Self::new(head, side, rows), band)
    }

    #[inline(always)]
    fn distances_to(&self, other: &Self) -> [i32; 2] {
        let [ours, theirs] = [self.distance, other.distance];
        [ours[0].wrapping_add(theirs[0]), ours[1].wrapping_add(theirs[1])]
    }

    #[inline(always)]
    fn overlap(&self, other: &Self, band: Band) -> bool {
        let [least, greatest] = self.distances_to(other);
        (least <= band.greatest && band.least <= greatest)
            && (self.document[0] <= other.document[1] && other.document[0] <= self.document[1])
    }

    /// Whether every pair is inside the band, and in one document.
    #[inline(always)]
    fn all_meet(&self, other: &Self, band: Band) -> bool {
        let [least, greatest] = self.distances_to(other);
        (band.least <= least && greatest <= band.greatest)
            && (self.document[0] == other.document[1] && other.document[0] == self.document[1])
    }
}

fn distance_bounds(head: &Head, side: Side, rows: &Range<usize>) -> [i32; 2] {
    let [first, last] = [rows.start, rows.end - 1].map(|row| head.distance.part(side, row));
    [first.min(last), first.max(last)]
}

/// Where some rows of one side stand. All but the documents are [parts](Addresses::part).
#[derive(Default)]
pub(super) struct Places {
    distances: Vec<i32>,
    documents: Vec<u32>,
    pub masks: Vec<i32>,
    pub positions: Vec<i32>,
    /// How many rows there are before the last is repeated.
    pub count: usize,
    bounds: Bounds,
}

impl Places {
    /// Takes up some rows, and repeats the last until there are `len`.
    pub fn load(&mut self, head: &Head, side: Side, rows: Range<usize>, len: usize) {
        let padded = (rows.start..rows.start + len).map(|row| row.min(rows.end - 1));
        let fill = |parts: &mut Vec<i32>, addresses: Option<Addresses>| {
            parts.clear();
            if let Some(addresses) = addresses {
                parts.extend(padded.clone().map(|row| addresses.part(side, row)));
            }
        };
        fill(&mut self.distances, Some(head.distance));
        fill(&mut self.masks, head.mask.map(|mask| mask.addresses()));
        fill(&mut self.positions, head.attention.has_dropout.then_some(head.position));
        self.documents.clear();
        self.documents.extend(padded.map(|row| head.document(side, row)));
        (self.count, self.bounds) = (rows.len(), Bounds::new(head, side, rows));
    }

    #[inline(always)]
    fn bounds_of(&self, row: usize) -> Bounds {
        Bounds { distance: [self.distances[row]; 2], document: [self.documents[row]; 2] }
    }

    /// The rows of a block, less those at either end that meet none of these.
    pub fn trim(&self, head: &Head, block: &Self) -> Range<usize> {
        let band = head.attention.band;
        let is_met = |&row: &usize| self.bounds.overlap(&block.bounds_of(row), band);
        let mut met = (0..block.distances.len()).filter(is_met);
        met.next().map_or(0..0, |first| first..met.next_back().unwrap_or(first) + 1)
    }

    /// Applies the band and the documents to the scores of these, as `lanes`, with some
    /// rows of a block.
    #[inline(always)]
    pub fn hide(
        &self,
        head: &Head,
        block: &Self,
        rows: Range<usize>,
        lanes: usize,
        scores: &mut [f32],
    ) {
        let band = head.attention.band;
        if self.bounds.all_meet(&block.bounds, band) {
            return;
        }
        let (distances, documents) = (&self.distances[..lanes], &self.documents[..lanes]);
        for (scores, row) in scores.chunks_exact_mut(lanes).zip(rows) {
            if self.bounds.all_meet(&block.bounds_of(row), band) {
                continue;
            }
            let (part, document) = (block.distances[row], block.documents[row]);
            for lane in 0..lanes {
                let distance = distances[lane].wrapping_add(part);
                let is_visible = (band.least <= distance)
                    & (distance <= band.greatest)
                    & (documents[lane] == document);
                scores[lane] = if is_visible { scores[lane] } else { f32::NEG_INFINITY };
            }
        }
    }
}
