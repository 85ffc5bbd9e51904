//! Moves values between the host, the offload tier and the device, to where a plan expects them.
//!
//! Everything leaves before anything arrives, so the budget holds throughout. A value changes its
//! residence only once its new one is complete, so a failure loses nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::capture::Capture;
use super::engine::Executor;
use super::{Residence, Value};
use crate::device::{Buffer, Extent, Transfer};
use crate::graph::WORD;
use crate::plan::{Home, Plan};
use crate::{Result, lock};

/// Data moves through the host in parts of this many words.
const PART_WORDS: usize = 1 << 18;

/// What a plan's commands refer to.
pub(super) struct Housing {
    pub buffers: Vec<Arc<Buffer>>,
    /// Sorted.
    extents: Vec<(Home, Arc<Extent>)>,
    pub outputs: Vec<Arc<Value>>,
}

impl Housing {
    pub fn extent(&self, home: Home) -> &Arc<Extent> {
        let found = self.extents.binary_search_by_key(&home, |(home, _)| *home);
        &self.extents[found.expect("every home that a plan streams has an extent")].1
    }
}

fn unpadded_bytes(shape: &[usize]) -> u64 {
    shape.iter().product::<usize>() as u64 * WORD
}

/// The parts in which a value moves: the page, the first word in it, and the length.
fn parts(cuts: &[usize]) -> Vec<(usize, usize, usize)> {
    let lengths = cuts.windows(2).map(|page| page[1] - page[0]).enumerate();
    let of_page = |(page, len): (usize, usize)| {
        (0..len).step_by(PART_WORDS).map(move |at| (page, at, PART_WORDS.min(len - at)))
    };
    lengths.flat_map(of_page).collect()
}

