//! Stores the small parts that several kernels take of a large temporary.
//!
//! Fused into those kernels, each would need all of the temporary, which might have to be computed
//! again for every one. Stored, they are taken while its pieces pass by.

use rustc_hash::{FxHashMap, FxHashSet};

use super::choose::Stored;
use crate::graph::{Hint, NodeId, Op};
use crate::plan::Reason;
use crate::plan::rewrite::Simplified;

/// Together, the parts have to be this many times smaller than the whole.
const MIN_SHRINKAGE: usize = 8;

/// How many nodes are searched for the temporary.
const MAX_SEARCHED: usize = 64;

pub(super) fn store_excerpts(
    simplified: &Simplified,
    users: &[usize],
    shared: &[bool],
    stored: &mut Stored,
) {
    let nodes = &simplified.graph.nodes;
    let live = || nodes.iter().enumerate().filter(|&(id, _)| users[id] > 0);
    let is_part = |id: NodeId| matches!(nodes[id].op, Op::Slice { .. } | Op::Gather { .. });
    let mut taken: FxHashMap<NodeId, usize> = FxHashMap::default();
    for (_, node) in live().filter(|&(id, _)| is_part(id)) {
        let total = taken.entry(node.inputs[0]).or_default();
        *total = total.saturating_add(node.len());
    }
    for (id, node) in live().filter(|&(id, _)| shared[id]) {
        let part = if node.op == Op::Reshape { node.inputs[0] } else { id };
        let Some(&whole) = nodes[part].inputs.first().filter(|_| is_part(part)) else { continue };
        let is_allowed = |id| simplified.hints.get(&id) != Some(&Hint::NeverStore);
        if taken[&whole] <= nodes[whole].len() / MIN_SHRINKAGE
            && is_allowed(id)
            && is_allowed(part)
            && reads_as_large_a_temporary(simplified, stored, whole)
        {
            stored.add(part, Reason::Gathered);
        }
    }
}

fn reads_as_large_a_temporary(simplified: &Simplified, stored: &Stored, whole: NodeId) -> bool {
    let nodes = &simplified.graph.nodes;
    let (mut seen, mut pending) = (FxHashSet::default(), vec![whole]);
    while let Some(id) = pending.pop().filter(|_| seen.len() < MAX_SEARCHED) {
        if !stored.has(id) {
            pending.extend(nodes[id].inputs.iter().filter(|&&input| seen.insert(input)));
        } else if !matches!(nodes[id].op, Op::Source(_)) && nodes[id].len() == nodes[whole].len() {
            return true;
        }
    }
    false
}
