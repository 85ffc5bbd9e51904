//! Dispatches that go to the queue together, in one compute pass.

use super::bind_groups::{BindGroups, Range};
use super::gpu::Gpu;
use super::pipeline::Pipeline;
use crate::Result;
use crate::device::gpu::Dispatch;

/// The size of the buffer that holds the arguments of one submission.
pub(super) const ARGUMENT_BYTES: u64 = 64 << 10;

const UNIFORM_ALIGNMENT: usize = 256;

pub(super) struct Submission<'a> {
    gpu: &'a Gpu,
    bind_groups: &'a mut BindGroups,
    argument_buffer: &'a wgpu::Buffer,
    arguments: Vec<u8>,
    /// Each with the offset of its arguments, and its count of workgroups.
    dispatches: Vec<(&'a Pipeline, Vec<Range>, u32, u32)>,
}

impl<'a> Submission<'a> {
    pub fn new(
        gpu: &'a Gpu,
        bind_groups: &'a mut BindGroups,
        argument_buffer: &'a wgpu::Buffer,
    ) -> Self {
        Self { gpu, bind_groups, argument_buffer, arguments: Vec::new(), dispatches: Vec::new() }
    }

    /// Sends the earlier dispatches first if there is no room for this one's arguments.
    pub async fn add(
        &mut self,
        pipeline: &'a Pipeline,
        mut ranges: Vec<Range>,
        dispatch: Dispatch,
    ) -> Result<()> {
        let arguments: &[u8] = bytemuck::cast_slice(&dispatch.arguments);
        if self.arguments.len() + arguments.len() > ARGUMENT_BYTES as usize {
            self.send().await?;
        }
        ranges.push((self.argument_buffer.clone(), 0, arguments.len() as u64));
        self.dispatches.push((pipeline, ranges, self.arguments.len() as u32, dispatch.groups));
        self.arguments.extend(arguments);
        self.arguments.resize(self.arguments.len().next_multiple_of(UNIFORM_ALIGNMENT), 0);
        Ok(())
    }

    pub async fn send(&mut self) -> Result<()> {
        let Gpu { device, queue, .. } = self.gpu;
        let arguments = std::mem::take(&mut self.arguments);
        // New groups may be invalid, so the cache is lost to a failure or to a dropped future.
        let mut bind_groups = std::mem::take(self.bind_groups);
        let sent = self.gpu.submit(|encoder| {
            queue.write_buffer(self.argument_buffer, 0, &arguments);
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
            for (pipeline, ranges, offset, groups) in self.dispatches.drain(..) {
                pass.set_pipeline(&pipeline.compiled);
                pass.set_bind_group(0, &bind_groups.get(device, pipeline, ranges), &[offset]);
                pass.dispatch_workgroups(groups, 1, 1);
            }
        });
        sent.await?;
        *self.bind_groups = bind_groups;
        Ok(())
    }
}
