//! Legalize: choose, for each composite, between the device's kernel and the decomposition.
//!
//! Nodes keep their numbers, by which reports find their source lines. What was not chosen is left
//! without users.

use crate::graph::composite::Indexing;
use crate::graph::{Call, Composite, Graph, Node, NodeId, Op, Profile};

pub(in crate::plan) fn legalize(graph: &Graph, profile: &Profile) -> Graph {
    let mut legal = graph.clone();
    let mut replacement: Vec<NodeId> = (0..graph.nodes.len()).collect();
    let mut is_kept = vec![false; graph.nodes.len()];
    for (id, node) in legal.nodes.iter_mut().enumerate() {
        node.inputs.iter_mut().for_each(|input| *input = replacement[*input]);
        match (&node.op, &graph.nodes[id].inputs[..]) {
            (Op::Call(call), inputs) => {
                let (operands, _) = call.split_inputs(inputs);
                is_kept[id] = has_kernel(graph, call, operands, profile);
                node.inputs.truncate(operands.len());
            }
            (&Op::Result(n), &[call]) if !is_kept[call] => {
                let Node { op: Op::Call(call), inputs, .. } = &graph.nodes[call] else {
                    unreachable!("a result is of a call");
                };
                replacement[id] = replacement[call.split_inputs(inputs).1[n]];
            }
            _ => {}
        }
    }
    let updates = legal.updates.iter_mut().map(|update| &mut update.value);
    legal.outputs.iter_mut().chain(updates).for_each(|root| *root = replacement[*root]);
    legal
}

fn has_kernel(graph: &Graph, call: &Call, operands: &[NodeId], profile: &Profile) -> bool {
    if matches!(call.composite, Composite::Custom(_)) {
        return true;
    }
    let Some(native) = profile.composites.kernel_for(&call.composite).filter(|_| profile.optimize)
    else {
        return false;
    };
    let operands = || operands.iter().map(|&operand| &graph.nodes[operand]);
    let signature = call.composite.signature(&Vec::from_iter(operands().map(|node| &*node.shape)));
    let widest = native.widest_row.min(profile.limits.binding_elements());
    let suits = |(node, indexing): (&Node, &Indexing)| match indexing {
        Indexing::Scalar => node.op.is_fill(),
        Indexing::Rows { .. } => node.len() > 0,
    };
    operands().zip(&signature.operands).all(suits)
        && signature.widths().all(|width| width <= widest)
        && signature.widths().count() <= profile.limits.bindings
}
