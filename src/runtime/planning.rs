//! Finds the plan for a captured graph in the room that the budget leaves, or refuses it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::cache::Cache;
use super::capture::Capture;
use super::{Device, Plan, Request, lock};
use crate::device::Compiled;
use crate::graph::Graph;
use crate::{Bytes, Error, Result, plan};

/// How many launches and nodes the cached plans may have in all: tens of megabytes.
pub(super) const PLAN_CACHE_WEIGHT: usize = 1 << 17;

/// Even a tiny plan weighs this much, which bounds their number.
const LEAST_PLAN_WEIGHT: usize = 1 << 9;

pub(super) type PlanCache = Cache<Graph, Arc<Planned>>;

pub(super) struct Planned {
    pub plan: plan::Plan,
    /// The room that it was made for.
    room: u64,
    pub kernels: OnceLock<Vec<Compiled>>,
}

impl Planned {
    /// A few bytes more or less, as when a loop keeps its losses, are no reason to plan again.
    fn suits(&self, room: u64) -> bool {
        let about_as_much = room <= self.room.saturating_add(self.room / 64);
        self.plan.bytes() <= room && (self.plan.unconstrained || about_as_much)
    }
}

impl Device {
    /// Plans a request without running any of it.
    pub(crate) fn dry_run(&self, request: &Request) -> Result<Plan> {
        let capture = Capture::new(request)?;
        let other_bytes = self.other_bytes(&capture);
        Ok(Plan::new(self, &capture, &self.planned(&capture)?.plan, other_bytes))
    }

    /// The bytes of the live values that a step does not use.
    fn other_bytes(&self, capture: &Capture) -> u64 {
        let used: u64 = capture.values().map(|value| value.resident_bytes()).sum();
        self.memory().live_bytes.saturating_sub(used)
    }

    pub(super) fn planned(&self, capture: &Capture) -> Result<Arc<Planned>> {
        let shared = &self.shared;
        let (budget, other_bytes) = (shared.ledger.budget(), self.other_bytes(capture));
        let taken = other_bytes + shared.description.staging_bytes;
        let room = budget.saturating_sub(taken);

        let cached = lock(&shared.plans).get(&capture.graph).filter(|planned| planned.suits(room));
        let planned = match cached {
            Some(planned) => planned,
            None => {
                shared.counts.plans.fetch_add(1, Relaxed);
                let plan = plan::plan(&capture.graph, &shared.profile, room)?;
                let weight =
                    (plan.launches.len() + capture.graph.nodes.len()).max(LEAST_PLAN_WEIGHT);
                let planned = Arc::new(Planned { plan, room, kernels: OnceLock::new() });
                if planned.suits(room) {
                    lock(&shared.plans).insert(capture.graph.clone(), planned.clone(), weight);
                }
                planned
            }
        };
        if planned.plan.bytes() + taken > budget {
            return Err(refusal(&Plan::new(self, capture, &planned.plan, other_bytes)));
        }
        Ok(planned)
    }
}

fn refusal(smallest: &Plan) -> Error {
    // A round figure, with slack for the few results that a training loop keeps between steps.
    let unit = if smallest.peak_bytes() >= 64 << 20 { 1 << 20 } else { 1 << 10 };
    let fits_in = (smallest.peak_bytes() + unit / 2).next_multiple_of(unit);
    let suggestion = if unit == 1 << 20 {
        format!("{}MiB", fits_in >> 20)
    } else {
        format!("{}KiB", fits_in >> 10)
    };
    let message = format!(
        "the step does not fit in a budget of {}; it fits in {suggestion} or more\n{}",
        Bytes::new(smallest.budget_bytes()),
        smallest.breakdown(),
    );
    Error::refusal(message.trim_end().to_owned(), fits_in)
}
