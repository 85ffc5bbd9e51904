//! Any GPU, through wgpu. The kernels are in `shaders/`.

mod gpu;
mod pipeline;
mod ring;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures::FutureExt;
use gpu::{Gpu, Storage};
pub(crate) use pipeline::check_custom_wgsl;
use pipeline::{ARGUMENTS_BINDING, Pipeline, WGSL};
use ring::Ring;
use wgpu::{BufferUsages, DeviceType};

use super::cpu::free_host_bytes;
use super::gpu::dispatches;
use super::{Backend, Batch, Buffer, Compiled, Description, DeviceKind, Ledger, Pending};
use crate::Result;
use crate::graph::kernel::Kernel;
use crate::graph::{Costs, Limits, Products};

const STARTED: &str = "the runtime starts a backend before it uses it";

/// The size of the buffer that holds the arguments of one submission.
const ARGUMENT_BYTES: u64 = 64 << 10;

/// WebGPU cannot say how much memory a discrete GPU has. Nearly all have this much.
const ASSUMED_DISCRETE_BYTES: u64 = 3 << 30;

pub(super) struct Wgpu {
    description: Description,
    gpu: Gpu,
    ledger: Arc<Ledger>,
    staging: Option<Staging>,
}

struct Staging {
    ring: Ring,
    arguments: Buffer,
}

fn raw(buffer: &Buffer) -> &wgpu::Buffer {
    &buffer.memory::<Storage>().0
}

impl Wgpu {
    pub async fn open(cap: Limits, ledger: Arc<Ledger>) -> Result<Self> {
        let gpu = Gpu::open().await?;
        let (info, offered) = (gpu.device.adapter_info(), gpu.device.limits());
        let limits = Limits {
            binding_bytes: offered.max_storage_buffer_binding_size,
            buffer_bytes: offered.max_buffer_size,
            bindings: offered.max_storage_buffers_per_shader_stage as usize,
            groups: offered.max_compute_workgroups_per_dimension,
            // Older lavapipes silently end a thread's loops after 65,535 iterations in all.
            iterations: 1 << 14,
            // A fraction of a second on the slowest GPUs, whose watchdogs allow two.
            work: 1 << 34,
        };
        let description = Description {
            kind: DeviceKind::Wgpu,
            name: format!("{} through {}", info.name, info.backend),
            is_software: info.device_type == DeviceType::Cpu,
            has_own_memory: !matches!(
                info.device_type,
                DeviceType::Cpu | DeviceType::IntegratedGpu
            ),
            limits: limits.min(Limits::default()).min(cap),
            costs: Costs::GPU,
            products: Products::default(),
            runs_chains: false,
            free_bytes: match info.device_type {
                DeviceType::Cpu => free_host_bytes(),
                DeviceType::IntegratedGpu => free_host_bytes() / 2,
                _ => ASSUMED_DISCRETE_BYTES,
            },
            staging_bytes: ring::BYTES + ARGUMENT_BYTES,
        };
        Ok(Self { description, gpu, ledger, staging: None })
    }

    async fn buffer(&self, bytes: u64, usage: BufferUsages) -> Result<Buffer> {
        let charge = self.ledger.charge(bytes)?;
        Ok(Buffer::new(self.gpu.allocate(bytes, usage).await?, charge))
    }
}

