//! Running sums, as masked reductions over short blocks.

use crate::graph::shape::with_axis;
use crate::tensor::Tensor;

/// The length of a block, and so the work for each element.
const BLOCK: usize = 16;

impl Tensor {
    /// The sum of each element and all before it along `axis`.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Self {
        let x = self.at_least_vector();
        x.running_sum(x.axis("cumsum", axis)).reshape(self.shape())
    }

    /// Recurses once for each factor of [`BLOCK`] in the length.
    #[track_caller]
    fn running_sum(&self, axis: usize) -> Self {
        let (length, along) = (self.shape()[axis], axis as isize);
        if length <= BLOCK {
            return self.terms_up_to_each(axis).sum(axis + 1);
        }
        let count = length.div_ceil(BLOCK);
        let mut shape = with_axis(self.shape(), axis, BLOCK);
        shape.insert(axis, count);
        let blocks = self.pad(along, 0, count * BLOCK - length).reshape(shape);
        let before =
            blocks.sum_keepdim(axis + 1).running_sum(axis).pad(along, 1, 0).narrow(along, 0, count);
        // As one more term of the same sum, what came before needs no pass of its own.
        let carried = before.unsqueeze(along + 2).pad(along + 2, 0, BLOCK - 1);
        let sums = (blocks.terms_up_to_each(axis + 1) + carried).sum(axis + 2);
        sums.flatten(along, along + 1).narrow(along, 0, length)
    }

    /// Adds an axis after `axis`, along which lie the terms of each running sum, and then zeros.
    #[track_caller]
    fn terms_up_to_each(&self, axis: usize) -> Self {
        let terms = self.unsqueeze(axis as isize);
        let ends = self.positions_along(axis).unsqueeze(axis as isize + 1);
        terms.positions_along(axis + 1).le(ends).where_cond(&terms, terms.zeros_like())
    }
}
