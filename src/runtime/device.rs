//! The device as users see it: how one is opened, and what it reports.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::execute::Engine;
use super::lock;
use super::planning::{PLAN_CACHE_WEIGHT, PlanCache};
use crate::device::{self, Description, DeviceKind, Ledger};
use crate::graph::{Limits, Profile};
use crate::{Bytes, Result};

/// Somewhere to keep tensors and run them, with a byte budget that it never exceeds.
///
/// Clones refer to the same device, and threads may share it.
///
/// ```
/// use tightrope::{Device, DeviceKind};
///
/// let device = Device::builder().kind(DeviceKind::Cpu).budget("512MiB".parse()?).open()?;
/// assert_eq!(device.memory().budget_bytes, 512 << 20);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub description: Description,
    pub profile: Profile,
    pub ledger: Arc<Ledger>,
    /// Held for a whole run, across its awaits.
    pub engine: futures::lock::Mutex<Engine>,
    pub plans: Mutex<PlanCache>,
    pub counts: Counts,
    /// The state of a SplitMix64 generator of keys for random tensors.
    random: Mutex<u64>,
}

/// Figures that can be read without waiting for a run.
#[derive(Default)]
pub(super) struct Counts {
    pub arena_bytes: AtomicU64,
    pub staging_bytes: AtomicU64,
    pub nodes: AtomicU64,
    pub plans: AtomicU64,
    pub compilations: AtomicU64,
    pub submissions: AtomicU64,
}

/// The settings of a [`Device`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    kind: Option<DeviceKind>,
    budget: Option<Bytes>,
    limits: Limits,
    scrub: bool,
}

impl DeviceBuilder {
    /// Uses this kind of device. The default is CUDA, else a wgpu GPU, else the CPU.
    pub fn kind(mut self, kind: DeviceKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// Caps every byte that is requested from the device. The default is what it has free.
    pub fn budget(mut self, budget: Bytes) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Lowers the device's limits, for tests. A limit above the device's own has no effect.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Fills intermediate values with NaN as soon as they are dead, for tests: a kernel that reads
    /// one too late then cannot be right by luck.
    pub fn scrub_freed_memory(mut self, scrub: bool) -> Self {
        self.scrub = scrub;
        self
    }

    /// Opens the device.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`](crate::ErrorKind::Unavailable) if the kind asked for is absent.
    pub fn open(self) -> Result<Device> {
        pollster::block_on(self.open_async())
    }

    /// [`open`](Self::open) without blocking.
    pub async fn open_async(self) -> Result<Device> {
        let ledger = Ledger::new();
        let backend = match self.kind {
            Some(kind) => device::open(kind, self.limits, &ledger).await?,
            None => device::open_best(self.limits, &ledger).await?,
        };
        let description = backend.description().clone();
        ledger.set_budget(self.budget.map_or(description.free_bytes, Bytes::get));
        let shared = Shared {
            profile: Profile {
                limits: description.limits,
                costs: description.costs,
                scrub: self.scrub,
            },
            description,
            ledger,
            engine: futures::lock::Mutex::new(Engine::new(backend)),
            plans: Mutex::new(PlanCache::new(PLAN_CACHE_WEIGHT)),
            counts: Counts::default(),
            random: Mutex::new(0),
        };
        Ok(Device { shared: Arc::new(shared) })
    }
}

/// A device's memory at one moment, as counted where it is allocated.
///
/// `live_bytes + cached_bytes + staging_bytes == reserved_bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// The most that may be reserved.
    pub budget_bytes: u64,
    /// Everything taken from the device.
    pub reserved_bytes: u64,
    /// The most that was reserved since the device was opened, or since [`Device::reset_peak`].
    pub peak_bytes: u64,
    /// The values of tensors and parameters.
    pub live_bytes: u64,
    /// The last plan's arena. It holds nothing, and is kept in case that plan runs again.
    pub cached_bytes: u64,
    /// The buffers through which data reaches the device.
    pub staging_bytes: u64,
}

/// What a device has done, for finding work that a loop repeats or accumulates by mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The nodes of the lazy graph that exist now.
    pub nodes: u64,
    /// How often the planner has run.
    pub plans: u64,
    /// How many kernels have been compiled.
    pub compilations: u64,
    /// How many batches of kernels have been submitted.
    pub submissions: u64,
}

impl Device {
    /// Settings for the best device there is, with all of its free memory.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// The CPU, with the memory that is free now as its budget.
    pub fn cpu() -> Self {
        Self::builder().kind(DeviceKind::Cpu).open().expect("opening the CPU cannot fail")
    }

    /// Which kind of device this is.
    pub fn kind(&self) -> DeviceKind {
        self.shared.description.kind
    }

    /// The name of the hardware.
    pub fn name(&self) -> &str {
        &self.shared.description.name
    }

    /// Whether this is a GPU emulated on the CPU. One is never chosen by default.
    pub fn is_software(&self) -> bool {
        self.shared.description.is_software
    }

    /// The limits that plans keep to.
    pub fn limits(&self) -> Limits {
        self.shared.profile.limits
    }

    /// The memory in use. It never waits.
    pub fn memory(&self) -> Memory {
        let Shared { ledger, counts, .. } = &*self.shared;
        let reserved_bytes = ledger.reserved();
        let staging_bytes = counts.staging_bytes.load(Relaxed).min(reserved_bytes);
        let cached_bytes = counts.arena_bytes.load(Relaxed).min(reserved_bytes - staging_bytes);
        Memory {
            budget_bytes: ledger.budget(),
            reserved_bytes,
            peak_bytes: ledger.peak(),
            live_bytes: reserved_bytes - staging_bytes - cached_bytes,
            cached_bytes,
            staging_bytes,
        }
    }

    /// Starts [`Memory::peak_bytes`] afresh from what is reserved now.
    pub fn reset_peak(&self) {
        self.shared.ledger.reset_peak();
    }

    /// Counts of the work done so far.
    pub fn counters(&self) -> Counters {
        let Counts { nodes, plans, compilations, submissions, .. } = &self.shared.counts;
        let [nodes, plans, compilations, submissions] =
            [nodes, plans, compilations, submissions].map(|count| count.load(Relaxed));
        Counters { nodes, plans, compilations, submissions }
    }

    /// Restarts the sequence of random tensors. A seed gives the same numbers on every device, and
    /// a new device starts at seed 0.
    pub fn set_seed(&self, seed: u64) {
        *lock(&self.shared.random) = scramble(seed);
    }

    pub(crate) fn next_random_key(&self) -> u64 {
        let mut state = lock(&self.shared.random);
        *state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        scramble(*state)
    }
}

/// SplitMix64's output function.
fn scramble(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Devices are equal if one is a clone of the other.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.kind(), self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
