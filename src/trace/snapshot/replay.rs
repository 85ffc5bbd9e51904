//! Follows one device's events, to find how long each block lived and why.

use rustc_hash::FxHashMap;

use super::segments::Span;
use super::stacks::Stack;
use super::{Block, Entry};
use crate::trace::{Arrival, Buffer, Departure, Event, EventKind, Phase, Role, Use, Value};

const BEFORE: &str = "it was allocated before the trace began";
const SAVED: &str = "it was saved for the backward pass";
const TEMPORARY: &str = "it is a temporary of the optimizer's update";

/// The events, and a value for each block. An event's `buffer` is a block for now.
#[derive(Default)]
pub(super) struct Replay {
    pub events: Vec<Event>,
    pub blocks: Vec<(Span, Buffer)>,
    pub values: Vec<Value>,
    /// The latest block at each address.
    latest: FxHashMap<u64, usize>,
    moments: usize,
    phase: Option<Phase>,
    phase_start: usize,
}

impl Replay {
    pub fn new(entries: &[Entry], at_the_end: &[Block]) -> Self {
        let mut replay = Self { moments: entries.len() + 1, ..Self::default() };
        let has_lines = entries.iter().any(|entry| entry.block.stack.has_line);
        let mut backward_call = None;
        for (entry, moment) in entries.iter().zip(1..) {
            let Entry { kind, mut block, .. } = *entry;
            let stack = &mut block.stack;
            if stack.calls_backward {
                backward_call = stack.site;
            }
            // What has no Python frame comes from the backward thread, which the user's call started.
            if matches!(kind, EventKind::Allocate | EventKind::OutOfMemory) && !stack.has_line {
                if has_lines && stack.role.is_none() {
                    (stack.role, stack.phase) = (Some(Role::Gradient), Some(Phase::Backward));
                }
                stack.site = backward_call.or(stack.site);
            }
            replay.follow(kind, block, moment);
        }
        for block in at_the_end {
            match replay.latest.get(&block.address).copied() {
                None => _ = replay.begin(*block, 0),
                Some(known) if replay.is_alive(known) => {
                    let value = &mut replay.values[known];
                    value.site = value.site.or(block.stack.site);
                }
                // Recording stopped before the snapshot was taken.
                Some(_) => _ = replay.begin(*block, entries.len()),
            }
        }
        replay
    }

    fn is_alive(&self, block: usize) -> bool {
        self.blocks[block].1.departure == Departure::Kept
    }

    fn follow(&mut self, kind: EventKind, block: Block, moment: usize) {
        let Stack { site, operator, .. } = block.stack;
        let alive = self.latest.get(&block.address).copied().filter(|&known| self.is_alive(known));
        let mut event = Event { kind, ..Event::default() };
        match kind {
            EventKind::Allocate => {
                self.enter(block.stack, moment);
                if let Some(unfreed) = alive {
                    self.end(unfreed, Stack::default(), moment);
                }
                (event.buffer, event.kernel) = (Some(self.begin(block, moment)), operator);
            }
            EventKind::Free => {
                let unknown = Block { stack: Stack::default(), ..block };
                let start = if self.latest.contains_key(&block.address) { moment } else { 0 };
                let freed = alive.unwrap_or_else(|| self.begin(unknown, start));
                // Unless asked to record frees, PyTorch repeats the allocation's stack.
                let stack =
                    if self.values[freed].site == site { Stack::default() } else { block.stack };
                if alive.is_some() && stack.phase == Some(Phase::Backward) {
                    self.enter(stack, moment);
                }
                self.end(freed, stack, moment);
                (event.buffer, event.site) = (Some(freed), stack.site);
            }
            EventKind::Other => {}
            _ => (event.bytes, event.site, event.kernel) = (Some(block.bytes), site, operator),
        }
        self.events.push(Event { phase: self.phase, ..event });
    }

    fn enter(&mut self, stack: Stack, moment: usize) {
        if stack.role != Some(Role::Scratch) && self.phase != stack.phase {
            (self.phase, self.phase_start) = (stack.phase, moment);
        }
    }

    fn begin(&mut self, block: Block, start: usize) -> usize {
        let (value, end) = (self.values.len(), self.moments);
        let arrival = if start == 0 { Arrival::Existing } else { Arrival::Computed };
        self.blocks.push((
            Span { address: block.address, bytes: block.bytes, start, end },
            Buffer { value, start, end, arrival, departure: Departure::Kept, ..Buffer::default() },
        ));
        self.values.push(Value {
            role: block.stack.role,
            site: block.stack.site,
            reason: (start == 0 && self.moments > 1).then(|| BEFORE.to_owned()),
            ..Value::default()
        });
        self.latest.insert(block.address, value);
        value
    }

    /// The phase in which a block is freed often tells more of its role than its own stack did.
    fn end(&mut self, block: usize, stack: Stack, moment: usize) {
        let ((span, buffer), value) = (&mut self.blocks[block], &mut self.values[block]);
        (span.end, buffer.end, buffer.departure) = (moment, moment, Departure::Freed);
        let in_this_phase = span.start >= self.phase_start;
        match (self.phase, value.role) {
            (Some(Phase::Backward), None | Some(Role::Activation))
                if !in_this_phase && value.site.is_some() =>
            {
                (value.role, value.reason) = (Some(Role::Activation), Some(SAVED.to_owned()));
                let node = stack.operator.filter(|_| stack.phase == Some(Phase::Backward));
                value.uses.extend(node.map(|operator| Use { operator, last: moment - 1 }));
            }
            (_, None) if span.start == 0 => value.role = role_of_earlier_block(stack),
            (Some(Phase::Update), Some(Role::Optimizer)) if in_this_phase => {
                (value.role, value.reason) = (Some(Role::Scratch), Some(TEMPORARY.to_owned()));
            }
            _ => {}
        }
    }
}

/// A block from before the trace has no stack, so whoever frees it is the only sign of its role.
fn role_of_earlier_block(freeing: Stack) -> Option<Role> {
    match freeing.phase {
        Some(Phase::Update) => Some(Role::Optimizer),
        None if freeing.role == Some(Role::Gradient) => Some(Role::Gradient),
        _ => None,
    }
}
