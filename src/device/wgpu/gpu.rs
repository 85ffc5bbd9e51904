//! A wgpu device whose every failure is a `Result`.
//!
//! Left alone, wgpu panics on an invalid call, and a lost device panics or leaves zeros behind.

use std::collections::VecDeque;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use futures::channel::oneshot;
use wgpu::{ErrorFilter, MapMode, PollType, SubmissionIndex};

use crate::{Error, ErrorKind, Result, lock};

/// Bounds the memory that wgpu holds for submissions.
const MAX_IN_FLIGHT: usize = 8;

pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Why the device was lost, once it has been.
    lost: Arc<OnceLock<String>>,
    in_flight: Mutex<VecDeque<SubmissionIndex>>,
}

/// A buffer that gives its memory back when dropped, even where a garbage collector would not.
pub(super) struct Storage(pub wgpu::Buffer);

impl Drop for Storage {
    fn drop(&mut self) {
        self.0.destroy();
    }
}

/// A browser would keep the device until its garbage collector ran.
#[cfg(target_family = "wasm")]
impl Drop for Gpu {
    fn drop(&mut self) {
        self.device.destroy();
    }
}

fn failure(cause: impl Display) -> Error {
    Error::new(ErrorKind::Device, format!("the wgpu device failed: {cause}"))
}

impl Gpu {
    pub async fn open() -> Result<Self> {
        let unavailable = |cause: &dyn Display| {
            let cure = match cfg!(target_family = "wasm") {
                true => "use a browser with WebGPU",
                false => "install your GPU's Vulkan driver",
            };
            Error::new(ErrorKind::Unavailable, format!("no wgpu adapter; {cure} ({cause})"))
        };
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = instance().request_adapter(&options).await.map_err(|e| unavailable(&e))?;
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("tightrope"),
            required_limits: adapter.limits(),
            // Browsers want them enabled by a directive that naga cannot yet read.
            required_features: match cfg!(target_family = "wasm") {
                true => wgpu::Features::empty(),
                false => adapter.features() & wgpu::Features::SUBGROUP,
            },
            // The default blocks of 128 MiB and more would be memory that no budget sees.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 4 << 20..4 << 20,
            },
            ..Default::default()
        };
        let (device, queue) =
            adapter.request_device(&descriptor).await.map_err(|e| unavailable(&e))?;

        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| format!("it was lost ({reason:?}) {message}"));
        });
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| error.to_string());
        }));
        Ok(Self { device, queue, lost, in_flight: Mutex::default() })
    }

    fn is_alive(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(failure(cause)))
    }

    /// Makes wgpu calls at once, and returns their result once it is known that none failed.
    pub fn checked<T, F: FnOnce() -> T>(
        &self,
        calls: F,
    ) -> impl Future<Output = Result<T>> + use<'_, T, F> {
        let filters = [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation];
        let [memory, internal, validation] = filters.map(|f| self.device.push_error_scope(f));
        let result = calls();
        let errors = [validation.pop(), internal.pop(), memory.pop()];
        async move {
            for error in errors {
                if let Some(error) = error.await {
                    // Natively, wgpu loses the device over any shortage but that of a buffer.
                    self.is_alive()?;
                    return Err(match error {
                        wgpu::Error::OutOfMemory { .. } => {
                            Error::new(ErrorKind::OutOfMemory, "the wgpu device is out of memory")
                        }
                        other => failure(other),
                    });
                }
            }
            self.is_alive().map(|()| result)
        }
    }

    pub async fn allocate(&self, size: u64, usage: wgpu::BufferUsages) -> Result<Storage> {
        // Polling releases what has been dropped, so old and new memory never add up.
        self.poll(PollType::Poll)?;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.checked(|| Storage(self.device.create_buffer(&descriptor))).await
    }

    /// Submits what `record` encodes. Browsers give no index.
    pub async fn submit(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<Option<SubmissionIndex>> {
        let submitted = self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()])
        });
        let index = submitted.await?;
        let mut in_flight = lock(&self.in_flight);
        in_flight.extend(index.clone());
        if in_flight.len() > MAX_IN_FLIGHT {
            self.wait_for(in_flight.pop_front())?;
        }
        Ok(index)
    }

    pub async fn copy(
        &self,
        from: &wgpu::Buffer,
        from_offset: u64,
        to: &wgpu::Buffer,
        to_offset: u64,
        len: u64,
    ) -> Result<Option<SubmissionIndex>> {
        self.submit(|encoder| encoder.copy_buffer_to_buffer(from, from_offset, to, to_offset, len))
            .await
    }

    /// Natively this blocks and runs the callbacks. A browser does that itself, later.
    fn wait_for(&self, submission_index: Option<SubmissionIndex>) -> Result<()> {
        match cfg!(target_family = "wasm") {
            true => self.is_alive(),
            false => self.poll(PollType::Wait { submission_index, timeout: None }),
        }
    }

    /// If the driver reports a lost device here, as after a reset, wgpu says so and then panics.
    fn poll(&self, how: PollType) -> Result<()> {
        self.is_alive()?;
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(how))) {
            Ok(status) => _ = status.map_err(failure)?,
            Err(_) => _ = self.lost.set("it was lost".into()),
        }
        self.is_alive()
    }

    pub async fn idle(&self) -> Result<()> {
        let (sender, done) = oneshot::channel();
        self.queue.on_submitted_work_done(move || _ = sender.send(()));
        self.wait_for(None)?;
        done.await.map_err(failure)?;
        self.is_alive()
    }

    /// Maps a buffer, and waits no longer than for `last_use`, if that is known.
    pub async fn map<'a>(
        &self,
        buffer: &'a wgpu::Buffer,
        mode: MapMode,
        len: u64,
        last_use: Option<SubmissionIndex>,
    ) -> Result<Mapped<'a>> {
        let (sender, done) = oneshot::channel();
        // Made first, so that a cancelled transfer leaves the buffer unmapped.
        let mapped = Mapped { buffer, len };
        self.checked(|| buffer.map_async(mode, ..len, move |result| _ = sender.send(result)))
            .await?;
        self.wait_for(last_use)?;
        done.await.map_err(failure)?.map_err(failure)?;
        self.is_alive().map(|()| mapped)
    }
}

/// One for the process: some Vulkan loaders crash when instances come and go on several threads.
fn instance() -> &'static wgpu::Instance {
    static INSTANCE: OnceLock<wgpu::Instance> = OnceLock::new();
    INSTANCE.get_or_init(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::empty();
        wgpu::Instance::new(descriptor.with_env())
    })
}

/// The first `len` bytes of a staging buffer, mapped until this is dropped.
pub(super) struct Mapped<'a> {
    buffer: &'a wgpu::Buffer,
    len: u64,
}

impl Mapped<'_> {
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        self.buffer
            .get_mapped_range_mut(..self.len)
            .map_err(failure)?
            .slice(..bytes.len())
            .copy_from_slice(bytes);
        Ok(())
    }

    pub fn read(self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(
            &self.buffer.get_mapped_range(..self.len).map_err(failure)?[..bytes.len()],
        );
        Ok(())
    }
}

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        self.buffer.unmap();
    }
}
