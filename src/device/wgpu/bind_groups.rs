//! Bind groups that outlast a submission. A repeated step binds the same ranges every time.

use rustc_hash::FxHashMap;

use super::pipeline::{ARGUMENTS_BINDING, Pipeline};

/// A generation ends with this many, and those that the next does not use are dropped.
const GENERATION: usize = 1 << 13;

/// A buffer, an offset and a size.
pub(super) type Range = (wgpu::Buffer, u64, u64);

/// They keep no memory alive, because a buffer is destroyed as soon as its owner drops it.
#[derive(Default)]
pub(super) struct BindGroups {
    /// The current generation, and the one before.
    known: [FxHashMap<(wgpu::BindGroupLayout, Vec<Range>), wgpu::BindGroup>; 2],
}

impl BindGroups {
    /// The last range is that of the arguments, whose offset a dispatch gives.
    pub fn get(
        &mut self,
        device: &wgpu::Device,
        pipeline: &Pipeline,
        ranges: Vec<Range>,
    ) -> &wgpu::BindGroup {
        if self.known[0].len() >= GENERATION {
            self.known[1] = std::mem::take(&mut self.known[0]);
        }
        let [current, earlier] = &mut self.known;
        current.entry((pipeline.layout.clone(), ranges)).or_insert_with_key(|key| {
            earlier.remove(key).unwrap_or_else(|| create(device, &key.0, &key.1))
        })
    }

    /// Forgets those that may have been made in a failed call.
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

fn create(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    ranges: &[Range],
) -> wgpu::BindGroup {
    let numbers = (0..ranges.len() as u32 - 1).chain([ARGUMENTS_BINDING]);
    let entries: Vec<wgpu::BindGroupEntry> = (numbers.zip(ranges))
        .map(|(binding, (buffer, offset, size))| {
            let range =
                wgpu::BufferBinding { buffer, offset: *offset, size: (*size).try_into().ok() };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        })
        .collect();
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
}
