//! Finds the plan for a captured graph in the room that the budget leaves, or refuses it.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashSet;

use super::cache::Cache;
use super::capture::Capture;
use super::explain::{Account, refusal};
use super::value::upgrade_all;
use super::{Device, Origin, Plan, Request, Residence, Value};
use crate::device::{Compiled, DeviceKind};
use crate::graph::{Graph, Op};
use crate::plan::{self, Failure};
use crate::{Bytes, Error, ErrorKind, Result, lock};

/// How many launches and nodes the cached plans may have in all: tens of megabytes.
pub(super) const PLAN_CACHE_WEIGHT: usize = 1 << 17;

/// Even a tiny plan weighs this much, which bounds their number.
const LEAST_PLAN_WEIGHT: usize = 1 << 9;

pub(super) type PlanCache = Cache<Graph, Arc<Planned>>;

pub(super) struct Planned {
    pub plan: Arc<plan::Plan>,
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

/// A plan that fits now.
pub(super) struct Accepted {
    pub planned: Arc<Planned>,
    /// The values that the step does not use, and that have to move to the tier to make room.
    pub evicted: Vec<Arc<Value>>,
    /// The bytes of those that stay.
    pub other_bytes: u64,
}

impl Device {
    /// Plans a request without running any of it.
    pub(crate) fn dry_run(&self, request: &Request) -> Result<Plan> {
        self.report(&Capture::new(request)?, &request.origin)
    }

    /// The plan of a step, together with that which computes its initial values first.
    pub(super) fn report(&self, capture: &Capture, origin: &Origin) -> Result<Plan> {
        let report = |capture: &Capture| {
            self.accept(capture, origin)
                .map(|accepted| Plan::new(self, Account::new(self, capture, &accepted, origin)))
        };
        let Some((_, prologue)) =
            Request::initialising(self.due_for_initialisation(capture).iter(), origin)
        else {
            return report(capture);
        };
        match (report(capture), report(&Capture::new(&prologue)?)) {
            (Ok(step), Ok(prologue)) => Ok(step.after(prologue)),
            (Err(step), Err(prologue)) if prologue.fits_in_bytes() > step.fits_in_bytes() => {
                Err(prologue)
            }
            (Err(error), _) | (_, Err(error)) => Err(error),
        }
    }

    /// The initial values that a step uses, and those made from a value that it would overwrite.
    pub(super) fn due_for_initialisation(&self, capture: &Capture) -> Vec<Arc<Value>> {
        let targets = capture.graph.updates.iter().map(|update| capture.target(update));
        let mut seen = FxHashSet::default();
        (capture.values().cloned().chain(targets.flat_map(|target| target.copies())))
            .filter(|value| {
                matches!(value.residence(), Residence::Unevaluated(_))
                    && seen.insert(Arc::as_ptr(value))
            })
            .collect()
    }

    pub(super) fn accept(&self, capture: &Capture, origin: &Origin) -> Result<Accepted> {
        let shared = &self.shared;
        let (budget, staging_bytes) = (shared.ledger.budget(), shared.description.staging_bytes);
        let used: u64 = capture.values().map(|value| value.resident_bytes()).sum();
        let mut other_bytes = self.totals().pages.saturating_sub(used);
        let immovable = staging_bytes + if shared.tier.is_some() { 0 } else { other_bytes };
        let planned = self.planned(capture, budget.saturating_sub(immovable))?;

        let is_over =
            |other_bytes: u64| planned.plan.bytes() + staging_bytes + other_bytes > budget;
        let mut evicted = Vec::new();
        if is_over(other_bytes) && shared.tier.is_some() {
            for value in self.other_values(capture) {
                if is_over(other_bytes) {
                    other_bytes = other_bytes.saturating_sub(value.resident_bytes());
                    evicted.push(value);
                }
            }
        }
        let fits = !is_over(other_bytes);
        let accepted = Accepted { planned, evicted, other_bytes };
        if fits {
            return Ok(accepted);
        }
        let smallest = Plan::new(self, Account::new(self, capture, &accepted, origin));
        let refusal = refusal(&smallest, self.offload());
        let Some(wanted) = accepted.planned.plan.wanted_tier_bytes else { return Err(refusal) };
        let [wanted, cap] = [wanted, shared.profile.tier_bytes].map(Bytes::new);
        Err(refusal.with_note(&format!(
            "the offload tier is full: the step would put {wanted} there, and its cap is {cap}"
        )))
    }

    /// The values on the device that a step does not use, largest first.
    pub(super) fn other_values(&self, capture: &Capture) -> Vec<Arc<Value>> {
        let used: FxHashSet<*const Value> = capture.values().map(Arc::as_ptr).collect();
        let mut others = upgrade_all(&self.shared.values);
        others.retain(|value| value.resident_bytes() > 0 && !used.contains(&Arc::as_ptr(value)));
        others.sort_by_cached_key(|value| Reverse(value.resident_bytes()));
        others
    }

    fn ensure_kernels_exist(&self, capture: &Capture) -> Result<()> {
        for (node, line) in capture.graph.nodes.iter().zip(&capture.origins) {
            let Op::Custom { definition, .. } = &node.op else { continue };
            let (exists, kernel) = match self.kind() {
                DeviceKind::Cpu => (definition.cpu.is_some(), "CPU function"),
                DeviceKind::Wgpu => (definition.wgsl.is_some(), "WGSL kernel"),
                DeviceKind::Cuda => (definition.cuda.is_some(), "CUDA kernel"),
            };
            if !exists {
                let message = format!(
                    "the custom operator `{}`, called at {line}, has no {kernel} to run on {self}",
                    definition.name
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
        Ok(())
    }

    /// The plan for this much room, or the smallest if there is none.
    fn planned(&self, capture: &Capture, room: u64) -> Result<Arc<Planned>> {
        let shared = &self.shared;
        if let Some(planned) =
            lock(&shared.plans).get(&capture.graph).filter(|planned| planned.suits(room))
        {
            return Ok(planned);
        }
        self.ensure_kernels_exist(capture)?;
        shared.counts.plans.fetch_add(1, Relaxed);
        let plan =
            plan::plan(&capture.graph, &shared.profile, room).map_err(|failure| match failure {
                Failure::Other(error) => error,
                Failure::Stored { origin, reason } => {
                    let (node, line) = (&capture.graph.nodes[origin], &capture.origins[origin]);
                    let message = format!(
                        "the {}{:?} tensor made at {line} is never to be stored, but {}",
                        node.dtype,
                        node.shape,
                        reason.text()
                    );
                    Error::new(ErrorKind::WouldStore, message)
                }
            })?;
        let weight = (plan.commands.len() + capture.graph.nodes.len()).max(LEAST_PLAN_WEIGHT);
        let planned = Arc::new(Planned { plan: Arc::new(plan), room, kernels: OnceLock::new() });
        if planned.suits(room) {
            lock(&shared.plans).insert(capture.graph.clone(), planned.clone(), weight);
        }
        Ok(planned)
    }
}