impl Backend for Wgpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn start(&mut self) -> Pending<'_, ()> {
        use BufferUsages as Usage;
        async move {
            self.staging = Some(Staging {
                ring: Ring::new(self).await?,
                arguments: self.buffer(ARGUMENT_BYTES, Usage::UNIFORM | Usage::COPY_DST).await?,
            });
            Ok(())
        }
        .boxed()
    }

    fn allocate(&mut self, bytes: u64) -> Pending<'_, Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.buffer(bytes, usage).boxed()
    }

    fn write<'a>(&'a mut self, to: &'a Buffer, offset: u64, bytes: &'a [u8]) -> Pending<'a, ()> {
        let ring = &mut self.staging.as_mut().expect(STARTED).ring;
        ring.upload(&self.gpu, raw(to), offset, bytes).boxed()
    }

    fn read<'a>(
        &'a mut self,
        from: &'a Buffer,
        offset: u64,
        bytes: &'a mut [u8],
    ) -> Pending<'a, ()> {
        let ring = &mut self.staging.as_mut().expect(STARTED).ring;
        ring.download(&self.gpu, raw(from), offset, bytes).boxed()
    }

    fn compile<'a>(&'a mut self, kernels: &'a [&Kernel]) -> Pending<'a, Vec<Compiled>> {
        async move {
            let mut compiled = Vec::new();
            for kernel in kernels {
                compiled.push(Compiled::new(Pipeline::new(&self.gpu, kernel).await?));
            }
            Ok(compiled)
        }
        .boxed()
    }

    fn submit<'a>(&'a mut self, batch: Batch<'a>) -> Pending<'a, ()> {
        async move {
            let limits = &self.description.limits;
            let mut submission =
                Submission::new(&self.gpu, raw(&self.staging.as_ref().expect(STARTED).arguments));
            for launch in batch.launches {
                let pipeline: &Pipeline = batch.kernels[launch.kernel].code();
                for dispatch in dispatches(&pipeline.kernel, launch, batch.arguments, limits, &WGSL)
                {
                    let arguments: &[u8] = bytemuck::cast_slice(&dispatch.arguments);
                    if submission.arguments.len() + arguments.len() > ARGUMENT_BYTES as usize {
                        submission.send().await?;
                    }
                    let bindings = launch.bindings.iter().map(|region| wgpu::BufferBinding {
                        buffer: raw(&batch.buffers[region.buffer]),
                        offset: region.offset,
                        size: region.bytes.try_into().ok(),
                    });
                    submission.add(pipeline, bindings.collect(), arguments, dispatch.groups);
                }
            }
            submission.send().await
        }
        .boxed()
    }

    fn wait(&mut self) -> Pending<'_, ()> {
        self.gpu.idle().boxed()
    }

    #[cfg(test)]
    fn lose(&self) {
        self.gpu.device.destroy();
    }
}

/// Dispatches that go to the queue together, in one compute pass.
struct Submission<'a> {
    gpu: &'a Gpu,
    argument_buffer: &'a wgpu::Buffer,
    arguments: Vec<u8>,
    dispatches: Vec<(&'a Pipeline, Vec<wgpu::BufferBinding<'a>>, u32)>,
}

impl<'a> Submission<'a> {
    fn new(gpu: &'a Gpu, argument_buffer: &'a wgpu::Buffer) -> Self {
        Self { gpu, argument_buffer, arguments: Vec::new(), dispatches: Vec::new() }
    }

    fn add(
        &mut self,
        pipeline: &'a Pipeline,
        mut bindings: Vec<wgpu::BufferBinding<'a>>,
        arguments: &[u8],
        groups: u32,
    ) {
        const UNIFORM_ALIGNMENT: usize = 256;
        bindings.push(wgpu::BufferBinding {
            buffer: self.argument_buffer,
            offset: self.arguments.len() as u64,
            size: (arguments.len() as u64).try_into().ok(),
        });
        self.arguments.extend(arguments);
        self.arguments.resize(self.arguments.len().next_multiple_of(UNIFORM_ALIGNMENT), 0);
        self.dispatches.push((pipeline, bindings, groups));
    }

    async fn send(&mut self) -> Result<()> {
        let Gpu { device, queue, .. } = self.gpu;
        let arguments = std::mem::take(&mut self.arguments);
        let sent = self.gpu.submit(|encoder| {
            queue.write_buffer(self.argument_buffer, 0, &arguments);
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
            for (pipeline, bindings, groups) in self.dispatches.drain(..) {
                let numbers = (0..bindings.len() as u32 - 1).chain([ARGUMENTS_BINDING]);
                let entries: Vec<wgpu::BindGroupEntry> = (numbers.zip(bindings))
                    .map(|(binding, range)| wgpu::BindGroupEntry {
                        binding,
                        resource: wgpu::BindingResource::Buffer(range),
                    })
                    .collect();
                let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.layout,
                    entries: &entries,
                });
                pass.set_pipeline(&pipeline.compiled);
                pass.set_bind_group(0, &group, &[]);
                pass.dispatch_workgroups(groups, 1, 1);
            }
        });
        sent.await.map(drop)
    }
}
