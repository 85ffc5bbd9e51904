//! Data that is not on the device, and copies between it and the device.

use std::sync::Arc;

use super::Space;
use crate::Result;
use crate::device::{Backend, Buffer, Charge, inside_run};

/// Data moves through the host in parts of at most this size.
pub(crate) const PART_BYTES: u64 = 1 << 20;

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
    pub(super) storage: Storage,
    pub(super) charge: Charge,
}

pub(super) enum Storage {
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
    pub fn host_memory(&self) -> Option<&std::sync::Mutex<super::HostMemory>> {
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
    pub async fn through_host(self, backend: &mut (impl Backend + ?Sized)) -> Result<()> {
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
