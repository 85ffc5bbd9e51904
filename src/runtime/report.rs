//! A plan in the user's terms: bytes by role, by parameter and by source line.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashMap;

use super::capture::Capture;
use super::{Device, Origin, Residence, Role};
use crate::Bytes;
use crate::graph::{NodeId, WORD};
use crate::plan::{self, Home};

/// How many holders a summary lists.
const LISTED_HOLDERS: usize = 6;

/// What a step would cost, found without running it. It prints as a summary.
#[derive(Clone, Debug)]
pub struct Plan {
    peak_bytes: u64,
    budget_bytes: u64,
    flops: u64,
    recomputed_flops: u64,
    uploaded_bytes: u64,
    downloaded_bytes: u64,
    offloaded_bytes: u64,
    launches: usize,
    holders: Vec<Holder>,
}

/// Something that takes memory at a plan's peak.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Holder {
    /// How much of it is in memory then. A value that is cut into pieces may be only partly there.
    pub bytes: u64,
    /// What it is for.
    pub role: Role,
    /// Its name if it has one, its type and shape, and the line that made it.
    pub description: String,
}

impl Plan {
    pub(super) fn new(
        device: &Device,
        capture: &Capture,
        plan: &plan::Plan,
        other_bytes: u64,
    ) -> Self {
        let nodes = &capture.graph.nodes;
        let unpadded = |node: NodeId| nodes[node].len() as u64 * WORD;
        let describe = |node: NodeId, origin: Origin| {
            format!("{}{:?} from {origin}", nodes[node].dtype, nodes[node].shape)
        };
        let mut holders = Vec::new();
        let mut add = |bytes, role, description| holders.push(Holder { bytes, role, description });
        let moved = |is_fetch: bool| -> u64 {
            plan.transfers
                .iter()
                .filter(|transfer| transfer.is_fetch == is_fetch)
                .map(|transfer| transfer.region.bytes)
                .sum()
        };
        let mut uploaded_bytes = moved(true);
        let mut roles = FxHashMap::default();
        for (n, (node, value)) in capture.sources.iter().enumerate() {
            let (role, origin) = (value.label.as_ref())
                .map_or((Role::Input, capture.origins[*node]), |label| (label.role, label.origin));
            let name = value.name().map_or(String::new(), |name| format!("`{name}` "));
            let description = name + &describe(*node, origin);
            if plan.is_streamed(Home::Source(n)) {
                roles.insert(*node, (role, description));
                continue;
            }
            add(unpadded(*node), role, description);
            if role == Role::Input && matches!(value.residence(), Residence::Outside(_)) {
                uploaded_bytes += unpadded(*node);
            }
        }
        for (n, &node) in capture.graph.outputs.iter().enumerate() {
            if !plan.is_streamed(Home::Output(n)) {
                add(unpadded(node), Role::Output, describe(node, capture.origins[node]));
            }
        }
        for &plan::Holder { origin: node, bytes } in &plan.holders {
            let origin = capture.origins[node];
            let role = if origin.backward { Role::Gradient } else { Role::Activation };
            let (role, description) = roles.remove(&node).unwrap_or((role, describe(node, origin)));
            add(bytes, role, description);
        }
        let staging_bytes = device.shared.description.staging_bytes;
        add(staging_bytes, Role::Staging, "the device's transfer buffers".into());
        add(other_bytes, Role::Other, "tensors that this step does not use".into());

        let peak_bytes = plan.bytes() + staging_bytes + other_bytes;
        let bytes = peak_bytes - holders.iter().map(|holder| holder.bytes).sum::<u64>();
        holders.push(Holder {
            bytes,
            role: Role::Padding,
            description: "alignment and gaps".into(),
        });
        holders.retain(|holder| holder.bytes > 0);
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        Self {
            peak_bytes,
            budget_bytes: device.shared.ledger.budget(),
            flops: plan.flops,
            recomputed_flops: plan.recomputed_flops,
            uploaded_bytes,
            downloaded_bytes: moved(false),
            offloaded_bytes: plan.tier_bytes,
            launches: plan.launches.len(),
            holders,
        }
    }

    /// The plan with the peak of `prologue`, if that is higher.
    pub(super) fn after(self, prologue: Self) -> Self {
        let Self { peak_bytes, holders, .. } = prologue;
        if peak_bytes > self.peak_bytes { Self { peak_bytes, holders, ..self } } else { self }
    }

    /// The most that the device will have reserved during the step, to the byte.
    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// The budget that the plan was made for.
    pub fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    /// All floating-point operations of the step, recomputation included. A multiply-add is two.
    pub fn flops(&self) -> u64 {
        self.flops
    }

    /// The part of [`flops`](Self::flops) that computes a dropped value again.
    pub fn recomputed_flops(&self) -> u64 {
        self.recomputed_flops
    }

    /// The bytes that a steady step copies to the device: its new inputs, and all that it fetches
    /// from the offload tier. Loading parameters for the first time does not count.
    pub fn uploaded_bytes(&self) -> u64 {
        self.uploaded_bytes
    }

    /// The bytes that a steady step copies to the offload tier.
    pub fn downloaded_bytes(&self) -> u64 {
        self.downloaded_bytes
    }

    /// The space that the step's own values take in the offload tier.
    pub fn offloaded_bytes(&self) -> u64 {
        self.offloaded_bytes
    }

    /// How many kernels the step launches.
    pub fn launches(&self) -> usize {
        self.launches
    }

    /// Everything in memory at the peak, largest first. It adds up to [`peak_bytes`](Self::peak_bytes).
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    pub(super) fn breakdown(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            let mut by_role: BTreeMap<Role, u64> = BTreeMap::new();
            for holder in &self.holders {
                *by_role.entry(holder.role).or_default() += holder.bytes;
            }
            writeln!(f, "at the peak:")?;
            for (role, bytes) in by_role {
                writeln!(f, "{:>13}  {role}", Bytes::new(bytes))?;
            }
            writeln!(f, "largest holders:")?;
            let listed = self.holders.iter().filter(|holder| holder.role != Role::Padding);
            for Holder { bytes, role, description } in listed.take(LISTED_HOLDERS) {
                writeln!(f, "{:>13}  {role:<15}  {description}", Bytes::new(*bytes))?;
            }
            Ok(())
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "peak {} of {}; {} launches; {:.3} GFLOP, {:.1}% of it recomputed",
            Bytes::new(self.peak_bytes),
            Bytes::new(self.budget_bytes),
            self.launches,
            self.flops as f64 / 1e9,
            100.0 * self.recomputed_flops as f64 / self.flops.max(1) as f64,
        )?;
        if self.offloaded_bytes > 0 {
            let [kept, up, down] =
                [self.offloaded_bytes, self.uploaded_bytes, self.downloaded_bytes].map(Bytes::new);
            writeln!(f, "{kept} offloaded; a step moves {up} to the device and {down} from it")?;
        }
        f.write_str(self.breakdown().to_string().trim_end())
    }
}
