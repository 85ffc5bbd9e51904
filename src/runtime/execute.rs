//! The executor: brings a plan's sources to the device, runs it, and commits its results.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;

use super::cache::Cache;
use super::capture::Capture;
use super::planning::Planned;
use super::{Device, Handle, Loader, Origin, Request, Residence, Value};
use crate::device::{Backend, Batch, Buffer, Compiled, Pending};
use crate::graph::kernel::Kernel;
use crate::plan::{INDICES_IN_RANGE, IndexCheck, Plan};
use crate::{Error, ErrorKind, Result};

/// How many compiled kernels are kept, beside those of cached plans.
const CACHED_KERNELS: usize = 2048;

/// Data moves between host and device in parts of this many words.
const TRANSFER_WORDS: usize = 1 << 18;

/// The part of a device that one run at a time may use.
pub(super) struct Engine {
    arena: Vec<Arc<Buffer>>,
    kernels: Cache<Kernel, Compiled>,
    started: bool,
    backend: Box<dyn Backend>,
}

impl Engine {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { arena: Vec::new(), kernels: Cache::new(CACHED_KERNELS), started: false, backend }
    }
}

/// The values that a request made, in the order of its outputs and of its updates.
pub(crate) struct Outcome {
    pub outputs: Vec<Arc<Value>>,
    pub updated: Vec<Arc<Value>>,
}

impl Device {
    pub(crate) async fn run(&self, request: &Request) -> Result<Outcome> {
        let engine = &mut *self.shared.engine.lock().await;
        Executor { device: self, engine }.run(request).await
    }

    /// Evaluates a tensor if need be, and hands its elements to `sink` a part at a time.
    pub(crate) async fn read(
        &self,
        tensor: &Handle,
        origin: Origin,
        mut sink: impl FnMut(&[u32]),
    ) -> Result<()> {
        let engine = &mut *self.shared.engine.lock().await;
        let mut executor = Executor { device: self, engine };
        let value = match tensor.value() {
            Some(value) => value,
            None => {
                let request = Request::outputs(vec![tensor.clone()], origin);
                let value = executor.run(&request).await?.outputs.remove(0);
                tensor.remember(value.clone());
                value
            }
        };
        value.ensure_intact(tensor.origin)?;
        executor.initialise(std::slice::from_ref(&value), origin).await?;

        let (residence, cuts) = (value.residence(), self.limits().pages(&value.shape));
        let mut words = Vec::new();
        for (page, start, len) in transfers(&cuts) {
            words.resize(len, 0);
            match &residence {
                Residence::Pages(pages) => {
                    engine.backend.read(&pages[page], start, &mut words).await?
                }
                Residence::Outside(loader) => loader.load(cuts[page] + start, &mut words)?,
                _ => unreachable!("the value is intact and evaluated"),
            }
            sink(&words);
        }
        Ok(())
    }
}

/// The parts in which a value moves: the page, the first word in it, and the length.
fn transfers(cuts: &[usize]) -> Vec<(usize, usize, usize)> {
    let lengths = cuts.windows(2).map(|page| page[1] - page[0]);
    let parts = lengths.enumerate().flat_map(|(page, len)| {
        (0..len).step_by(TRANSFER_WORDS).map(move |at| (page, at, TRANSFER_WORDS.min(len - at)))
    });
    parts.collect()
}

struct Executor<'a> {
    device: &'a Device,
    engine: &'a mut Engine,
}

