//! Rings of staging buffers, inside the budget. `write_buffer` would allocate outside it.
//!
//! The host fills or empties one buffer while the queue copies the others. An upload returns once
//! its last part is queued, so one that is issued early overlaps the kernels before it.

use wgpu::{BufferUsages, MapMode, SubmissionIndex};

use super::gpu::Gpu;
use super::{Wgpu, raw};
use crate::Result;
use crate::device::Buffer;

const PART_BYTES: usize = 256 << 10;
const UPLOAD_PARTS: usize = 4;
const DOWNLOAD_PARTS: usize = 2;

pub(super) const BYTES: u64 = ((UPLOAD_PARTS + DOWNLOAD_PARTS) * PART_BYTES) as u64;

pub(super) struct Ring {
    /// Each with the submission that copies from it. The least recently used is first.
    uploads: Vec<(Buffer, Option<SubmissionIndex>)>,
    downloads: Vec<Buffer>,
}

/// WebGPU copies no less, and an odd count of 16-bit elements ends in half a word.
fn whole_words(part: &[u8]) -> u64 {
    (part.len() as u64).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT)
}

impl Ring {
    pub async fn new(backend: &Wgpu) -> Result<Self> {
        let mut ring = Self { uploads: Vec::new(), downloads: Vec::new() };
        for _ in 0..UPLOAD_PARTS {
            let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            ring.uploads.push((backend.buffer(PART_BYTES as u64, usage).await?, None));
        }
        for _ in 0..DOWNLOAD_PARTS {
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            ring.downloads.push(backend.buffer(PART_BYTES as u64, usage).await?);
        }
        Ok(ring)
    }

    pub async fn upload(
        &mut self,
        gpu: &Gpu,
        to: &wgpu::Buffer,
        start: u64,
        bytes: &[u8],
    ) -> Result<()> {
        for (part, offset) in bytes.chunks(PART_BYTES).zip((start..).step_by(PART_BYTES)) {
            let (staging, last_use) = &mut self.uploads[0];
            let len = whole_words(part);
            gpu.map(raw(staging), MapMode::Write, len, last_use.take()).await?.write(part)?;
            *last_use = gpu.copy(raw(staging), 0, to, offset, len).await?;
            self.uploads.rotate_left(1);
        }
        Ok(())
    }

    pub async fn download(
        &mut self,
        gpu: &Gpu,
        from: &wgpu::Buffer,
        start: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        let mut offset = start;
        for round in bytes.chunks_mut(DOWNLOAD_PARTS * PART_BYTES) {
            let mut queued = Vec::new();
            for (part, staging) in round.chunks_mut(PART_BYTES).zip(&self.downloads) {
                let len = whole_words(part);
                queued.push((
                    gpu.copy(from, offset, raw(staging), 0, len).await?,
                    raw(staging),
                    part,
                ));
                offset += len;
            }
            for (copy, staging, part) in queued {
                gpu.map(staging, MapMode::Read, whole_words(part), copy).await?.read(part)?;
            }
        }
        Ok(())
    }
}
