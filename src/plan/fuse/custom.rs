//! Custom operators fuse with nothing, and need each row of an operand in one piece of memory.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::choose::Stored;
use crate::graph::kernel::KernelKind;
use crate::graph::{Custom, Graph, Limits, NodeId, Op, WORD};
use crate::plan::Reason;
use crate::plan::call::Call;
use crate::plan::program::{Access, Operation, Program, Storage, Value, ValueId};
use crate::{Bytes, Error, ErrorKind, Result};

/// Numbers the calls, each of which may have several outputs.
pub(super) type CallIds = FxHashMap<(Arc<Custom>, Vec<NodeId>), usize>;

/// The node that has an input's elements in the input's order.
pub(super) fn operand(graph: &Graph, stored: &Stored, input: NodeId) -> NodeId {
    let node = &graph.nodes[input];
    if node.op == Op::Reshape && !stored.has(input) { node.inputs[0] } else { input }
}

/// The operation that computes `root`, if that is a custom operator's. Its accesses name nodes.
pub(super) fn build(
    graph: &Graph,
    root: NodeId,
    stored: &Stored,
    ids: &mut CallIds,
) -> Option<Operation> {
    let node = &graph.nodes[root];
    let Op::Custom { definition, output } = &node.op else { return None };
    let next_id = ids.len();
    let call = Call {
        id: *ids.entry((definition.clone(), node.inputs.to_vec())).or_insert(next_id),
        definition: definition.clone(),
        output: *output,
        input_shapes: node.inputs.iter().map(|&input| graph.nodes[input].shape.to_vec()).collect(),
    };
    let (row, inputs) = (call.part(1), node.inputs.iter().map(|&id| operand(graph, stored, id)));
    let ports = [&definition.outputs[*output]].into_iter().chain(&definition.inputs);
    let accesses = [root].into_iter().chain(inputs).zip(ports).map(|(id, port)| {
        let width = row.len(port) as i64;
        let stride = if port.is_split { width } else { 0 };
        Access { reach: [0, width - 1], ..Access::plain(id, vec![stride]) }
    });
    Some(Operation {
        kind: KernelKind::Custom,
        extents: vec![call.rows()],
        parallel: 1,
        accesses: accesses.collect(),
        call: Some(Arc::new(call)),
        body: Arc::default(),
        scalars: Vec::new(),
        credit: Arc::default(),
    })
}

/// Fails if even one row is too much for the device.
pub(super) fn check(call: &Call, limits: &Limits) -> Result<()> {
    let (definition, row) = (&call.definition, call.part(1));
    let most = limits.binding_elements().min(i32::MAX as usize);
    let problem = match definition.ports().find(|port| row.len(port) > most) {
        Some(port) => format!(
            "needs {} of `{}` at once, and this device binds at most {}; declare more parallel axes",
            Bytes::new((row.len(port) as u64).saturating_mul(WORD)),
            port.name,
            Bytes::new(limits.binding_bytes),
        ),
        None if definition.ports().count() > limits.bindings => {
            format!("has more than the {} tensors that this device binds at once", limits.bindings)
        }
        None => return Ok(()),
    };
    Err(Error::new(
        ErrorKind::TooLarge,
        format!("the custom operator `{}` {problem}", definition.name),
    ))
}

/// Keeps later passes from cutting inside a row of an input. Where the cuts are already given, by
/// pages or by another call, and do not suit, the input is copied.
pub(super) fn keep_rows_whole(program: &mut Program, limits: &Limits) {
    let mut copies: FxHashMap<(ValueId, usize), ValueId> = FxHashMap::default();
    for mut operation in std::mem::take(&mut program.operations) {
        if operation.kind == KernelKind::Custom {
            let width = |access: &Access| access.reach[1] as usize + 1;
            program.values[operation.result()].grain = width(&operation.accesses[0]);
            for access in &mut operation.accesses[1..] {
                let (input, width) = (access.value.expect("an input is a value"), width(access));
                if !coarsen(program, input, width, limits) {
                    let copy = copies.entry((input, width));
                    access.value = Some(*copy.or_insert_with(|| add_copy(program, input, width)));
                }
            }
        }
        program.operations.push(operation);
    }
}

/// Makes a value's grain a multiple of `width`, if it can be.
fn coarsen(program: &mut Program, id: ValueId, width: usize, limits: &Limits) -> bool {
    let Value { grain: old, storage, reason, ref shape, .. } = program.values[id];
    let mut multiples = (old.max(width)..=limits.binding_elements()).step_by(old.max(width));
    let Some(grain) = multiples.find(|grain| grain.is_multiple_of(old.min(width))) else {
        return false;
    };
    match storage {
        Storage::Arena if reason == Reason::Custom => return grain == old,
        Storage::Arena => program.values[id].grain = grain,
        _ if limits.pages(shape).iter().any(|cut| !cut.is_multiple_of(grain)) => return false,
        _ => {
            // An update has to be cut like what it overwrites.
            let versions = program.values.iter_mut();
            let versions =
                versions.filter(|value| value.storage.before_update() == storage.before_update());
            versions.for_each(|value| value.grain = grain);
        }
    }
    true
}

fn add_copy(program: &mut Program, id: ValueId, grain: usize) -> ValueId {
    let original = program.values[id].clone();
    let (len, dtype) = (original.len(), original.dtype);
    let copy = program.add_value(Value {
        storage: Storage::Arena,
        reason: Reason::Joined,
        hint: None,
        transient: false,
        grain,
        ..original
    });
    program.operations.push(Operation::copy(id, copy, len, dtype));
    copy
}