impl Executor<'_> {
    async fn run(&mut self, request: &Request) -> Result<Outcome> {
        let capture = Capture::new(request)?;
        let mut planned = self.device.planned(&capture)?;
        let sources: Vec<Arc<Value>> = capture.values().cloned().collect();
        if self.initialise(&sources, request.origin).await? {
            // That may have changed what else is in memory.
            planned = self.device.planned(&capture)?;
        }
        let plan = &planned.plan;

        let kernels = self.compile(&planned).await?;
        self.reserve_arena(plan).await?;
        let mut buffers = self.engine.arena.clone();
        for source in &sources {
            buffers.extend(self.pages_of(source).await?);
        }
        let mut outputs = Vec::new();
        for node in capture.graph.outputs.iter().map(|&output| &capture.graph.nodes[output]) {
            let pages = self.allocate_pages(&node.shape).await?;
            buffers.extend(pages.iter().cloned());
            outputs.push(Value::new(&node.shape, node.dtype, None, Residence::Pages(pages)));
        }
        for _ in &plan.checks {
            buffers.extend(self.allocate_pages(&[]).await?);
        }

        let (before, after) = plan.launches.split_at(plan.first_update);
        let batch =
            Batch { launches: before, kernels, buffers: &buffers, arguments: &capture.arguments };
        self.submit(batch).await?;
        for (check, verdict) in
            plan.checks.iter().zip(&buffers[buffers.len() - plan.checks.len()..])
        {
            self.check_indices(check, verdict, &capture).await?;
        }

        // Poisoning first means that an error, a panic or a dropped future all leave the truth.
        let mut updated = Vec::new();
        for target in capture.graph.updates.iter().map(|update| capture.target(update)) {
            updated.push(Value::new(
                &target.shape,
                target.dtype,
                target.label.clone(),
                target.residence(),
            ));
            target.move_to(Residence::Poisoned(request.origin));
        }
        self.submit(Batch { launches: after, ..batch }).await?;
        self.engine.backend.wait().await?;
        for update in &capture.graph.updates {
            capture.target(update).move_to(Residence::Overwritten(request.origin));
        }
        Ok(Outcome { outputs, updated })
    }

    /// Computes the initial values among `values` in one plan. Says whether there were any.
    fn initialise<'a>(&'a mut self, values: &'a [Arc<Value>], origin: Origin) -> Pending<'a, bool> {
        let (values, recipes): (Vec<&Arc<Value>>, Vec<Handle>) = (values.iter())
            .filter_map(|value| match value.residence() {
                Residence::Unevaluated(recipe) => Some((value, recipe)),
                _ => None,
            })
            .unzip();
        async move {
            if !values.is_empty() {
                let outcome = self.run(&Request::outputs(recipes, origin)).await?;
                for (value, computed) in values.iter().zip(outcome.outputs) {
                    value.move_to(computed.residence());
                }
            }
            Ok(!values.is_empty())
        }
        .boxed()
    }

    async fn compile<'p>(&mut self, planned: &'p Planned) -> Result<&'p [Compiled]> {
        if let Some(kernels) = planned.kernels.get() {
            return Ok(kernels);
        }
        let mut kernels = Vec::new();
        for kernel in &planned.plan.kernels {
            let compiled = match self.engine.kernels.get(kernel) {
                Some(compiled) => compiled,
                None => {
                    let compiled = self.engine.backend.compile(kernel).await?;
                    self.device.shared.counts.compilations.fetch_add(1, Relaxed);
                    self.engine.kernels.insert(kernel.clone(), compiled.clone(), 1);
                    compiled
                }
            };
            kernels.push(compiled);
        }
        Ok(planned.kernels.get_or_init(|| kernels))
    }

    /// Makes the arena exactly what the plan needs. The old one goes before the new one comes.
    async fn reserve_arena(&mut self, plan: &Plan) -> Result<()> {
        let (shared, engine) = (&self.device.shared, &mut *self.engine);
        if !engine.started {
            engine.backend.start().await?;
            engine.started = true;
            shared.counts.staging_bytes.store(shared.description.staging_bytes, Relaxed);
        }
        if !engine.arena.iter().map(|buffer| buffer.bytes()).eq(plan.arena().iter().copied()) {
            engine.arena.clear();
            shared.counts.arena_bytes.store(0, Relaxed);
            for &bytes in plan.arena() {
                engine.arena.push(Arc::new(engine.backend.allocate(bytes).await?));
                shared.counts.arena_bytes.fetch_add(bytes, Relaxed);
            }
        }
        Ok(())
    }

    async fn allocate_pages(&mut self, shape: &[usize]) -> Result<Vec<Arc<Buffer>>> {
        let mut pages = Vec::new();
        for bytes in self.device.limits().page_bytes(shape) {
            pages.push(Arc::new(self.engine.backend.allocate(bytes).await?));
        }
        Ok(pages)
    }

    /// A source's pages, after loading it if it is still outside.
    async fn pages_of(&mut self, value: &Value) -> Result<Vec<Arc<Buffer>>> {
        match value.residence() {
            Residence::Pages(pages) => Ok(pages),
            Residence::Outside(loader) => {
                let pages = self.load(&*loader, &value.shape).await?;
                value.move_to(Residence::Pages(pages.clone()));
                Ok(pages)
            }
            _ => unreachable!("sources are intact and evaluated"),
        }
    }

    async fn load(&mut self, loader: &dyn Loader, shape: &[usize]) -> Result<Vec<Arc<Buffer>>> {
        let (pages, cuts) = (self.allocate_pages(shape).await?, self.device.limits().pages(shape));
        let mut words = Vec::new();
        for (page, start, len) in transfers(&cuts) {
            words.resize(len, 0);
            loader.load(cuts[page] + start, &mut words)?;
            self.engine.backend.write(&pages[page], start, &words).await?;
        }
        Ok(pages)
    }

    /// Submits launches in batches that stay under the device's limit on work.
    async fn submit(&mut self, batch: Batch<'_>) -> Result<()> {
        let mut rest = batch.launches;
        while !rest.is_empty() {
            let mut work = 0u64;
            let within_limit = rest.iter().take_while(|launch| {
                work = work.saturating_add(launch.work);
                work <= self.device.limits().work
            });
            let launches;
            (launches, rest) = rest.split_at(within_limit.count().max(1));
            self.engine.backend.submit(Batch { launches, ..batch }).await?;
            self.device.shared.counts.submissions.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    async fn check_indices(
        &mut self,
        check: &IndexCheck,
        verdict: &Buffer,
        capture: &Capture,
    ) -> Result<()> {
        let mut worst = [0];
        self.engine.backend.read(verdict, 0, &mut worst).await?;
        if worst == [INDICES_IN_RANGE] {
            return Ok(());
        }
        let message = format!(
            "index {} is out of range for an axis of length {}, at {}",
            worst[0].cast_signed(),
            check.axis_length,
            capture.origins[check.origin],
        );
        Err(Error::new(ErrorKind::IndexOutOfRange, message))
    }
}
