//! Which of the user's operators a loop nest stands for, and which of them it reads each value for.

use rustc_hash::FxHashSet;

use super::choose::Stored;
use crate::graph::{NodeId, Op};
use crate::plan::lower::ValueId;
use crate::plan::rewrite::Simplified;

#[derive(Clone, Debug)]
pub(crate) struct Fused {
    pub op: Op,
    /// The node of the original graph that it came from.
    pub origin: NodeId,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Credit {
    /// In the program's order.
    pub operators: Vec<Fused>,
    pub reads: Vec<(ValueId, Fused)>,
}

/// The credit of the nest that computes `root`. Its reads name nodes.
pub(super) fn credit(simplified: &Simplified, stored: &Stored, root: NodeId) -> Credit {
    let Simplified { graph, origins, .. } = simplified;
    let fused = |id: NodeId| Fused { op: graph.nodes[id].op.clone(), origin: origins[id] };
    let is_backward = |id: NodeId| graph.first_backward.is_some_and(|first| origins[id] >= first);
    let (mut operators, mut reads) = (Vec::new(), Vec::new());
    let (mut seen, mut stack) = (FxHashSet::default(), vec![(root, root)]);
    while let Some((id, user)) = stack.pop() {
        let node = &graph.nodes[id];
        if id != root && stored.has(id) {
            reads.push((id, fused(user)));
            continue;
        }
        operators.extend(node.op.computes().then_some(id));
        // A forward expression that a backward kernel repeats is read for the backward operator.
        let takes_over = node.op.computes() && (is_backward(id) || !is_backward(user));
        let inputs = node.inputs.iter().map(|&input| (input, if takes_over { id } else { user }));
        stack.extend(inputs.filter(|&next| seen.insert(next)));
    }
    operators.sort_unstable();
    operators.dedup();
    Credit { operators: operators.into_iter().map(fused).collect(), reads }
}
