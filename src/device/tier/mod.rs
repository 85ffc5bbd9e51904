//! The offload tier: host memory or a file, with a cap of its own.

mod disk;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use disk::{Disk, Stretch};

use super::{Backend, Buffer, Charge, Ledger};
use crate::graph::{TierCosts, WORD};
use crate::{Bytes, Error, ErrorKind, Result, lock};

/// Where values go that do not fit the budget.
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
    disk: Option<Arc<Disk>>,
}

impl Tier {
    /// Nothing is allocated, and no file made, until something is offloaded.
    pub fn new(kind: Offload, cap: Option<Bytes>, directory: Option<PathBuf>) -> Option<Self> {
        let (costs, disk, most) = match kind {
            Offload::Host => (TierCosts::HOST, None, super::cpu::free_host_bytes()),
            Offload::Disk => (TierCosts::DISK, Some(Disk::new(directory)), u64::MAX),
            Offload::Auto | Offload::None => return None,
        };
        let ledger = Ledger::new();
        ledger.set_budget(cap.map_or(most, Bytes::get));
        Some(Self { costs, ledger, disk })
    }

    /// Reserves the space for good, so that writing it later cannot fail for lack of room.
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
        let storage = match &self.disk {
            Some(disk) => Storage::Disk(disk.reserve(bytes)?),
            None => Storage::Host(Mutex::new(backend.allocate_host(bytes)?)),
        };
        Ok(Arc::new(Extent { storage, charge }))
    }
}

/// Host memory that stays at one address.
pub(crate) type HostMemory = Box<dyn AsMut<[u32]> + Send>;

/// A contiguous stretch of the tier, which is given back when this is dropped.
pub(crate) struct Extent {
    storage: Storage,
    charge: Charge,
}

enum Storage {
    Host(Mutex<HostMemory>),
    Disk(Stretch),
}

impl Extent {
    pub fn bytes(&self) -> u64 {
        self.charge.bytes()
    }

    /// Reads from word `start` on.
    pub fn read(&self, start: usize, words: &mut [u32]) -> Result<()> {
        match &self.storage {
            Storage::Host(memory) => {
                words.copy_from_slice(&(**lock(memory)).as_mut()[start..][..words.len()])
            }
            Storage::Disk(stretch) => {
                stretch.read(start as u64 * WORD, bytemuck::cast_slice_mut(words))?
            }
        }
        Ok(())
    }

    pub fn write(&self, start: usize, words: &[u32]) -> Result<()> {
        match &self.storage {
            Storage::Host(memory) => {
                (**lock(memory)).as_mut()[start..][..words.len()].copy_from_slice(words)
            }
            Storage::Disk(stretch) => {
                stretch.write(start as u64 * WORD, bytemuck::cast_slice(words))?
            }
        }
        Ok(())
    }

    /// The memory, if the tier is the host's.
    #[cfg(feature = "cuda")]
    pub(super) fn host_memory(&self) -> Option<&Mutex<HostMemory>> {
        if let Storage::Host(memory) = &self.storage { Some(memory) } else { None }
    }
}

/// A copy between a buffer and the tier. It keeps both alive while it is in flight.
#[derive(Clone)]
pub(crate) struct Transfer {
    pub is_fetch: bool,
    pub buffer: Arc<Buffer>,
    pub extent: Arc<Extent>,
    /// The first word in the buffer, the first in the extent, and their count.
    pub buffer_start: usize,
    pub extent_start: usize,
    pub len: usize,
}

impl Transfer {
    /// Does the copy with the backend's plain reads and writes, a part at a time.
    pub(super) async fn through_host(self, backend: &mut (impl Backend + ?Sized)) -> Result<()> {
        const PART_WORDS: usize = 1 << 18;
        let mut words = Vec::new();
        for done in (0..self.len).step_by(PART_WORDS) {
            words.resize(PART_WORDS.min(self.len - done), 0);
            if self.is_fetch {
                self.extent.read(self.extent_start + done, &mut words)?;
                backend.write(&self.buffer, self.buffer_start + done, &words).await?;
            } else {
                backend.read(&self.buffer, self.buffer_start + done, &mut words).await?;
                self.extent.write(self.extent_start + done, &words)?;
            }
        }
        Ok(())
    }
}
