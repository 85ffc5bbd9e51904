//! Asks for the next block's memory while this one is computed.
//!
//! A block is loaded all at once and then worked on, so the processor's own prefetcher would leave
//! memory idle most of the time. The requests are spread out, because it can only hold so many.

use super::cache_line::LINE_BYTES;
use super::expression::Expression;
use crate::graph::kernel::Bounds;

#[derive(Default)]
pub(super) struct Prefetcher {
    streams: Vec<Stream>,
    /// The lines of each stream that are requested before each instruction.
    share: usize,
}

/// The memory that an access will touch in the block after the current one.
struct Stream {
    access: usize,
    /// Where it starts if the access's current address is 0. It may point outside any allocation.
    start: *const u8,
    element_bytes: isize,
    lines: usize,
}

// SAFETY: the pointer is never dereferenced.
unsafe impl Sync for Stream {}

impl Prefetcher {
    /// For blocks after which each access usually moves on by its one of `distances`.
    pub fn new(expression: &Expression, distances: &[i32]) -> Self {
        let Expression { kernel, spacings, bindings, whole, varying, .. } = expression;
        let stream = |access: usize| {
            let (operand, distance) = (kernel.operands[access], distances[access]);
            let [low, high] = spacings[access].reach(distance, *whole);
            let (len, element_bytes) =
                ((high - low + 1) as usize, operand.element_bytes() as isize);
            let memory = bindings[operand.binding?].as_ptr().cast::<u8>();
            let is_dense = len >= whole.len() && len / 2 <= whole.len();
            let is_new = distance.unsigned_abs() as usize >= whole.width;
            (is_dense && is_new && operand.bounds != Bounds::Gated).then(|| Stream {
                access,
                start: memory.wrapping_offset((low as isize).wrapping_mul(element_bytes)),
                element_bytes,
                lines: (len * element_bytes as usize).div_ceil(LINE_BYTES),
            })
        };
        let streams: Vec<Stream> = (0..distances.len()).filter_map(stream).collect();
        let most = streams.iter().map(|stream| stream.lines).max().unwrap_or(0);
        Self { streams, share: most.div_ceil(varying.len().max(1)) }
    }

    /// Makes the requests that are due before a block's n-th instruction.
    #[inline]
    pub fn request(&self, addresses: &[i32], n: usize) {
        for &Stream { access, start, element_bytes, lines } in &self.streams {
            let start =
                start.wrapping_offset((addresses[access] as isize).wrapping_mul(element_bytes));
            for line in n * self.share..lines.min((n + 1) * self.share) {
                prefetch(start.wrapping_add(line * LINE_BYTES));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn prefetch(at: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
}

/// Stable Rust has no prefetch for other processors.
#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: *const u8) {}
