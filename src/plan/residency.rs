//! Which of the values that outlive a step stay on the device. The others live in the offload
//! tier, and stream through the arena.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{Home, Program};
use crate::graph::{Hint, Limits};

/// Below this size a transfer costs more in latency than in bytes, so such values stay first.
const SMALL_BYTES: u64 = 64 << 10;

/// The bytes of the pages that stay on the device.
pub(super) fn resident_bytes(program: &Program, limits: &Limits) -> u64 {
    (program.values.iter())
        .filter(|value| matches!(value.home, Home::Source(_) | Home::Output(_)) && !value.streamed)
        .flat_map(|value| limits.page_bytes(&value.shape, value.dtype))
        .sum()
}

/// The program with at most `bytes` of its sources and outputs resident: those used most.
pub(super) fn keep_resident(program: &Program, limits: &Limits, bytes: u64) -> Program {
    let mut uses: FxHashMap<Home, usize> = FxHashMap::default();
    for operation in &program.operations {
        for value in operation.inputs().chain([operation.result()]) {
            *uses.entry(program.values[value].home.before_update()).or_default() += 1;
        }
    }
    let mut homes: Vec<(Home, u64)> = (program.values.iter().enumerate())
        .filter(|(id, value)| {
            matches!(value.home, Home::Source(_) | Home::Output(_)) && !program.checks.contains(id)
        })
        .filter(|(_, value)| value.hint != Some(Hint::Keep))
        .map(|(_, value)| (value.home, limits.page_bytes(&value.shape, value.dtype).iter().sum()))
        .collect();
    homes
        .sort_by_key(|&(home, size)| (size > SMALL_BYTES, Reverse(uses.get(&home).copied()), size));

    let mut spare = bytes;
    let mut streamed = FxHashSet::default();
    for (home, size) in homes {
        match spare.checked_sub(size) {
            Some(rest) => spare = rest,
            None => _ = streamed.insert(home),
        }
    }
    let mut program = program.clone();
    for value in &mut program.values {
        value.streamed = streamed.contains(&value.home.before_update());
    }
    program
}
