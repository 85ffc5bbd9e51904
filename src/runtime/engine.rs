//! The part of a device that one run at a time may use: its backend, its arena and its kernels.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Device;
use super::cache::Cache;
use super::planning::Planned;
use crate::device::{Backend, Buffer, Compiled, Extent};
use crate::graph::kernel::Kernel;
use crate::{Result, lock};

/// How many compiled kernels are kept, beside those of cached plans.
const CACHED_KERNELS: usize = 2048;

pub(super) struct Engine {
    pub arena: Vec<Arc<Buffer>>,
    /// The tier's space for intermediate values.
    pub spill: Option<Arc<Extent>>,
    /// The tier's space for the last run's inputs and outputs, for the next to reuse if it is free.
    pub recent_extents: Vec<Arc<Extent>>,
    /// Whether a failed or cancelled run may have left work in flight.
    pub interrupted: bool,
    kernels: Cache<Kernel, Compiled>,
    started: bool,
    pub backend: Box<dyn Backend>,
}

impl Engine {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        let (arena, spill, recent_extents) = Default::default();
        let kernels = Cache::new(CACHED_KERNELS);
        Self { arena, spill, recent_extents, interrupted: false, kernels, started: false, backend }
    }
}

/// Exclusive use of a device.
pub(super) struct Executor<'a> {
    pub device: &'a Device,
    pub engine: futures::lock::MutexGuard<'a, Engine>,
    /// Memory of the last run that this one needs again.
    pub spare_buffers: Vec<Arc<Buffer>>,
    pub spare_extents: Vec<Arc<Extent>>,
}

impl Device {
    pub(super) async fn executor(&self) -> Executor<'_> {
        let mut engine = self.shared.engine.lock().await;
        if engine.interrupted {
            // That run has had its error. A lasting fault will show again.
            _ = engine.backend.wait().await;
            engine.backend.take_times();
            engine.interrupted = false;
        }
        Executor { device: self, engine, spare_buffers: Vec::new(), spare_extents: Vec::new() }
    }

    /// Frees the memory that is kept only in case the last step runs again. Waits for a running one.
    pub fn release_cache(&self) {
        let mut executor = pollster::block_on(self.executor());
        executor.keep_spares(Vec::new(), Vec::new());
        executor.release_arena();
        executor.engine.spill = None;
    }
}

/// Takes from `offered` the items that nothing else holds and whose size is in `wanted`, once each.
fn matching<T>(
    offered: Vec<Arc<T>>,
    mut wanted: Vec<u64>,
    size: impl Fn(&T) -> u64,
) -> Vec<Arc<T>> {
    let mut is_wanted = |item: &T| {
        wanted.iter().position(|&bytes| bytes == size(item)).map(|at| wanted.swap_remove(at))
    };
    offered
        .into_iter()
        .filter(|item| Arc::strong_count(item) == 1 && is_wanted(item).is_some())
        .collect()
}

impl Executor<'_> {
    /// Frees the last run's inputs and outputs that are dead, but for those of the sizes needed now.
    pub fn keep_spares(&mut self, buffer_sizes: Vec<u64>, extent_sizes: Vec<u64>) {
        let buffers = std::mem::take(&mut *lock(&self.device.shared.recent_buffers));
        self.spare_buffers = matching(buffers, buffer_sizes, Buffer::bytes);
        self.spare_extents =
            matching(std::mem::take(&mut self.engine.recent_extents), extent_sizes, Extent::bytes);
    }

    pub async fn allocate(&mut self, bytes: u64) -> Result<Arc<Buffer>> {
        if let Some(at) = self.spare_buffers.iter().position(|spare| spare.bytes() == bytes) {
            return Ok(self.spare_buffers.swap_remove(at));
        }
        self.device.shared.counts.allocations.fetch_add(1, Relaxed);
        Ok(Arc::new(self.engine.backend.allocate(bytes).await?))
    }

    pub fn allocate_extent(&mut self, bytes: u64) -> Result<Arc<Extent>> {
        if let Some(at) = self.spare_extents.iter().position(|spare| spare.bytes() == bytes) {
            return Ok(self.spare_extents.swap_remove(at));
        }
        let shared = &self.device.shared;
        shared.counts.allocations.fetch_add(1, Relaxed);
        shared
            .tier
            .as_ref()
            .expect("plans use the tier only if there is one")
            .allocate(bytes, &*self.engine.backend)
    }

    pub async fn start_backend(&mut self) -> Result<()> {
        if !self.engine.started {
            self.engine.backend.start().await?;
            self.engine.started = true;
            let shared = &self.device.shared;
            shared.counts.staging_bytes.store(shared.description.staging_bytes, Relaxed);
        }
        Ok(())
    }

    pub fn release_arena(&mut self) {
        self.engine.arena.clear();
        self.device.shared.counts.arena_bytes.store(0, Relaxed);
    }

    pub fn has_arena(&self, sizes: &[u64]) -> bool {
        self.engine.arena.iter().map(|buffer| buffer.bytes()).eq(sizes.iter().copied())
    }

    /// Allocates the arena, unless the last plan left it.
    pub async fn reserve_arena(&mut self, sizes: &[u64]) -> Result<()> {
        for &bytes in &sizes[self.engine.arena.len()..] {
            let buffer = self.allocate(bytes).await?;
            self.engine.arena.push(buffer);
            self.device.shared.counts.arena_bytes.fetch_add(bytes, Relaxed);
        }
        Ok(())
    }

    pub async fn compile<'p>(&mut self, planned: &'p Planned) -> Result<&'p [Compiled]> {
        if let Some(kernels) = planned.kernels.get() {
            return Ok(kernels);
        }
        let wanted = &planned.plan.kernels;
        let known: Vec<Option<Compiled>> =
            wanted.iter().map(|kernel| self.engine.kernels.get(kernel)).collect();
        let missing: Vec<&Kernel> = wanted
            .iter()
            .zip(&known)
            .filter(|(_, known)| known.is_none())
            .map(|(kernel, _)| kernel)
            .collect();
        let fresh = self.engine.backend.compile(&missing).await?;
        self.device.shared.counts.compilations.fetch_add(fresh.len() as u64, Relaxed);
        for (&kernel, compiled) in missing.iter().zip(&fresh) {
            self.engine.kernels.insert(kernel.clone(), compiled.clone(), 1);
        }
        let mut fresh = fresh.into_iter();
        let kernels =
            known.into_iter().filter_map(|known| known.or_else(|| fresh.next())).collect();
        Ok(planned.kernels.get_or_init(|| kernels))
    }
}
