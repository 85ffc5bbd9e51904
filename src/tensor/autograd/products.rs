//! The gradient of a weight that a loop multiplies by a few rows in each step is one product for
//! each block of steps. A product for each step would spend its time adding up whole weights.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::FEW;
use super::slices::{Patch, overlay};
use super::twins::Twins;
use crate::graph::Op;
use crate::runtime::{Node, Recipe};
use crate::tensor::Tensor;

/// What waits for a block's product is at most this many times as large as the weight...
const MAX_WAITING: usize = 4;
/// ...and comes from at most this many steps.
const MAX_STEPS: usize = 64;

/// What the products that are batched have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Family {
    weight: u64,
    /// Which factor the weight is.
    position: usize,
    /// The rows of the other factor, or its columns if it is the right one.
    rows: usize,
    /// How many products make a block. Even with one, the blocks are added up in place.
    steps: usize,
}

pub(super) struct Products {
    /// By product and factor.
    members: FxHashMap<(u64, usize), Family>,
    /// How many members have yet to be visited, and the pairs `[a, b]` whose `aᵀ b` is still to add.
    families: FxHashMap<Family, (usize, Vec<[Tensor; 2]>)>,
}

impl Products {
    pub fn among<'a>(path: &[&'a Arc<Node>], on_path: &FxHashSet<u64>, twins: &Twins<'a>) -> Self {
        let (mut members, mut families) = (FxHashMap::default(), FxHashMap::default());
        for &node in path.iter().filter(|node| matches!(node.recipe, Recipe::Op(Op::Matmul))) {
            for (position, factor) in node.inputs.iter().enumerate() {
                let [height, width] = factor.shape[..] else { continue };
                let rows = node.shape[1 - position];
                let (len, waiting) = (height * width, rows.saturating_mul(height + width));
                if on_path.contains(&factor.id) && waiting > 0 {
                    // Unless a step's factors are smaller than the weight, copying them saves nothing.
                    let most =
                        if waiting > len { 1 } else { len.saturating_mul(MAX_WAITING) / waiting };
                    let steps = 1 << most.min(MAX_STEPS).ilog2();
                    let family = Family { weight: twins.eldest(factor).id, position, rows, steps };
                    members.insert((node.id, position), family);
                    families.entry(family).or_insert((0, Vec::new())).0 += 1;
                }
            }
        }
        families.retain(|_, (count, _)| *count > FEW);
        members.retain(|_, family| families.contains_key(family));
        Self { members, families }
    }

    pub fn has(&self, node: &Node, position: usize) -> bool {
        self.members.contains_key(&(node.id, position))
    }

    /// Takes a member's gradient `g`. If that ends a block, gives its part of the weight's gradient.
    pub fn collect(
        &mut self,
        node: &Node,
        position: usize,
        factors: &[Tensor],
        g: &Tensor,
    ) -> Option<Tensor> {
        let family = self.members[&(node.id, position)];
        if family.steps == 1 {
            let (a, b) = (&factors[0], &factors[1]);
            return Some(if position == 0 { g.product(&b.t()) } else { a.t().product(g) });
        }
        let (awaited, pairs) = self.families.get_mut(&family).expect("a member has a family");
        pairs.push(match position {
            0 => [g.t(), factors[1].t()],
            _ => [factors[0].clone(), g.clone()],
        });
        *awaited -= 1;
        // Counted from the first step, a block is also a part of the join of a scanned input's
        // gradient wherever `g` is that, and the two share one copy.
        awaited.is_multiple_of(family.steps).then(|| {
            let block = std::mem::take(pairs);
            let [a, b] = [0, 1].map(|side| stacked(block.iter().rev().map(|pair| &pair[side])));
            a.t().product(&b)
        })
    }
}

/// The rows of matrices of one shape, one after the other.
fn stacked<'a>(matrices: impl Iterator<Item = &'a Tensor>) -> Tensor {
    let patch = |(start, matrix): (usize, &Tensor)| Patch { start, values: matrix.unsqueeze(0) };
    let patches: Vec<Patch> = matrices.enumerate().map(patch).collect();
    let (count, dtype) = (patches.len(), patches[0].values.dtype());
    let is_uniform = patches.iter().all(|patch| patch.values.dtype() == dtype);
    let all = overlay(patches, 0, count);
    if is_uniform { all.cast(dtype) } else { all }.flatten(0, 1)
}
