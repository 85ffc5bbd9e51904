//! What a pass has to provide.

use std::ops::Range;

use pulp::Simd;

use super::head::Head;
use super::tile::Tile;
use super::vector::Vector;

/// The results of one panel, while they are summed. `staging` has room for any panel.
pub(super) trait Sums<S: Simd, const N: usize> {
    fn new(simd: S, head: &Head) -> Self;

    fn start(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]);

    /// Adds a tile's terms. Each `scratch` has a vector for each of its rows.
    fn add(&mut self, tile: &Tile<S>, scratch: [&mut [Vector<S, N>]; 3]);

    /// Stores the results, or merges them with those of earlier launches.
    ///
    /// # Safety
    /// Nothing else may touch the results of these rows meanwhile.
    unsafe fn finish(&mut self, head: &Head, rows: Range<usize>, staging: &mut [f32]);
}
