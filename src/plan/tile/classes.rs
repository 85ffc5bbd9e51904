//! Which operations are alike, in all that tiling looks at.

use rustc_hash::FxHashMap;

use crate::graph::DType;
use crate::graph::kernel::KernelKind;
use crate::plan::intern;
use crate::plan::lower::{Access, Call, Operation, Program, Strip};

pub(super) type Class = usize;

#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a> {
    kind: KernelKind,
    extents: &'a [usize],
    parallel: usize,
    call: Option<&'a Call>,
    /// Values are numbered as they first appear.
    accesses: Vec<Access>,
    per_point: [u64; 2],
    /// The shape, type, grain and strips of each.
    results: Vec<(&'a [usize], DType, usize, Option<Strip>)>,
}

/// The class of each operation, numbered as they first appear.
pub(super) fn classify(program: &Program) -> Vec<Class> {
    let mut classes = FxHashMap::default();
    let class_of = |operation| {
        let next = classes.len();
        *classes.entry(likeness(program, operation)).or_insert(next)
    };
    program.operations.iter().map(class_of).collect()
}

fn likeness<'a>(program: &'a Program, operation: &'a Operation) -> Likeness<'a> {
    let mut named = Vec::new();
    let renumbered = operation.accesses.iter().map(|access| Access {
        value: access.value.map(|value| intern(&mut named, value)),
        ..access.clone()
    });
    let results = operation.results().map(|result| &program.values[result]);
    Likeness {
        kind: operation.kind,
        extents: &operation.extents,
        parallel: operation.parallel,
        call: operation.call.as_deref(),
        accesses: renumbered.collect(),
        per_point: [operation.flops_per_point(), operation.work_per_point()],
        results: results
            .map(|value| (&value.shape[..], value.dtype, value.grain, value.strip))
            .collect(),
    }
}
