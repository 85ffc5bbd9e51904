//! A composite's kernel needs each row of an operand in one piece of memory.

use rustc_hash::FxHashMap;

use super::{Operation, Program, Reason, Storage, Value, ValueId};
use crate::graph::Limits;

/// Keeps later passes from cutting inside a row of an input. Where the cuts are already given, by
/// pages or by another call, and do not suit, the input is copied.
pub(super) fn keep_rows_whole(program: &mut Program, limits: &Limits) {
    let mut copies: FxHashMap<(ValueId, usize), ValueId> = FxHashMap::default();
    for mut operation in std::mem::take(&mut program.operations) {
        if operation.call.is_some() {
            for (result, access) in operation.results().zip(&operation.accesses) {
                program.values[result].grain = access.row_width();
            }
            let results = operation.result_count();
            for access in &mut operation.accesses[results..] {
                let (Some(input), width @ 2..) = (access.value, access.row_width()) else {
                    continue;
                };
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
        Storage::Arena if reason == Reason::Call => return grain == old,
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
