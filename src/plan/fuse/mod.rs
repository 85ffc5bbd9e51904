//! Fuse: turn the graph into loop nests, folding views, gathers and pointwise chains into the
//! kernels that consume them.

mod choose;
mod index;
mod nest;

use super::Failure;
use super::program::{Home, Operation, Program, Value, ValueId};
use super::simplify::Simplified;
use crate::graph::kernel::KernelKind;
use crate::graph::{Graph, Hint, Limits, NodeId, Op};
use crate::{Error, ErrorKind, Result};

pub(super) fn fuse(simplified: &Simplified, limits: &Limits) -> Result<Program, Failure> {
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
            if simplified.hints.get(&id) == Some(&Hint::NeverStore) {
                let reason = why_stored(graph, id, &root_nodes);
                return Err(Failure::Stored { origin: simplified.origins[id], reason });
            }
            let nest = nest::build(graph, id, &mut stored, limits);
            if nest.accesses.iter().any(|a| a.reach[1] - a.reach[0] > i64::from(i32::MAX)) {
                let message = "a gather or scatter may span at most 2,147,483,647 elements";
                return Err(Error::new(ErrorKind::TooLarge, message).into());
            }
            for input in nest.inputs() {
                needed[input] = true;
            }
            nests.push(nest);
        }
    }

    let (check_reasons, first_backward) = (simplified.checks.clone(), graph.first_backward);
    let mut program = Program { check_reasons, first_backward, ..Program::default() };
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
            hint: simplified.hints.get(&id).copied(),
            streamed: false,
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

fn why_stored(graph: &Graph, id: NodeId, roots: &[NodeId]) -> &'static str {
    let shows_it = |&input: &NodeId| choose::through_views(graph, input).any(|node| node == id);
    match graph.nodes[id].op {
        _ if roots.contains(&id) => "the step returns it, or gives it to a parameter",
        Op::Reduce(_) | Op::Scatter { .. } | Op::Matmul => {
            "it is the result of a reduction, a scatter or a product"
        }
        _ if graph
            .nodes
            .iter()
            .any(|node| node.op == Op::Matmul && node.inputs.iter().any(shows_it)) =>
        {
            "a product reads it, and products read only memory"
        }
        _ => {
            "an extreme is sought in it, a reshape regroups it, or its expression is too large for one kernel"
        }
    }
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
    let housed = Value {
        home,
        hint: None,
        transient: false,
        shape: shape.to_vec(),
        ..program.values[id].clone()
    };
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
