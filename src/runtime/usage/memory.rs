//! How much memory a device has in use, and for what.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::runtime::Device;
use crate::runtime::storage::value::{push_weak, upgrade_all};
use crate::trace::Role;
use crate::{Bytes, lock};

type ByRole = [u64; Role::ALL.len()];

/// A device's memory at one moment, as counted where it is allocated. It prints as a table.
///
/// `live_bytes + padding_bytes + cached_bytes + staging_bytes == reserved_bytes`, always.
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::randn(&device, [1024]).eval()?;
/// assert_eq!(device.memory().live_bytes, 4096);
/// println!("{}", device.memory());
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// The most that may be reserved.
    pub budget_bytes: u64,
    /// The budget that the device was opened with. `budget_bytes` is lower if the driver has since
    /// run out of memory, which is also told on standard error.
    pub initial_budget_bytes: u64,
    /// Everything taken from the device.
    pub reserved_bytes: u64,
    /// The most that was reserved since the device was opened, or since [`Device::reset_peak`].
    pub peak_bytes: u64,
    /// The elements of tensors and parameters. While a step runs, its arena counts as scratch.
    pub live_bytes: u64,
    /// What rounding those up to the device's alignment adds.
    pub padding_bytes: u64,
    /// The last step's arena, and its inputs and outputs that have died. They hold nothing, and are
    /// kept in case that step runs again. See [`Device::release_cache`].
    pub cached_bytes: u64,
    /// The buffers through which data reaches the device.
    pub staging_bytes: u64,
    /// The space taken in the offload tier, which is no part of the budget.
    pub offloaded_bytes: u64,
    /// The most that was taken there, over the same time as `peak_bytes`.
    pub peak_offloaded_bytes: u64,
    live: ByRole,
    offloaded: ByRole,
}

impl Memory {
    /// The part of `live_bytes` that has this role.
    pub fn live_bytes_of(&self, role: Role) -> u64 {
        self.live[role as usize]
    }

    /// The part of `offloaded_bytes` that has this role. Space that steps reuse is scratch.
    pub fn offloaded_bytes_of(&self, role: Role) -> u64 {
        self.offloaded[role as usize]
    }
}

/// The most memory that a closure used. See [`Device::measure`].
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let (x, peak) = device.measure(|| Tensor::randn(&device, [1024]).eval());
/// assert!(peak.added_bytes >= 4 * x?.numel() as u64);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peak {
    /// The most that was reserved, apart from cache that the closure had no use for.
    pub bytes: u64,
    /// How far that is above what was in use when it began.
    pub added_bytes: u64,
}

/// The ledger's count, divided by what can be told without looking at any value.
pub(in crate::runtime) struct Totals {
    reserved: u64,
    staging: u64,
    arena: u64,
    /// The last step's inputs and outputs that have died.
    dead: u64,
    /// The rest: the pages of values.
    pub pages: u64,
}

/// Takes up to `wanted` from `rest`. Another thread may be allocating or freeing meanwhile, and
/// parts that are taken this way still add up.
fn take(rest: &mut u64, wanted: u64) -> u64 {
    let taken = wanted.min(*rest);
    *rest -= taken;
    taken
}

impl Device {
    /// The memory in use. It never waits.
    pub fn memory(&self) -> Memory {
        let (shared, mut totals) = (&self.shared, self.totals());
        let tier = shared.tier.as_ref().map(|tier| &tier.ledger);
        let offloaded_bytes = tier.map_or(0, |tier| tier.reserved());
        let (mut live, mut offloaded) = (ByRole::default(), ByRole::default());
        let (mut padding_bytes, mut rest_of_tier) = (0, offloaded_bytes);
        shared.values.visit(|value| {
            let role = value.label.role as usize;
            let mut pages = take(&mut totals.pages, value.resident_bytes());
            live[role] += take(&mut pages, value.bytes());
            padding_bytes += pages;
            offloaded[role] += take(&mut rest_of_tier, value.offloaded_bytes());
        });
        let busy_arena = if shared.engine.is_taken() { totals.arena } else { 0 };
        live[Role::Scratch as usize] += totals.pages + busy_arena;
        offloaded[Role::Scratch as usize] += rest_of_tier;
        Memory {
            budget_bytes: shared.ledger.budget(),
            initial_budget_bytes: shared.initial_budget,
            reserved_bytes: totals.reserved,
            peak_bytes: shared.ledger.peak(),
            live_bytes: live.iter().sum(),
            padding_bytes,
            cached_bytes: totals.arena - busy_arena + totals.dead,
            staging_bytes: totals.staging,
            offloaded_bytes,
            peak_offloaded_bytes: tier.map_or(0, |tier| tier.peak()),
            live,
            offloaded,
        }
    }

