//! Verify: replay a finished plan on addresses alone, sharing no state with the passes.

use std::collections::BTreeMap;

use super::program::Home;
use super::{Plan, Purpose};
use crate::graph::kernel::{Addressing, Bounds, KernelKind, Launch, RESULT, Region};
use crate::graph::{Limits, WORD};

type Verdict = Result<(), &'static str>;

fn ensure(condition: bool, fault: &'static str) -> Verdict {
    if condition { Ok(()) } else { Err(fault) }
}

pub(super) fn verify(plan: &Plan, limits: &Limits) -> Result<(), String> {
    let mut memory = Memory { plan, tenants: BTreeMap::new() };
    for (piece, contents) in plan.contents.iter().enumerate() {
        if let (Home::Source(_), Some(page)) = (contents.home, contents.page) {
            let tenant = Tenant { piece, end: plan.buffers[page], writes: 0, replaces: None };
            memory.tenants.insert((page, 0), tenant);
        }
    }
    for (position, (launch, purpose)) in plan.launches.iter().zip(&plan.purposes).enumerate() {
        (within_limits(plan, launch, limits))
            .and_then(|()| memory.updates_follow_checks(position, purpose))
            .and_then(|()| memory.replay(launch, purpose))
            .map_err(|fault| format!("launch {position} {fault}"))?;
    }
    (memory.results_are_whole().and_then(|()| arena_is_as_stated(plan, limits)))
        .map_err(|fault| format!("the plan {fault}"))
}

fn within_limits(plan: &Plan, launch: &Launch, limits: &Limits) -> Verdict {
    ensure(launch.bindings.len() <= limits.bindings, "has too many bindings")?;
    for (position, region) in launch.bindings.iter().enumerate() {
        ensure(region.bytes <= limits.binding_bytes, "has too large a binding")?;
        let buffer = plan.buffers.get(region.buffer).copied().unwrap_or(0);
        ensure(region.offset + region.bytes <= buffer, "binds memory outside its buffer")?;
        let overlaps = launch.bindings[..position].iter().any(|other| other.overlaps(region));
        ensure(!overlaps, "has overlapping bindings")?;
    }
    for (operand, access) in plan.kernels[launch.kernel].operands.iter().zip(&launch.accesses) {
        let Some(binding) = operand.binding else { continue };
        let len = (launch.bindings[binding].bytes / WORD) as i64;
        let [low, high] = match operand.bounds {
            Bounds::Inside => footprint(access, &launch.extents),
            Bounds::Clamped | Bounds::Gated => [0, access.last.into()],
        };
        ensure(0 <= low && low <= high && high < len, "reaches outside a binding")?;
    }
    Ok(())
}

fn footprint(access: &Addressing, extents: &[usize]) -> [i64; 2] {
    let spans = access.strides.iter().zip(extents).map(|(&s, &n)| i64::from(s) * (n as i64 - 1));
    spans.fold([access.offset.into(); 2], |[low, high], span| {
        [low + span.min(0), high + span.max(0)]
    })
}

fn arena_is_as_stated(plan: &Plan, limits: &Limits) -> Verdict {
    let mut used = vec![0; plan.buffers.len()];
    for region in plan.launches.iter().flat_map(|launch| &launch.bindings) {
        used[region.buffer] = used[region.buffer].max(region.offset + region.bytes);
    }
    ensure(used[..plan.arena_buffers] == *plan.arena(), "misstates the size of the arena")?;
    ensure(plan.buffers.iter().all(|&bytes| bytes <= limits.buffer_bytes), "has too large a buffer")
}

/// The piece that a range of memory holds.
#[derive(Clone, Copy)]
struct Tenant {
    piece: usize,
    end: u64,
    writes: usize,
    /// The whole piece that this one is overwriting in place.
    replaces: Option<usize>,
}

struct Memory<'a> {
    plan: &'a Plan,
    /// By buffer and offset. No two overlap.
    tenants: BTreeMap<(usize, u64), Tenant>,
}

impl Memory<'_> {
    fn is_whole(&self, tenant: &Tenant) -> bool {
        tenant.writes == self.plan.contents[tenant.piece].writes
    }

    fn holds_whole(&self, at: (usize, u64), piece: usize) -> bool {
        self.tenants.get(&at).is_some_and(|tenant| tenant.piece == piece && self.is_whole(tenant))
    }

    fn replay(&mut self, launch: &Launch, purpose: &Purpose) -> Verdict {
        let kernel = &self.plan.kernels[launch.kernel];
        let target = launch.bindings[RESULT];
        let before = self.tenants.get(&(target.buffer, target.offset)).copied();
        for (position, operand) in kernel.operands.iter().enumerate().skip(1) {
            let (Some(binding), Some(piece)) = (operand.binding, purpose.pieces[position]) else {
                continue;
            };
            let region = launch.bindings[binding];
            let mut readable = self.holds_whole((region.buffer, region.offset), piece);
            if binding == RESULT {
                let [read, write] = [position, RESULT].map(|at| &launch.accesses[at]);
                let same_addresses = operand.bounds == Bounds::Inside
                    && (read.offset, &read.strides) == (write.offset, &write.strides);
                ensure(kernel.kind == KernelKind::Map && same_addresses, "overwrites its input")?;
                readable |= before.is_some_and(|t| t.replaces == Some(piece) && !self.is_whole(&t));
            }
            ensure(readable, "reads memory that does not hold its input")?;
        }

        let written = purpose.pieces[RESULT];
        let tenant = match before {
            Some(tenant) if Some(tenant.piece) == written && !self.is_whole(&tenant) => {
                Some(Tenant { writes: tenant.writes + 1, ..tenant })
            }
            _ => {
                ensure(!launch.accumulate, "accumulates into memory that holds something else")?;
                let replaces = before.filter(|old| self.is_whole(old)).map(|old| old.piece);
                let end = target.offset + target.bytes;
                written.map(|piece| Tenant { piece, end, writes: 1, replaces })
            }
        };
        self.clear(target);
        self.tenants.extend(tenant.map(|tenant| ((target.buffer, target.offset), tenant)));
        Ok(())
    }

    fn clear(&mut self, region: Region) {
        let below = (region.buffer, 0)..(region.buffer, region.offset + region.bytes);
        while let Some((&at, tenant)) = self.tenants.range(below.clone()).next_back()
            && tenant.end > region.offset
        {
            self.tenants.remove(&at);
        }
    }

    fn updates_follow_checks(&self, position: usize, purpose: &Purpose) -> Verdict {
        let written = purpose.pieces[RESULT].map(|piece| self.plan.contents[piece].home);
        let early = matches!(written, Some(Home::Updated(_))) && position < self.plan.first_update;
        ensure(!early, "updates a value before the indices are checked")?;
        let pending = position == self.plan.first_update
            && self.unfinished_results().any(|piece| self.plan.contents[piece].is_check);
        ensure(!pending, "is the first update, but an index check is unfinished")
    }

    fn unfinished_results(&self) -> impl Iterator<Item = usize> {
        let results = self.plan.contents.iter().enumerate();
        results.filter_map(|(piece, contents)| match (contents.home, contents.page) {
            (Home::Updated(_) | Home::Output(_), Some(page)) => {
                (!self.holds_whole((page, 0), piece)).then_some(piece)
            }
            _ => None,
        })
    }

    fn results_are_whole(&self) -> Verdict {
        ensure(self.unfinished_results().next().is_none(), "leaves a result unfinished")
    }
}
