//! Chain: find neighbouring launches that can run as one, a few rows at a time.
//!
//! Fusion stops at every stored value, so a norm, a softmax or an optimizer's update is several
//! launches over the same rows. If each row of one depends only on that row of the others, a device
//! may take some rows through all of them while they are in its cache. Nothing else changes: every
//! launch still writes all that it did, and is still valid alone.

use rustc_hash::FxHashSet;

use crate::graph::kernel::{Addressing, Bounds, Chain, Kernel, KernelKind, Launch, RESULT, Region};
use crate::plan::{Block, Command, intern};

/// These bound the size of a chain's code and of its arguments.
const MAX_STAGES: usize = 6;
const MAX_OPERANDS: usize = 32;
const MAX_SCALARS: usize = 128;
const MAX_RANK: usize = 4;
/// With fewer rows a device would stand idle, and wider ones would not stay in its cache.
const MIN_ROWS: usize = 512;
const MAX_WIDTH: usize = 8192;
/// Less work is not worth another kernel to compile.
const MIN_POINTS: usize = 1 << 16;

pub(super) fn chain(block: &mut Block, kernels: &mut Vec<Kernel>) {
    // A chain sums in another order, and a reduction that is recomputed has to keep its bits.
    let recomputed: FxHashSet<Option<usize>> =
        block.purposes.iter().filter(|p| p.recomputes).map(|p| p.operation).collect();
    let stays_alone: Vec<bool> = (block.launches.iter().zip(&block.purposes))
        .map(|(launch, purpose)| {
            kernels[launch.kernel].kind != KernelKind::Map
                && recomputed.contains(&purpose.operation)
        })
        .collect();
    for commands in block.commands.chunk_by(Command::are_launches) {
        let Command::Launch(mut first) = commands[0] else { continue };
        let end = first + commands.len();
        while first < end {
            let count = stays_alone[first..end]
                .iter()
                .take(MAX_STAGES)
                .take_while(|alone| !**alone)
                .count();
            let launches = &block.launches[first..][..count];
            let Some((len, rows)) = longest(kernels, launches) else {
                first += 1;
                continue;
            };
            let stages = launches[..len].iter().map(|launch| kernels[launch.kernel].clone());
            let chained = Kernel { stages: stages.collect(), ..Kernel::of_kind(KernelKind::Chain) };
            let kernel = intern(kernels, chained);
            block.launches[first].chain = Some(Chain { kernel, rows });
            first += len;
        }
    }
}

/// How many leading launches make a chain, and its rows. Those are the results of one of them.
fn longest(kernels: &[Kernel], launches: &[Launch]) -> Option<(usize, usize)> {
    let results =
        |launch: &Launch| launch.extents[..kernels[launch.kernel].parallel].iter().product();
    let chains = launches.iter().map(results).filter(|&rows| rows >= MIN_ROWS).map(|rows| {
        let mut stages: Vec<Stage> = Vec::new();
        for launch in launches {
            match Stage::new(&kernels[launch.kernel], launch, rows) {
                Some(stage) if stage.may_follow(&stages) => stages.push(stage),
                _ => break,
            }
        }
        let is_worthwhile =
            stages.len() > 1 && stages.iter().any(|stage| stage.width * rows >= MIN_POINTS);
        is_worthwhile.then_some((stages.len(), rows))
    });
    chains.flatten().max()
}

/// A launch whose results divide into rows.
struct Stage {
    /// The points in a row.
    width: usize,
    touches: Vec<Touch>,
    scalars: usize,
}

/// How an access meets memory.
struct Touch {
    region: Option<Region>,
    is_write: bool,
    /// In bytes, where the first row's stretch starts and how long each is, if no row leaves its own.
    stretches: Option<[i64; 2]>,
}

impl Stage {
    fn new(kernel: &Kernel, launch: &Launch, rows: usize) -> Option<Self> {
        let (results, terms) = launch.extents.split_at(kernel.parallel);
        let reads_along_terms =
            || launch.accesses[1..].iter().any(|a| a.strides.last() == Some(&1));
        let suits = match kernel.kind {
            KernelKind::Map => true,
            KernelKind::Reduce(_) => {
                results.iter().product::<usize>() == rows
                    && !terms.is_empty()
                    && reads_along_terms()
            }
            _ => false,
        };
        if !suits || kernel.rank > MAX_RANK {
            return None;
        }
        // How many of each axis's positions are inside one row.
        let (mut inner, mut remaining) = (launch.extents.clone(), rows);
        for extent in &mut inner[..kernel.parallel] {
            let outer = remaining.min(*extent);
            if !remaining.is_multiple_of(outer) || !extent.is_multiple_of(outer) {
                return None;
            }
            (*extent, remaining) = (*extent / outer, remaining / outer);
        }
        let touches = kernel.operands.iter().zip(&launch.accesses).enumerate().map(
            |(at, (operand, access))| {
                let stretches = stretches(access, &launch.extents, &inner)
                    .filter(|_| operand.bounds == Bounds::Inside);
                Touch {
                    region: operand.binding.map(|binding| launch.bindings[binding]),
                    is_write: at == RESULT,
                    stretches: stretches
                        .map(|both| both.map(|n| n * operand.element_bytes() as i64)),
                }
            },
        );
        let stage = Self {
            width: inner.iter().product(),
            touches: touches.collect(),
            scalars: launch.scalars.len(),
        };
        (remaining == 1 && stage.width <= MAX_WIDTH).then_some(stage)
    }

    /// Whether it shares memory with the earlier stages, and wherever one writes, only row for row.
    fn may_follow(&self, earlier: &[Self]) -> bool {
        let all = || earlier.iter().chain([self]);
        let fits = all().map(|stage| stage.touches.len()).sum::<usize>() <= MAX_OPERANDS
            && all().map(|stage| stage.scalars).sum::<usize>() <= MAX_SCALARS;
        let pairs = earlier
            .iter()
            .flat_map(|stage| &stage.touches)
            .flat_map(|a| self.touches.iter().map(move |b| (a, b)));
        let mut meetings = pairs
            .filter(|(a, b)| a.region.zip(b.region).is_some_and(|(a, b)| a.overlaps(&b)))
            .peekable();
        let is_safe = |(a, b): (&Touch, &Touch)| {
            !(a.is_write || b.is_write)
                || (a.region == b.region && a.stretches.is_some() && a.stretches == b.stretches)
        };
        fits && (earlier.is_empty() || meetings.peek().is_some()) && meetings.all(is_safe)
    }
}

/// The start and the length, in elements, of the consecutive stretches that an access's rows stay in.
fn stretches(access: &Addressing, extents: &[usize], inner: &[usize]) -> Option<[i64; 2]> {
    let (mut length, mut later_rows, mut span) = (None, 1, 0);
    for ((&stride, &extent), &inner) in access.strides.iter().zip(extents).zip(inner).rev() {
        let (stride, inner, outer) = (i64::from(stride), inner as i64, (extent / inner) as i64);
        span += stride * (inner - 1);
        if stride < 0
            || (outer > 1 && *length.get_or_insert(stride * inner) * later_rows != stride * inner)
        {
            return None;
        }
        later_rows *= outer;
    }
    length.filter(|&length| span < length).map(|length| [access.offset.into(), length])
}