    /// Starts the peaks of [`Memory`] afresh from what is in use now.
    pub fn reset_peak(&self) {
        self.shared.ledger.reset_peak();
        self.shared.tier.iter().for_each(|tier| tier.ledger.reset_peak());
    }

    /// Calls `work`, and returns the peak inside it beside its result. Calls may nest, and leave
    /// the peaks of [`Memory`] alone. Steps that other threads run meanwhile count too.
    ///
    /// ```
    /// use tightrope::{Device, Tensor};
    ///
    /// let device = Device::cpu();
    /// let x = Tensor::ones(&device, [256, 256]);
    /// let (total, peak) = device.measure(|| x.matmul(&x).sum(..).item::<f32>());
    /// assert_eq!(total?, 256f32.powi(3));
    /// assert!(peak.added_bytes >= 256 * 256 * 4);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    pub fn measure<T>(&self, work: impl FnOnce() -> T) -> (T, Peak) {
        let Totals { staging, pages, .. } = self.totals();
        let meter = Arc::new(AtomicU64::new(staging + pages));
        push_weak(&self.shared.meters, &meter);
        let result = work();
        let bytes = meter.load(Relaxed);
        (result, Peak { bytes, added_bytes: bytes - staging - pages })
    }

    /// Tells the meters that a step has all that it needs, and returns what is reserved.
    pub(in crate::runtime) fn note_use(&self) -> u64 {
        let reserved = self.shared.ledger.reserved();
        for meter in upgrade_all(&self.shared.meters) {
            meter.fetch_max(reserved, Relaxed);
        }
        reserved
    }

    pub(in crate::runtime) fn totals(&self) -> Totals {
        let shared = &self.shared;
        let dead = (lock(&shared.recent_buffers).iter())
            .filter(|buffer| Arc::strong_count(buffer) == 1)
            .map(|buffer| buffer.bytes())
            .sum();
        let reserved = shared.ledger.reserved();
        let mut pages = reserved;
        let parts = [&shared.counts.staging_bytes, &shared.counts.arena_bytes];
        let [staging, arena] = parts.map(|part| take(&mut pages, part.load(Relaxed)));
        Totals { reserved, staging, arena, dead: take(&mut pages, dead), pages }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:14}{:>13}{:>13}", "", "on device", "offloaded")?;
        let mut row = |name: &str, on_device: u64, offloaded: Option<u64>| {
            write!(f, "\n{name:14}{:>13}", Bytes::new(on_device))?;
            offloaded.map_or(Ok(()), |bytes| write!(f, "{:>13}", Bytes::new(bytes)))
        };
        row("live", self.live_bytes, Some(self.offloaded_bytes))?;
        for &role in Role::ALL {
            let offloaded = self.offloaded_bytes_of(role);
            row(&format!("  {role}"), self.live_bytes_of(role), Some(offloaded))?;
        }
        row("padding", self.padding_bytes, None)?;
        row("cached", self.cached_bytes, None)?;
        row("staging", self.staging_bytes, None)?;
        row("reserved", self.reserved_bytes, Some(self.offloaded_bytes))?;
        row("peak", self.peak_bytes, Some(self.peak_offloaded_bytes))?;
        row("budget", self.budget_bytes, None)?;
        if self.budget_bytes < self.initial_budget_bytes {
            row("  lowered from", self.initial_budget_bytes, None)?;
        }
        Ok(())
    }
}
