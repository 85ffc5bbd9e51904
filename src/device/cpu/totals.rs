//! The running results of a reduction, one for each result in a block.

use super::block;
use super::blocking::{Blocking, Span};
use super::evaluator::Block;
use crate::graph::{BinaryOp, DType, ReduceOp};

/// A running sum is set aside after this many terms, so that it never dwarfs the next one.
const TERMS_PER_SUBTOTAL: usize = 128;

pub(super) struct Totals {
    op: BinaryOp,
    dtype: DType,
    identity: u32,
    /// Whether a block's rows, and the points in a row, are terms of one result.
    is_serial: [bool; 2],
    recent: Vec<u32>,
    /// The subtotals that were set aside.
    older: Vec<u32>,
    masked: Vec<u32>,
    /// How many have gone into `recent`, and whether `older` has any.
    terms: usize,
    has_older: bool,
}

impl Totals {
    pub fn new(op: ReduceOp, dtype: DType, blocking: Blocking, results: usize) -> Self {
        let identity = op.identity(dtype);
        Self {
            op: op.combiner(),
            dtype,
            identity,
            is_serial: [blocking.down, blocking.across]
                .map(|side| side.is_some_and(|s| s.is_serial)),
            recent: vec![identity; results],
            older: vec![identity; results],
            masked: Vec::new(),
            terms: 0,
            has_older: false,
        }
    }

    pub fn add(&mut self, block: &Block, span: Span) {
        let Self { op, dtype, identity, .. } = *self;
        if self.terms >= TERMS_PER_SUBTOTAL {
            block::merge(op, dtype, &mut self.older, &self.recent, 0);
            block::fill(&mut self.recent, identity);
            (self.terms, self.has_older) = (0, true);
        }
        let mut values = block.values;
        if let Some(live) = block.live {
            let masked =
                values.iter().zip(live).map(|(&v, &live)| if live != 0 { v } else { identity });
            self.masked.splice(.., masked);
            values = &self.masked;
        }
        match self.is_serial {
            [false, false] => block::accumulate(op, dtype, &mut self.recent[..span.len()], values),
            [true, false] => block::accumulate(op, dtype, &mut self.recent[..span.width], values),
            [false, true] => {
                block::fold(op, dtype, identity, &mut self.recent[..span.rows], values)
            }
            [true, true] => block::fold(op, dtype, identity, &mut self.recent[..1], values),
        }
        self.terms += if self.is_serial == [true, false] { span.rows } else { 1 };
    }

    /// Counts in what earlier launches left, which `read` puts in a slice of `len` results.
    pub fn add_earlier(&mut self, len: usize, read: impl FnOnce(&mut [u32])) {
        self.masked.resize(len, 0);
        read(&mut self.masked);
        block::merge(self.op, self.dtype, &mut self.masked, &self.older[..len], 0);
        self.older[..len].copy_from_slice(&self.masked);
        self.has_older = true;
    }

    /// Hands over the first `len` results, and starts afresh.
    pub fn finish(&mut self, len: usize, write: impl FnOnce(&[u32])) {
        if std::mem::take(&mut self.has_older) {
            block::merge(self.op, self.dtype, &mut self.older, &self.recent, 0);
            std::mem::swap(&mut self.older, &mut self.recent);
            block::fill(&mut self.older, self.identity);
        }
        write(&self.recent[..len]);
        block::fill(&mut self.recent, self.identity);
        self.terms = 0;
    }
}
