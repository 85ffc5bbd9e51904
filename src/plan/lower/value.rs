//! A value that exists in memory: where it lives, and where it may be cut.

use std::ops::Range;

use super::Reason;
use crate::graph::{DType, Hint, NodeId, shape};

pub(crate) type ValueId = usize;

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
