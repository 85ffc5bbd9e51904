//! The device as users see it: how one is opened, and what it reports.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::Value;
use super::census::NodeList;
use super::engine::Engine;
use super::planning::PlanCaches;
use super::recording::Log;
use super::registry::Registry;
use super::turns::Turns;
use crate::device::{
    self, Backend, Buffer, Description, DeviceKind, Ledger, Offload, Settings, Tier,
};
use crate::graph::{Limits, Profile};
use crate::{Bytes, Result, lock};

/// Somewhere to keep tensors and run them, with a byte budget that it never exceeds.
///
/// Clones refer to the same device. Threads may share it, and their steps take turns.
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
    /// The ledger's own budget is lower once the driver has run short.
    pub initial_budget: u64,
    /// Held for a whole run, across its awaits.
    pub engine: Turns<Engine>,
    pub plans: Mutex<PlanCaches>,
    pub tier: Option<Tier>,
    offload: Offload,
    /// The last run's inputs and outputs. Those that die are the next run's, if they are the right size.
    pub recent_buffers: Mutex<Vec<Arc<Buffer>>>,
    pub values: Registry,
    pub node_list: NodeList,
    /// The peaks of the [`Device::measure`] calls that are running.
    pub meters: Mutex<Vec<Weak<AtomicU64>>>,
    pub recordings: Mutex<Vec<Weak<Mutex<Log>>>>,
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
    pub allocations: AtomicU64,
    pub fetched_bytes: AtomicU64,
    pub stored_bytes: AtomicU64,
}

/// The settings of a [`Device`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    kind: Option<DeviceKind>,
    budget: Option<Bytes>,
    settings: Settings,
    scrub: bool,
    unoptimized: bool,
    offload: Offload,
    offload_cap: Option<Bytes>,
    offload_directory: Option<PathBuf>,
}

impl DeviceBuilder {
    /// Uses this kind of device. The default is CUDA, else a wgpu GPU, else the CPU.
    pub fn kind(mut self, kind: DeviceKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// Uses the CUDA device with this number, among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn cuda(mut self, index: usize) -> Self {
        self.settings.index = index;
        self.kind(DeviceKind::Cuda)
    }

    /// Lets CUDA round the factors of `f32` products to TF32, with 11 bits of precision, for several
    /// times the speed on tensor cores. Other devices ignore it.
    pub fn tf32(mut self, allow: bool) -> Self {
        self.settings.tf32 = allow;
        self
    }

    /// With `false`, CUDA multiplies with tightrope's own kernel even where cuBLASLt is installed. That
    /// is slower, and saves the memory that the library takes outside the budget.
    pub fn cublas(mut self, allow: bool) -> Self {
        self.settings.cublas = allow;
        self
    }

    /// Where CUDA keeps compiled kernels between runs, if anywhere. The default is `tightrope/kernels`
    /// in the user's cache directory. Whoever can write there can run code on the GPU.
    pub fn kernel_cache(mut self, directory: Option<PathBuf>) -> Self {
        self.settings.kernel_cache = directory;
        self
    }

    /// Caps every byte that is requested from the device. The default is what it has free.
    ///
    /// If the driver turns out to have less, the budget is lowered and the step is planned again.
    /// See [`Memory::initial_budget_bytes`](crate::Memory::initial_budget_bytes).
    pub fn budget(mut self, budget: Bytes) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Where values go that do not fit the budget. The default is [`Offload::Auto`].
    pub fn offload(mut self, offload: Offload) -> Self {
        self.offload = offload;
        self
    }

    /// Caps the offload tier. The default is the free host memory, or all of the disk.
    pub fn offload_cap(mut self, cap: Bytes) -> Self {
        self.offload_cap = Some(cap);
        self
    }

