//! Place: give each slot an offset in one of the arena's buffers, largest first.

use std::cmp::Reverse;

use super::timeline::{Slot, SlotId};
use crate::graph::shape;

pub(super) struct Placement {
    /// For each slot, its buffer and its offset there.
    pub addresses: Vec<(usize, u64)>,
    /// The size of each buffer.
    pub buffers: Vec<u64>,
}

impl Placement {
    pub fn bytes(&self) -> u64 {
        self.buffers.iter().sum()
    }
}

/// No buffer grows past `buffer_bytes`.
pub(super) fn place(slots: &[Slot], buffer_bytes: u64) -> Placement {
    let mut by_time: Vec<SlotId> = (0..slots.len()).collect();
    by_time.sort_by_key(|&id| slots[id].first);
    let sorted: Vec<Slot> = by_time.iter().map(|&id| slots[id]).collect();
    let Placement { addresses, buffers } = place_sorted(&sorted, buffer_bytes);
    Placement {
        addresses: shape::inverse(&by_time).iter().map(|&at| addresses[at]).collect(),
        buffers,
    }
}

/// `slots` are in order of their first run.
fn place_sorted(slots: &[Slot], buffer_bytes: u64) -> Placement {
    let mut by_size: Vec<SlotId> = (0..slots.len()).collect();
    by_size
        .sort_by_key(|&id| (Reverse(slots[id].bytes), Reverse(slots[id].last - slots[id].first)));

    // Buffers are consecutive stretches of one address space, and no slot spans two.
    let mut starts = vec![0; slots.len()];
    let mut buffers: Vec<u64> = Vec::new();
    let mut placed = Placed::new(slots);
    let mut taken = Vec::new();
    for id in by_size {
        let bytes = slots[id].bytes;
        taken.clear();
        placed
            .live_with(id, |other| taken.push((starts[other], starts[other] + slots[other].bytes)));
        taken.sort_unstable();
        let mut start: u64 = 0;
        for &(low, high) in &taken {
            if start + bytes <= low {
                break;
            }
            start = start.max(high);
            if start % buffer_bytes + bytes > buffer_bytes {
                start = start.next_multiple_of(buffer_bytes);
            }
        }
        starts[id] = start;
        placed.insert(id);
        let buffer = (start / buffer_bytes) as usize;
        buffers.resize(buffers.len().max(buffer + 1), 0);
        buffers[buffer] = buffers[buffer].max(start % buffer_bytes + bytes);
    }
    let addresses = starts.iter().map(|at| ((at / buffer_bytes) as usize, at % buffer_bytes));
    Placement { addresses: addresses.collect(), buffers }
}

/// An interval index: a binary tree over the slots, which knows when each subtree's last placed
/// slot ends.
struct Placed<'a> {
    slots: &'a [Slot],
    leaves: usize,
    /// One past that run, or zero if none is placed.
    ends: Vec<usize>,
}

impl<'a> Placed<'a> {
    fn new(slots: &'a [Slot]) -> Self {
        let leaves = slots.len().next_power_of_two();
        Self { slots, leaves, ends: vec![0; 2 * leaves] }
    }

    fn insert(&mut self, id: SlotId) {
        let mut node = self.leaves + id;
        while node > 0 {
            self.ends[node] = self.ends[node].max(self.slots[id].last + 1);
            node /= 2;
        }
    }

    /// Visits the placed slots that are live at some moment of this one's life.
    fn live_with(&self, id: SlotId, mut visit: impl FnMut(SlotId)) {
        let Slot { first, last, .. } = self.slots[id];
        let mut pending = vec![(1, 0, self.leaves)];
        while let Some((node, leftmost, width)) = pending.pop() {
            if self.ends[node] <= first || self.slots[leftmost].first > last {
                continue;
            }
            match width / 2 {
                0 => visit(leftmost),
                half => pending
                    .extend([(2 * node, leftmost, half), (2 * node + 1, leftmost + half, half)]),
            }
        }
    }
}
