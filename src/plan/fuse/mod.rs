//! Fuse: turn the graph into loop nests, folding views, gathers and pointwise chains into the
//! kernels that consume them.

mod choose;
mod index;
mod nest;

use super::program::{Home, Operation, Program, Value, ValueId};
use super::simplify::Simplified;
use crate::graph::kernel::KernelKind;
use crate::graph::{Graph, Limits, NodeId, Op};
use crate::{Error, ErrorKind, Result};

pub(super) fn fuse(simplified: &Simplified, limits: &Limits) -> Result<Program> {
    let graph = &simplified.graph;
    let roots = roots(graph);
    let root_nodes: Vec<NodeId> = roots.iter().map(|root| root.node).collect();
    let mut stored = choose::stored_nodes(simplified, &root_nodes, limits);

    // Users come first, because a nest that cannot absorb an input asks for it to be stored.
    let mut needed = vec![false; graph.nodes.len()];
    for &node in &root_nodes {
        needed[node] = true;
    }
    let mut nests = Vec::new();
    for id in (0..graph.nodes.len()).rev() {
        let node = &graph.nodes[id];
        if needed[id] && node.len() > 0 && !matches!(node.op, Op::Source(_)) {
            let nest = nest::build(graph, id, &mut stored, limits);
            if nest.accesses.iter().any(|a| a.reach[1] - a.reach[0] > i64::from(i32::MAX)) {
                let message = "a gather or scatter may span at most 2,147,483,647 elements";
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            for input in nest.inputs() {
                needed[input] = true;
            }
            nests.push(nest);
        }
    }

    let mut program = Program::default();
    let mut value_of: Vec<ValueId> = vec![ValueId::MAX; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        let home = match node.op {
            Op::Source(source) => Home::Source(source),
            _ if needed[id] => Home::Arena,
            _ => continue,
        };
        value_of[id] = program.add_value(Value {
            shape: node.shape.clone(),
            dtype: node.dtype,
            home,
            transient: simplified.transient.contains(&id),
            origin: simplified.origins[id],
        });
    }
    for mut nest in nests.into_iter().rev() {
        for access in &mut nest.accesses {
            access.value = access.value.map(|node| value_of[node]);
        }
        if dwarfs_its_inputs(&program, &nest) {
            program.values[nest.result()].transient = true;
        }
        program.operations.push(nest);
    }

    let first_check = graph.outputs.len() - simplified.checks.len();
    for root in roots {
        let value = give_home(&mut program, value_of[root.node], root.home, root.shape);
        if matches!(root.home, Home::Output(output) if output >= first_check) {
            program.checks.push(value);
        }
    }
    Ok(program)
}

/// Whether a nest combines a broadcast into a result far larger than all that it reads, as for a
/// table of pairwise distances. Such a value is as cheap to compute again as to keep.
fn dwarfs_its_inputs(program: &Program, nest: &Operation) -> bool {
    let read: usize = nest.inputs().map(|input| program.values[input].len()).sum();
    let len = program.values[nest.result()].len();
    let points: usize = nest.extents.iter().product();
    matches!(nest.kind, KernelKind::Reduce(_) | KernelKind::Scatter) && len.min(points) / 8 > read
}

/// A value that outlives the step.
struct Root<'a> {
    node: NodeId,
    home: Home,
    shape: &'a [usize],
}

fn roots(graph: &Graph) -> Vec<Root<'_>> {
    let updates = graph.updates.iter().map(|update| match graph.nodes[update.target].op {
        Op::Source(source) => (update.value, Home::Updated(source)),
        _ => unreachable!("the target of an update is a source"),
    });
    let outputs = graph.outputs.iter().enumerate().map(|(n, &id)| (id, Home::Output(n)));
    (updates.chain(outputs))
        .map(|(id, home)| {
            // A reshape has its input's bytes, so the input can be written straight to the home.
            let node = &graph.nodes[id];
            let stored = if node.op == Op::Reshape { node.inputs[0] } else { id };
            Root { node: stored, home, shape: &node.shape }
        })
        .collect()
}

/// Moves a temporary into `home`, or copies a value that lives elsewhere already.
fn give_home(program: &mut Program, id: ValueId, home: Home, shape: &[usize]) -> ValueId {
    let housed = Value { home, shape: shape.to_vec(), ..program.values[id].clone() };
    if program.is_temporary(id) {
        program.values[id] = housed;
        return id;
    }
    let (len, dtype) = (housed.len(), housed.dtype);
    let copy = program.add_value(housed);
    if len > 0 {
        program.operations.push(Operation::copy(id, copy, len, dtype));
    }
    copy
}
