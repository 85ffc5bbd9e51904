//! Rows of the side that a pass sums over, which every panel of a task meets in turn.

use std::ops::Range;

use super::head::{Head, Input, Side, Upstream};
use super::product::Matrix;
use super::visibility::Places;
use crate::device::cpu::cache_line;

/// The most rows in a block. It is a multiple of the height of every tile of a product.
pub(super) const BLOCK: usize = 96;

pub(super) struct Block<'a> {
    /// The keys and the values, or the queries and the output's gradient.
    pub factors: [Matrix<'a>; 2],
    pub places: &'a Places,
    /// One for each row, if those are queries.
    pub upstream: &'a [Upstream<f32>],
}

/// Room for a block, which a thread keeps from one to the next.
#[derive(Default)]
pub(super) struct BlockBuffer {
    copies: [Vec<f32>; 2],
    places: Places,
    upstream: Vec<Upstream<f32>>,
}

impl BlockBuffer {
    /// A block that `is_shared` by several panels is always copied, since rows that lie a power of
    /// two apart would evict each other from the cache.
    pub fn load<'a>(
        &'a mut self,
        head: &Head<'a>,
        side: Side,
        rows: Range<usize>,
        is_shared: bool,
    ) -> Block<'a> {
        self.places.load(head, side, rows.clone(), rows.len());
        self.upstream.clear();
        if side == Side::Queries {
            self.upstream.extend(rows.clone().map(|query| head.upstream(query)));
        }
        let open = |input: Input<'a>, width: usize, copy: &'a mut Vec<f32>| {
            let wants_copy = is_shared || side == Side::Queries;
            if !wants_copy && let Some(matrix) = input.in_place(rows.clone(), width) {
                return matrix;
            }
            let pitch = cache_line::pitch(width);
            copy.resize(copy.len().max(rows.len() * pitch), 0.0);
            for (row, line) in rows.clone().zip(copy.chunks_exact_mut(pitch)) {
                input.read(side, row, &mut line[..width]);
            }
            Matrix { elements: copy, shape: [rows.len(), width], strides: [pitch, 1] }
        };
        let ((first, second), widths) = (head.factors(side), head.attention.widths);
        let second = second.expect("only gradients sum over queries");
        let [first_copy, second_copy] = &mut self.copies;
        let factors = [open(first, widths[0], first_copy), open(second, widths[1], second_copy)];
        Block { factors, places: &self.places, upstream: &self.upstream }
    }
}
