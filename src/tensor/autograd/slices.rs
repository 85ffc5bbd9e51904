//! The gradients of many short slices of one tensor are joined. To pad each to the whole and add
//! them would cost the square of their number.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::FEW;
use super::twins::Twins;
use crate::graph::Op;
use crate::runtime::{Node, Recipe};
use crate::tensor::Tensor;
use crate::tensor::ops::join::in_pairs;

/// What the slices that are joined have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Family {
    /// The node that is sliced.
    whole: u64,
    axis: usize,
    length: usize,
    step: usize,
}

pub(super) struct Slices {
    /// By node, its family and where it starts.
    members: FxHashMap<u64, (Family, usize)>,
    /// How many members have yet to be visited, and the gradients of the others.
    families: FxHashMap<Family, (usize, Vec<Patch>)>,
}

impl Slices {
    pub fn among<'a>(path: &[&'a Arc<Node>], wanted: &FxHashSet<u64>, twins: &Twins<'a>) -> Self {
        let (mut members, mut families) = (FxHashMap::default(), FxHashMap::default());
        let mut ranges: FxHashMap<u64, (Family, usize)> = FxHashMap::default();
        for &node in path {
            let Recipe::Op(Op::Slice { axis, start, step: step @ 1.. }) = node.recipe else {
                continue;
            };
            let (input, step) = (twins.eldest(&node.inputs[0]), step.unsigned_abs());
            // A slice of a range is a slice of the whole, so a loop may peel off one step at a time.
            let (family, start) = match ranges.get(&input.id) {
                Some(&(outer, first)) if outer.axis == axis => {
                    (Family { step, ..outer }, first + start)
                }
                _ => (Family { whole: input.id, axis, length: input.shape[axis], step }, start),
            };
            if wanted.contains(&node.id) {
                // It may be the path's first node, with no gradient to pass on.
                if path.binary_search_by_key(&input.id, |node| node.id).is_err() {
                    continue;
                }
            } else if step == 1 {
                ranges.insert(node.id, (family, start));
            }
            // A long slice costs little more with its padding, and should not wait for the others.
            let is_short = (1..family.length.div_ceil(FEW)).contains(&node.shape[axis]);
            if is_short && twins.eldest(node).id == node.id {
                members.insert(node.id, (family, start));
                families.entry(family).or_insert((0, Vec::new())).0 += 1;
            }
        }
        families.retain(|_, (count, _)| *count > FEW);
        members.retain(|_, (family, _)| families.contains_key(family));
        Self { members, families }
    }

    pub fn has(&self, node: &Node) -> bool {
        self.members.contains_key(&node.id)
    }

    /// Takes a member's gradient. After a family's last, gives the sliced node and its gradient.
    pub fn collect(&mut self, node: &Node, g: Option<Tensor>) -> Option<(u64, Tensor)> {
        let (family, start) = self.members[&node.id];
        let (awaited, patches) = self.families.get_mut(&family).expect("a member has a family");
        patches.extend(g.map(|values| Patch { start, values }));
        *awaited -= 1;
        (*awaited == 0 && !patches.is_empty())
            .then(|| (family.whole, family.join(std::mem::take(patches))))
    }
}

impl Family {
    fn join(self, patches: Vec<Patch>) -> Tensor {
        let Self { axis, length, step, .. } = self;
        if step == 1 {
            return overlay(patches, axis, length);
        }
        // With the axis folded into rows of `step`, a strided slice is a range of one column.
        let (along, rows) = (axis as isize, length.div_ceil(step));
        let mut columns: BTreeMap<usize, Vec<Patch>> = BTreeMap::new();
        for Patch { start, values } in patches {
            columns.entry(start % step).or_default().push(Patch { start: start / step, values });
        }
        let columns = columns.into_iter().map(|(start, patches)| Patch {
            start,
            values: overlay(patches, axis, rows).unsqueeze(along + 1),
        });
        overlay(columns.collect(), axis + 1, step)
            .flatten(along, along + 1)
            .narrow(along, 0, length)
    }
}

/// Values at a place along an axis, with zeros around them.
#[derive(Clone)]
pub(super) struct Patch {
    pub start: usize,
    pub values: Tensor,
}

/// The sum of patches, which may overlap or leave gaps, along an axis of `length`.
pub(super) fn overlay(mut patches: Vec<Patch>, axis: usize, length: usize) -> Tensor {
    let end = |patch: &Patch| patch.start + patch.values.shape()[axis];
    let padded = |patch: &Patch, from: usize, to: usize| match [patch.start - from, to - end(patch)]
    {
        [0, 0] => patch.values.clone(),
        [before, after] => patch.values.pad(axis as isize, before, after),
    };
    patches.sort_by_key(|patch| (patch.start, end(patch)));
    let add = |a: &Patch, b: &Patch| {
        let (start, end) = (a.start, end(a).max(end(b)));
        Patch { start, values: padded(a, start, end) + padded(b, start, end) }
    };
    padded(&in_pairs(patches, add, |patch| &mut patch.values), 0, length)
}
