//! Fuse: turn the graph into loop nests, folding views, gathers and pointwise chains into the
//! kernels that consume them.

mod call;
mod choose;
mod credit;
mod excerpt;
mod index;
mod nest;

use std::sync::Arc;

pub(crate) use credit::{Credit, Fused};

use super::{Operation, Program, Reason, Storage, Value, ValueId};
use crate::graph::kernel::KernelKind;
use crate::graph::{Graph, Hint, NodeId, Op, Profile};
use crate::plan::Failure;
use crate::plan::rewrite::Simplified;
use crate::{Error, ErrorKind, Result};

pub(super) fn fuse(simplified: &Simplified, profile: &Profile) -> Result<Program, Failure> {
    let graph = &simplified.graph;
    let roots = roots(graph);
    let root_nodes: Vec<NodeId> = roots.iter().map(|root| root.node).collect();
    let mut stored = choose::stored_nodes(simplified, &root_nodes, profile);

    // Users come first, because a nest that cannot absorb an input asks for it to be stored.
    let mut needed = vec![false; graph.nodes.len()];
    for &node in &root_nodes {
        needed[node] = true;
    }
    let mut nests = Vec::new();
    for id in (0..graph.nodes.len()).rev() {
        let node = &graph.nodes[id];
        // Even the list of a larger one's pages would take gigabytes.
        if needed[id] && node.len() as u64 > 1 << 44 {
            let message = format!("a stored tensor may have 2^44 elements, not {:?}", node.shape);
            return Err(Error::new(ErrorKind::TooLarge, message).into());
        }
        if needed[id] && node.len() > 0 && !matches!(node.op, Op::Source(_)) {
            if simplified.hints.get(&id) == Some(&Hint::NeverStore) {
                let reason = stored.reason(id);
                return Err(Failure::Stored { origin: simplified.origins[id], reason });
            }
            let nest = match node.op {
                Op::Result(_) => {
                    needed[node.inputs[0]] = true;
                    continue;
                }
                Op::Call(_) => call::build(simplified, id, &mut stored, profile)?,
                _ => nest::build(graph, id, &mut stored, profile),
            };
            if nest.accesses.iter().any(|a| a.reach[1] - a.reach[0] > i64::from(i32::MAX)) {
                let message = "a gather or scatter may span at most 2,147,483,647 elements";
                return Err(Error::new(ErrorKind::TooLarge, message).into());
            }
            // A kernel writes all of its results, whether or not they are read.
            for node in nest.inputs().chain(nest.results()) {
                needed[node] = true;
            }
            nests.push((nest, credit::credit(simplified, &stored, id)));
        }
    }

    let (check_reasons, first_backward) = (simplified.checks.clone(), graph.first_backward);
    let mut program = Program { check_reasons, first_backward, ..Program::default() };
    let mut value_of: Vec<ValueId> = vec![ValueId::MAX; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        let storage = match node.op {
            Op::Source(source) => Storage::Source(source),
            Op::Call(_) => continue,
            _ if needed[id] => Storage::Arena,
            _ => continue,
        };
        // Padding that was stored in place of its windows is as short-lived as they would have been.
        let is_transient = simplified.transient.contains(&id)
            || (matches!(node.op, Op::Pad { .. }) && stored.reason(id) == Reason::Transient);
        value_of[id] = program.add_value(Value {
            shape: node.shape.to_vec(),
            dtype: node.dtype,
            storage,
            transient: profile.optimize && is_transient,
            hint: simplified.hints.get(&id).copied(),
            streamed: false,
            origin: simplified.origins[id],
            reason: stored.reason(id),
            grain: 1,
            strip: None,
        });
    }
    for (mut nest, mut credit) in nests.into_iter().rev() {
        for access in &mut nest.accesses {
            access.value = access.value.map(|node| value_of[node]);
        }
        credit.reads.iter_mut().for_each(|(read, _)| *read = value_of[*read]);
        nest.credit = Arc::new(credit);
        if profile.optimize && dwarfs_its_inputs(&program, &nest) {
            program.values[nest.result()].transient = true;
        }
        program.operations.push(nest);
    }

    let first_check = graph.outputs.len() - simplified.checks.len();
    for root in roots {
        let value = give_storage(&mut program, value_of[root.node], root.storage, root.shape);
        if matches!(root.storage, Storage::Output(output) if output >= first_check) {
            program.values[value].reason = Reason::Check;
            program.checks.push(value);
        }
    }
    Ok(program)
}

/// Whether a nest combines a broadcast into a result far larger than all that it reads, as for a
/// table of pairwise distances or attention's mask. Such a value is as cheap to compute again as to keep.
fn dwarfs_its_inputs(program: &Program, nest: &Operation) -> bool {
    // Saturating, because these outgrow a browser's 32 bits.
    let read =
        nest.inputs().map(|input| program.values[input].len()).fold(0, usize::saturating_add);
    let len = program.values[nest.result()].len();
    let points = nest.extents.iter().copied().fold(1, usize::saturating_mul);
    let combines = matches!(nest.kind, KernelKind::Reduce(_) | KernelKind::Scatter);
    let is_operand = program.values[nest.result()].reason == Reason::Operand;
    (combines || is_operand) && len.min(points) / 8 > read
}

/// A value that outlives the step.
struct Root<'a> {
    node: NodeId,
    storage: Storage,
    shape: &'a [usize],
}

fn roots(graph: &Graph) -> Vec<Root<'_>> {
    let updates = graph.updates.iter().map(|update| match graph.nodes[update.target].op {
        Op::Source(source) => (update.value, Storage::Updated(source)),
        _ => unreachable!("the target of an update is a source"),
    });
    let outputs = graph.outputs.iter().enumerate().map(|(n, &id)| (id, Storage::Output(n)));
    (updates.chain(outputs))
        .map(|(id, storage)| {
            // A reshape has its input's bytes, so the input can be written straight to the storage.
            let node = &graph.nodes[id];
            let stored = if node.op == Op::Reshape { node.inputs[0] } else { id };
            Root { node: stored, storage, shape: &node.shape }
        })
        .collect()
}

/// Moves a temporary into `storage`, or copies a value that lives elsewhere already.
fn give_storage(program: &mut Program, id: ValueId, storage: Storage, shape: &[usize]) -> ValueId {
    // Only a temporary lets a tiling widen a 16-bit product, or cut where a composite's tiles end.
    let Value { reason, dtype, .. } = program.values[id];
    let is_movable = reason != Reason::Call && !(reason == Reason::Product && dtype.is_narrow());
    let persistent = Value {
        storage,
        hint: None,
        transient: false,
        shape: shape.to_vec(),
        reason: Reason::Result,
        ..program.values[id].clone()
    };

    if program.is_temporary(id) && is_movable {
        program.values[id] = persistent;
        return id;
    }
    let len = persistent.len();
    let copy = program.add_value(persistent);
    if len > 0 {
        program.operations.push(Operation::copy(id, copy, len, dtype));
    }
    copy
}
