//! A loop makes the same view in every step, as `weight.t()` does. Their gradients all go to the
//! first, so that what lies beneath sees one view with many users.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::FEW;
use crate::graph::{Op, UnaryOp};
use crate::runtime::{Node, Recipe};

/// Roundings stay apart for longer, because the terms of their gradient then wait in 16 bits.
const FEW_ROUNDED: usize = 4 * FEW;

/// By node, the eldest of the many that equal it.
pub(super) struct Twins<'a>(FxHashMap<u64, &'a Node>);

impl<'a> Twins<'a> {
    /// A node whose own gradient is wanted equals no other.
    pub fn among(path: &[&'a Arc<Node>], wanted: &FxHashSet<u64>) -> Self {
        let (mut twins, mut known) = (Self(FxHashMap::default()), FxHashMap::default());
        let mut counts: FxHashMap<u64, usize> = FxHashMap::default();
        for &node in path.iter().filter(|node| !wanted.contains(&node.id)) {
            if let Recipe::Op(op) = &node.recipe
                && is_rearrangement(op)
            {
                let key = (twins.eldest(&node.inputs[0]).id, op, &node.shape[..]);
                let eldest: &Node = known.entry(key).or_insert(&**node);
                twins.0.insert(node.id, eldest);
                *counts.entry(eldest.id).or_default() += 1;
            }
        }
        let rounds = |node: &Node| matches!(&node.recipe, Recipe::Op(op) if op.is_narrowing());
        twins.0.retain(|_, eldest| {
            counts[&eldest.id] > if rounds(eldest) { FEW_ROUNDED } else { FEW }
        });
        twins
    }

    /// The node that takes this one's gradient.
    pub fn eldest(&self, node: &'a Node) -> &'a Node {
        self.0.get(&node.id).copied().unwrap_or(node)
    }
}

/// Whether a sum of gradients is no larger before the operator's derivative than after it.
fn is_rearrangement(op: &Op) -> bool {
    op.is_narrowing()
        || matches!(op, Op::Reshape | Op::Permute(_) | Op::Slice { .. } | Op::Unary(UnaryOp::Widen))
}