impl Executor<'_> {
    /// Brings about the plan's entry state. `evicted` are the other values that have to make room.
    pub async fn house(
        &mut self,
        capture: &Capture,
        plan: &Plan,
        evicted: &[Arc<Value>],
    ) -> Result<Housing> {
        let is_new_input = |value: &Arc<Value>| {
            !value.label.is_param && matches!(value.residence(), Residence::Outside(_))
        };
        let new_inputs: Vec<bool> = capture.values().map(is_new_input).collect();
        self.make_room(capture, plan, evicted).await?;
        self.reserve_arena(plan.arena()).await?;
        let mut housing = Housing {
            buffers: self.engine.arena.clone(),
            extents: Vec::new(),
            outputs: Vec::new(),
        };
        for (n, value) in capture.values().enumerate() {
            let residence = match plan.is_streamed(Home::Source(n)) {
                true => Residence::Tier(self.bring_to_tier(value).await?),
                false => Residence::Pages(self.bring_to_device(value).await?, None),
            };
            self.add_to(&mut housing, Home::Source(n), &residence, new_inputs[n]);
        }

        for (n, &output) in capture.graph.outputs.iter().enumerate() {
            let node = &capture.graph.nodes[output];
            let residence = match plan.is_streamed(Home::Output(n)) {
                true => Residence::Tier(self.allocate_extent(unpadded_bytes(&node.shape))?),
                false => Residence::Pages(self.allocate_pages(&node.shape).await?, None),
            };
            self.add_to(&mut housing, Home::Output(n), &residence, true);
            housing.outputs.push(self.device.register(Value::new(
                &node.shape,
                node.dtype,
                capture.label_of(output),
                residence,
            )));
        }
        for _ in &plan.checks {
            let pages = self.allocate_pages(&[]).await?;
            self.add_to(&mut housing, Home::Arena, &Residence::Pages(pages, None), true);
        }
        if plan.spill_bytes > 0 && self.engine.spill.is_none() {
            self.engine.spill = Some(self.allocate_extent(plan.spill_bytes)?);
        }
        housing.extents.extend(self.engine.spill.clone().map(|spill| (Home::Arena, spill)));
        Ok(housing)
    }

    /// `recurs` says whether a repeat of the step would need such memory afresh.
    fn add_to(&mut self, housing: &mut Housing, home: Home, residence: &Residence, recurs: bool) {
        match residence {
            Residence::Pages(pages, _) => {
                housing.buffers.extend(pages.iter().cloned());
                lock(&self.device.shared.recent_buffers)
                    .extend(pages.iter().filter(|_| recurs).cloned());
            }
            Residence::Tier(extent) => {
                housing.extents.push((home, extent.clone()));
                self.engine.recent_extents.extend(recurs.then(|| extent.clone()));
            }
            _ => unreachable!("a housed value is on the device or in the tier"),
        }
    }

    async fn make_room(
        &mut self,
        capture: &Capture,
        plan: &Plan,
        evicted: &[Arc<Value>],
    ) -> Result<()> {
        let limits = self.device.limits();
        let arriving = (capture.values().enumerate())
            .filter(|(_, value)| matches!(value.residence(), Residence::Outside(_)))
            .map(|(n, value)| (Home::Source(n), &value.shape[..]));
        let outputs = (capture.graph.outputs.iter().enumerate())
            .map(|(n, &id)| (Home::Output(n), &capture.graph.nodes[id].shape[..]));
        let (mut buffer_sizes, mut extent_sizes) =
            (limits.page_bytes(&[]).repeat(plan.checks.len()), Vec::new());
        for (home, shape) in arriving.chain(outputs) {
            match plan.is_streamed(home) {
                true => extent_sizes.push(unpadded_bytes(shape)),
                false => buffer_sizes.extend(limits.page_bytes(shape)),
            }
        }
        self.keep_spares(buffer_sizes, extent_sizes);
        if !self.has_arena(plan.arena()) {
            self.release_arena();
        }
        self.engine.spill.take_if(|spill| spill.bytes() < plan.spill_bytes);

        self.start_backend().await?;
        let streamed =
            capture.values().enumerate().filter(|&(n, _)| plan.is_streamed(Home::Source(n)));
        for value in streamed.map(|(_, value)| value).chain(evicted) {
            self.bring_to_tier(value).await?;
        }
        Ok(())
    }

    async fn allocate_pages(&mut self, shape: &[usize]) -> Result<Vec<Arc<Buffer>>> {
        let mut pages = Vec::new();
        for bytes in self.device.limits().page_bytes(shape) {
            pages.push(self.allocate(bytes).await?);
        }
        Ok(pages)
    }

    async fn bring_to_tier(&mut self, value: &Arc<Value>) -> Result<Arc<Extent>> {
        let extent = match value.residence() {
            // An unchanged value is never written twice.
            Residence::Tier(extent) | Residence::Pages(_, Some(extent)) => extent,
            Residence::Pages(pages, None) => {
                let extent = self.allocate_extent(unpadded_bytes(&value.shape))?;
                self.move_pages(&pages, &extent, &value.shape, false).await?;
                extent
            }
            _ => {
                let extent = self.allocate_extent(unpadded_bytes(&value.shape))?;
                let mut start = 0;
                self.read_value(value, |words| {
                    start += words.len();
                    extent.write(start - words.len(), words)
                })
                .await?;
                extent
            }
        };
        value.move_to(Residence::Tier(extent.clone()));
        self.device.register(value.clone());
        Ok(extent)
    }

    async fn bring_to_device(&mut self, value: &Arc<Value>) -> Result<Vec<Arc<Buffer>>> {
        let residence = value.residence();
        if let Residence::Pages(pages, _) = residence {
            return Ok(pages);
        }
        let (pages, cuts) =
            (self.allocate_pages(&value.shape).await?, self.device.limits().pages(&value.shape));
        let copy = match residence {
            Residence::Tier(extent) => {
                self.move_pages(&pages, &extent, &value.shape, true).await?;
                Some(extent)
            }
            Residence::Outside(loader) => {
                let mut words = Vec::new();
                for (page, start, len) in parts(&cuts) {
                    words.resize(len, 0);
                    loader.load(cuts[page] + start, &mut words)?;
                    self.engine.backend.write(&pages[page], start, &words).await?;
                }
                None
            }
            _ => unreachable!("sources are intact and evaluated"),
        };
        value.move_to(Residence::Pages(pages.clone(), copy));
        self.device.register(value.clone());
        Ok(pages)
    }

    async fn move_pages(
        &mut self,
        pages: &[Arc<Buffer>],
        extent: &Arc<Extent>,
        shape: &[usize],
        is_fetch: bool,
    ) -> Result<()> {
        let cuts = self.device.limits().pages(shape);
        for (ticket, (page, cut)) in pages.iter().zip(cuts.windows(2)).enumerate() {
            let (buffer, extent) = (page.clone(), extent.clone());
            let transfer = Transfer {
                is_fetch,
                buffer,
                extent,
                buffer_start: 0,
                extent_start: cut[0],
                len: cut[1] - cut[0],
            };
            self.start_transfer(ticket, transfer).await?;
        }
        self.engine.backend.wait().await
    }

    pub async fn start_transfer(&mut self, ticket: usize, transfer: Transfer) -> Result<()> {
        let counts = &self.device.shared.counts;
        let moved = if transfer.is_fetch { &counts.fetched_bytes } else { &counts.stored_bytes };
        moved.fetch_add(transfer.len as u64 * WORD, Relaxed);
        self.engine.backend.start_transfer(ticket, transfer).await
    }

    /// Hands a value's elements to `sink` a part at a time, wherever it lives.
    pub async fn read_value(
        &mut self,
        value: &Value,
        mut sink: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        let (residence, cuts) = (value.residence(), self.device.limits().pages(&value.shape));
        let mut words = Vec::new();
        for (page, start, len) in parts(&cuts) {
            words.resize(len, 0);
            match &residence {
                Residence::Pages(pages, _) => {
                    self.engine.backend.read(&pages[page], start, &mut words).await?
                }
                Residence::Tier(extent) => extent.read(cuts[page] + start, &mut words)?,
                Residence::Outside(loader) => loader.load(cuts[page] + start, &mut words)?,
                _ => unreachable!("the value is intact and evaluated"),
            }
            sink(&words)?;
        }
        Ok(())
    }
}
