//! Which of the values that outlive a step stay on the device. The others live in the offload
//! tier, and stream through the arena.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{Hint, Limits};
use crate::plan::lower::{Program, Storage};

/// Below this size a transfer costs more in latency than in bytes, so such values stay first.
const SMALL_BYTES: u64 = 64 << 10;

/// The bytes of the pages that stay on the device.
pub(super) fn resident_bytes(program: &Program, limits: &Limits) -> u64 {
    (program.values.iter())
        .filter(|value| {
            matches!(value.storage, Storage::Source(_) | Storage::Output(_)) && !value.streamed
        })
        .flat_map(|value| limits.page_bytes(&value.shape, value.dtype))
        .sum()
}

/// The bytes of the sources and outputs that live in the tier.
pub(super) fn streamed_bytes(program: &Program) -> u64 {
    (program.values.iter())
        .filter(|value| value.streamed && !matches!(value.storage, Storage::Updated(_)))
        .map(|value| value.dtype.bytes_of(&value.shape))
        .sum()
}

/// The program with at most `bytes` of its sources and outputs resident: those used most.
pub(super) fn keep_resident(program: &Program, limits: &Limits, bytes: u64) -> Program {
    let mut uses: FxHashMap<Storage, usize> = FxHashMap::default();
    for operation in &program.operations {
        for value in operation.inputs().chain(operation.results()) {
            *uses.entry(program.values[value].storage.before_update()).or_default() += 1;
        }
    }
    let mut persistent: Vec<(Storage, u64)> = (program.values.iter().enumerate())
        .filter(|(id, value)| {
            matches!(value.storage, Storage::Source(_) | Storage::Output(_))
                && !program.checks.contains(id)
        })
        .filter(|(_, value)| value.hint != Some(Hint::Keep))
        .map(|(_, value)| {
            (value.storage, limits.page_bytes(&value.shape, value.dtype).iter().sum())
        })
        .collect();
    persistent.sort_by_key(|&(storage, size)| {
        (size > SMALL_BYTES, Reverse(uses.get(&storage).copied()), size)
    });

    let mut spare = bytes;
    let mut streamed = FxHashSet::default();
    for (storage, size) in persistent {
        match spare.checked_sub(size) {
            Some(rest) => spare = rest,
            None => _ = streamed.insert(storage),
        }
    }
    let mut program = program.clone();
    for value in &mut program.values {
        value.streamed = streamed.contains(&value.storage.before_update());
    }
    program
}
