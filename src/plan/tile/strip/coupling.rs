//! What keeps the strips of a step from going through it independently.

use crate::graph::NodeId;
use crate::plan::lower::Program;

/// The origins of the forward values that are made from all strips, and that later strips read.
pub(in crate::plan) fn couplings(program: &Program) -> Vec<NodeId> {
    let has_strips = |id: usize| program.values[id].strip.is_some();
    // For a value without strips, the first such value that it comes from.
    let mut joined_at: Vec<Option<NodeId>> = vec![None; program.values.len()];
    let mut couplings = Vec::new();
    for operation in &program.operations {
        let result = operation.result();
        let mut earlier = operation.inputs().filter_map(|input| joined_at[input]);
        if has_strips(result) {
            couplings.extend(earlier);
        } else {
            let own = operation.inputs().any(has_strips).then_some(program.values[result].origin);
            joined_at[result] = earlier.next().or(own);
        }
    }
    couplings.retain(|&origin| program.first_backward.is_none_or(|first| origin < first));
    couplings.sort_unstable();
    couplings.dedup();
    couplings
}
