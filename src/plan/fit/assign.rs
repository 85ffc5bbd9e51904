//! Buffer assignment: give each slot an offset in one of the arena's buffers, as a rule largest first.

use std::cmp::{Reverse, min_by_key};
use std::fmt::{self, Display, Formatter};
use std::ops::Range;

use super::timeline::{Slot, SlotId, live_bytes};

pub(in crate::plan) struct Assignment {
    /// For each slot, its buffer and its offset there.
    pub addresses: Vec<(usize, u64)>,
    /// The size of each buffer.
    pub buffers: Vec<u64>,
}

impl Assignment {
    pub fn bytes(&self) -> u64 {
        self.buffers.iter().sum()
    }
}

impl Display for Assignment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (slot, (buffer, offset)) in self.addresses.iter().enumerate() {
            writeln!(f, "s{slot} at b{buffer}[{offset}]")?;
        }
        writeln!(f, "buffers {:?}", self.buffers)
    }
}

/// No buffer grows past `buffer_bytes`. Other orders are tried while gaps add 0.5% to the most
/// that is live at once.
pub(super) fn assign(slots: &[Slot], buffer_bytes: u64) -> Assignment {
    let runs = slots.iter().map(|slot| slot.last + 1).max().unwrap_or(0);
    let least = live_bytes(slots, runs).into_iter().max().unwrap_or(0);
    let assign_by = |priority| assign_by(priority, slots, runs, buffer_bytes);
    let priorities: [fn(&Slot) -> [u64; 2]; 3] = [
        |slot| [slot.bytes, (slot.last - slot.first) as u64],
        |slot| [slot.bytes, u64::MAX - slot.first as u64],
        |slot| [(slot.last - slot.first) as u64, slot.bytes],
    ];
    let mut best = assign_by(priorities[0]);
    for &priority in &priorities[1..] {
        if best.bytes().saturating_sub(least) > least / 200 {
            best = min_by_key(best, assign_by(priority), Assignment::bytes);
        }
    }
    best
}

fn assign_by(
    priority: fn(&Slot) -> [u64; 2],
    slots: &[Slot],
    runs: usize,
    buffer_bytes: u64,
) -> Assignment {
    let mut order: Vec<SlotId> = (0..slots.len()).collect();
    order.sort_by_key(|&id| Reverse(priority(&slots[id])));

    // Buffers are consecutive stretches of one address space, and no slot spans two.
    let mut assignment = Assignment { addresses: vec![(0, 0); slots.len()], buffers: Vec::new() };
    let mut occupancy = Occupancy::new(runs);
    for id in order {
        let Slot { bytes, first, last } = slots[id];
        let mut start: u64 = 0;
        for (low, high) in occupancy.during(first..last + 1) {
            if start + bytes <= low {
                break;
            }
            start = start.max(high);
            if start % buffer_bytes + bytes > buffer_bytes {
                start = start.next_multiple_of(buffer_bytes);
            }
        }
        occupancy.insert(first..last + 1, (start, start + bytes));

        let (buffer, offset) = ((start / buffer_bytes) as usize, start % buffer_bytes);
        assignment.addresses[id] = (buffer, offset);
        assignment.buffers.resize(assignment.buffers.len().max(buffer + 1), 0);
        assignment.buffers[buffer] = assignment.buffers[buffer].max(offset + bytes);
    }
    assignment
}

/// Sorted address ranges that neither overlap nor touch.
#[derive(Clone, Default)]
struct Addresses(Vec<(u64, u64)>);

impl Addresses {
    fn insert(&mut self, (low, high): (u64, u64)) {
        let touched = self.0.partition_point(|range| range.1 < low)
            ..self.0.partition_point(|range| range.0 <= high);
        let merged =
            self.0[touched.clone()].iter().fold((low, high), |a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.0.splice(touched, [merged]);
    }
}

/// A segment tree over time. Neighbouring slots merge into one range, so a query stays short
/// however many are live.
struct Occupancy {
    leaves: usize,
    /// For each node, what is taken for all of its time, and what is taken for any of it.
    throughout: Vec<Addresses>,
    sometime: Vec<Addresses>,
}

impl Occupancy {
    fn new(runs: usize) -> Self {
        let leaves = runs.next_power_of_two();
        let empty = vec![Addresses::default(); 2 * leaves];
        Self { leaves, throughout: empty.clone(), sometime: empty }
    }

    /// The nodes that meet `time`, down to those that lie inside it, and whether each does.
    fn nodes(&self, time: Range<usize>) -> impl Iterator<Item = (usize, bool)> + use<> {
        let mut pending = vec![(1, 0..self.leaves)];
        std::iter::from_fn(move || {
            let (node, span) = pending.pop()?;
            let (inside, middle) =
                (time.start <= span.start && span.end <= time.end, span.start.midpoint(span.end));
            pending
                .extend((!inside && time.start < middle).then_some((2 * node, span.start..middle)));
            pending
                .extend((!inside && middle < time.end).then_some((2 * node + 1, middle..span.end)));
            Some((node, inside))
        })
    }

    fn insert(&mut self, time: Range<usize>, range: (u64, u64)) {
        for (node, inside) in self.nodes(time) {
            self.sometime[node].insert(range);
            if inside {
                self.throughout[node].insert(range);
            }
        }
    }

    /// The ranges that are taken at some moment of `time`, by their start.
    fn during(&self, time: Range<usize>) -> Vec<(u64, u64)> {
        let sets = self.nodes(time).map(|(node, inside)| {
            if inside { &self.sometime[node] } else { &self.throughout[node] }
        });
        let mut taken: Vec<(u64, u64)> = sets.flat_map(|set| &set.0).copied().collect();
        taken.sort();
        taken
    }
}