    /// Where a disk tier makes its file. The default is the first of the system's temporary
    /// directory, `/var/tmp` and `~/.cache` that is not in RAM.
    pub fn offload_directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.offload_directory = Some(directory.into());
        self
    }

    /// Lowers the device's limits, for tests. A limit above the device's own has no effect.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.cap = limits;
        self
    }

    /// Fills intermediate values with NaN as soon as they are dead, for tests: a kernel that reads
    /// one too late then cannot be right by luck.
    pub fn scrub_freed_memory(mut self, scrub: bool) -> Self {
        self.scrub = scrub;
        self
    }

    /// With `false`, every operator's result is stored whole and in the program's order, as in an
    /// eager library, whatever the budget. It shows what the planner saves, and checks its results.
    pub fn optimize(mut self, optimize: bool) -> Self {
        self.unoptimized = !optimize;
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
        self.open_wrapped(|backend, tier, _| (backend, tier)).await
    }

    /// `wrap` may put something in front of the backend and the tier, as the tests of faults do.
    pub(crate) async fn open_wrapped(
        self,
        wrap: impl FnOnce(
            Box<dyn Backend>,
            Option<Tier>,
            &Arc<Ledger>,
        ) -> (Box<dyn Backend>, Option<Tier>),
    ) -> Result<Device> {
        let ledger = Ledger::new();
        let backend = match self.kind {
            Some(kind) => device::open(kind, &self.settings, &ledger).await?,
            None => device::open_best(&self.settings, &ledger).await?,
        };
        let description = backend.description().clone();
        ledger.set_budget(self.budget.map_or(description.free_bytes, Bytes::get));
        let offload = match self.offload {
            Offload::Auto if description.has_own_memory => Offload::Host,
            Offload::Auto if cfg!(target_family = "wasm") => Offload::Host,
            Offload::Auto => Offload::Disk,
            chosen => chosen,
        };
        let tier = Tier::new(offload, self.offload_cap, self.offload_directory);
        let (backend, tier) = wrap(backend, tier, &ledger);
        let shared = Shared {
            profile: Profile {
                limits: description.limits,
                costs: description.costs,
                products: description.products,
                chains: description.runs_chains && !self.unoptimized,
                tier: tier.as_ref().map(|tier| tier.costs),
                tier_bytes: tier.as_ref().map_or(0, |tier| tier.ledger.budget()),
                scrub: self.scrub,
                optimize: !self.unoptimized,
            },
            description,
            initial_budget: ledger.budget(),
            ledger,
            engine: Turns::new(Engine::new(backend)),
            plans: Mutex::default(),
            tier,
            offload,
            recent_buffers: Mutex::default(),
            values: Registry::default(),
            node_list: NodeList::default(),
            meters: Mutex::default(),
            recordings: Mutex::default(),
            counts: Counts::default(),
            random: Mutex::new(0),
        };
        Ok(Device { shared: Arc::new(shared) })
    }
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
    /// How many allocations have been made, on the device and in the offload tier.
    pub allocations: u64,
    /// The bytes copied from the offload tier to the device.
    pub fetched_bytes: u64,
    /// The bytes copied from the device to the offload tier.
    pub stored_bytes: u64,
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

    /// Where values go that do not fit the budget. It is never [`Offload::Auto`].
    pub fn offload(&self) -> Offload {
        self.shared.offload
    }

    pub(super) fn budget(&self) -> u64 {
        self.shared.ledger.budget()
    }

    /// The limits that plans keep to.
    pub fn limits(&self) -> Limits {
        self.shared.profile.limits
    }

    /// Counts of the work done so far.
    pub fn counters(&self) -> Counters {
        let counts = &self.shared.counts;
        Counters {
            nodes: counts.nodes.load(Relaxed),
            plans: counts.plans.load(Relaxed),
            compilations: counts.compilations.load(Relaxed),
            submissions: counts.submissions.load(Relaxed),
            allocations: counts.allocations.load(Relaxed),
            fetched_bytes: counts.fetched_bytes.load(Relaxed),
            stored_bytes: counts.stored_bytes.load(Relaxed),
        }
    }

    /// Restarts the sequence of random tensors. A seed gives the same numbers on every device, and
    /// a new device starts at seed 0.
    pub fn set_seed(&self, seed: u64) {
        *lock(&self.shared.random) = scramble(seed);
    }

    pub(super) fn register(&self, value: Arc<Value>) -> Arc<Value> {
        self.shared.values.add(&value);
        value
    }

    /// Where the sequence of random tensors has got to. Save it to resume a run exactly.
    pub fn random_state(&self) -> u64 {
        *lock(&self.shared.random)
    }

    /// Continues the sequence of random tensors from a [`random_state`](Self::random_state).
    pub fn set_random_state(&self, state: u64) {
        *lock(&self.shared.random) = state;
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
