//! The offload tier: host memory or a file, with a cap of its own.

mod disk;
mod host;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use disk::Disk;
use host::Host;

use super::{Backend, Buffer, Charge, Ledger, inside_run};
use crate::graph::TierCosts;
use crate::{Bytes, Error, ErrorKind, Result};

/// Where values go that do not fit the budget.
///
/// ```
/// use tightrope::{Bytes, Device, Offload, Tensor};
///
/// let device = Device::builder().budget(Bytes::mib(8)).offload(Offload::Host).open()?;
/// let twice_the_budget = Tensor::rand(&device, [2048, 2048]).eval()?;
/// assert!(device.memory().offloaded_bytes >= 8 << 20);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offload {
    /// Host memory for a discrete GPU, and disk where the device's memory is the host's.
    #[default]
    Auto,
    /// Nowhere: weights and optimizer state have to fit.
    None,
    /// Host memory. For CUDA it is pinned.
    Host,
    /// A file that has no name, so that only this process can open it and it goes when that ends.
    Disk,
}

pub(crate) struct Tier {
    pub costs: TierCosts,
    pub ledger: Arc<Ledger>,
    medium: Box<dyn Medium>,
    is_disk: bool,
}

/// What a tier is made of.
pub(crate) trait Medium: Send + Sync {
    /// Reserves the space for good, so that writing it later cannot fail for lack of room.
    fn reserve(&self, bytes: u64, backend: &dyn Backend) -> Result<Box<dyn Space>>;
}

/// A contiguous part of a [`Medium`], which is given back when this is dropped.
pub(crate) trait Space: Send + Sync {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// The memory, if it is the host's.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA copies it directly"))]
    fn host_memory(&self) -> Option<&Mutex<HostMemory>> {
        None
    }
}

impl Tier {
    /// Nothing is allocated, and no file made, until something is offloaded.
    pub fn new(kind: Offload, cap: Option<Bytes>, directory: Option<PathBuf>) -> Option<Self> {
        let (costs, medium, most): (_, Box<dyn Medium>, _) = match kind {
            Offload::Host => (TierCosts::HOST, Box::new(Host), super::cpu::free_host_bytes()),
            Offload::Disk => (TierCosts::DISK, Box::new(Disk::new(directory)), u64::MAX),
            Offload::Auto | Offload::None => return None,
        };
        let ledger = Ledger::new();
        ledger.set_budget(cap.map_or(most, Bytes::get));
        Some(Self { costs, ledger, medium, is_disk: kind == Offload::Disk })
    }

    #[cfg(test)]
    pub fn wrapped(self, wrap: impl FnOnce(Box<dyn Medium>) -> Box<dyn Medium>) -> Self {
        Self { medium: wrap(self.medium), ..self }
    }

    pub fn free_bytes(&self) -> u64 {
        self.ledger.budget().saturating_sub(self.ledger.reserved())
    }

    /// A file's data as an extent, if this tier is no faster than the file.
    pub fn adopt(&self, loader: &Arc<Loader>) -> Option<Arc<Extent>> {
        let charge = self.ledger.charge(0).ok().filter(|_| loader.is_file && self.is_disk)?;
        Some(Arc::new(Extent { storage: Storage::Original(loader.clone()), charge }))
    }

    pub fn allocate(&self, bytes: u64, backend: &dyn Backend) -> Result<Arc<Extent>> {
        let charge = self.ledger.charge(bytes).map_err(|_| {
            let [bytes, used, cap] =
                [bytes, self.ledger.reserved(), self.ledger.budget()].map(Bytes::new);
            let message = format!(
                "the offload tier is full: it needs {bytes} more, with {used} of its {cap} in use; \
                 raise its cap or the budget"
            );
            Error::new(ErrorKind::OverBudget, message)
        })?;
        let storage = Storage::Own(self.medium.reserve(bytes, backend)?);
        Ok(Arc::new(Extent { storage, charge: charge.granted() }))
    }
}

/// Data moves through the host in parts of at most this size.
pub(crate) const PART_BYTES: u64 = 1 << 20;

/// Host memory that stays at one address.
pub(crate) type HostMemory = Box<dyn AsMut<[u8]> + Send>;

/// Data outside the device, which can be read a part at a time and more than once.
pub(crate) struct Loader {
    /// Fills a buffer with whole elements, from a byte offset on.
    pub read: Box<ReadAt>,
    /// Whether reading it again is as good as reading a copy on disk.
    pub is_file: bool,
}

impl Loader {
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        inside_run(|| (self.read)(offset, bytes))
    }
}

type ReadAt = dyn Fn(u64, &mut [u8]) -> Result<()> + Send + Sync;

/// A contiguous stretch of the tier, which is given back when this is dropped.
pub(crate) struct Extent {
    storage: Storage,
    charge: Charge,
}

enum Storage {
    Own(Box<dyn Space>),
    /// The file that an unchanged value came from. It takes nothing from the tier.
    Original(Arc<Loader>),
}

impl Extent {
    pub fn bytes(&self) -> u64 {
        self.charge.bytes()
    }

    pub fn is_writable(&self) -> bool {
        !matches!(self.storage, Storage::Original(_))
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        match &self.storage {
            Storage::Own(space) => space.read(offset, bytes),
            Storage::Original(loader) => loader.read_at(offset, bytes),
        }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        match &self.storage {
            Storage::Own(space) => space.write(offset, bytes),
            Storage::Original(_) => unreachable!("a value is copied before it is updated"),
        }
    }

    /// The memory, if the tier is the host's.
    #[cfg(feature = "cuda")]
    pub(super) fn host_memory(&self) -> Option<&Mutex<HostMemory>> {
        if let Storage::Own(space) = &self.storage { space.host_memory() } else { None }
    }
}

/// A copy between a buffer and the tier. It keeps both alive while it is in flight.
#[derive(Clone)]
pub(crate) struct Transfer {
    pub is_fetch: bool,
    pub buffer: Arc<Buffer>,
    pub extent: Arc<Extent>,
    pub buffer_offset: u64,
    pub extent_offset: u64,
    pub bytes: u64,
}

impl Transfer {
    /// Does the copy with the backend's plain reads and writes, a part at a time.
    pub(super) async fn through_host(self, backend: &mut (impl Backend + ?Sized)) -> Result<()> {
        let mut part = Vec::new();
        for done in (0..self.bytes).step_by(PART_BYTES as usize) {
            part.resize(PART_BYTES.min(self.bytes - done) as usize, 0);
            if self.is_fetch {
                self.extent.read(self.extent_offset + done, &mut part)?;
                backend.write(&self.buffer, self.buffer_offset + done, &part).await?;
            } else {
                backend.read(&self.buffer, self.buffer_offset + done, &mut part).await?;
                self.extent.write(self.extent_offset + done, &part)?;
            }
        }
        Ok(())
    }
}
