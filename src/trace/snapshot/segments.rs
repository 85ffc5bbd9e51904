//! When each range of addresses was reserved, and which range each block lay in.

use std::collections::BTreeMap;

use super::pickle::Pickle;
use crate::Result;
use crate::trace::{Buffer, EventKind, Purpose, Segment, Trace};

/// A range of addresses, from one moment until another.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub address: u64,
    pub bytes: u64,
    pub start: usize,
    pub end: usize,
}

impl Span {
    fn limit(self) -> u64 {
        self.address.saturating_add(self.bytes)
    }

    fn between(self, address: u64, limit: u64) -> Self {
        Self { address, bytes: limit - address, ..self }
    }
}

/// Undoes the events, last first, from the segments that were there at the end. So it is right for a
/// trace that starts mid-run. An expandable segment comes out as one span for each mapping.
pub(super) fn history(
    at_the_end: Vec<Span>,
    events: impl DoubleEndedIterator<Item = (usize, EventKind, u64, u64)>,
) -> Vec<Span> {
    let mut open: BTreeMap<u64, Span> = BTreeMap::new();
    let mut closed: Vec<Span> =
        at_the_end.into_iter().filter_map(|span| open.insert(span.address, span)).collect();
    for (moment, kind, address, bytes) in events.rev() {
        if !matches!(kind, EventKind::Reserve | EventKind::Release) || bytes == 0 {
            continue;
        }
        let changed = Span { address, bytes, start: 0, end: moment };
        while let Some((_, &span)) = open.range(..changed.limit()).next_back()
            && span.limit() > address
        {
            open.remove(&span.address);
            let (from, to) = (span.address.max(address), span.limit().min(changed.limit()));
            closed.push(Span { start: moment, ..span.between(from, to) });
            let sides = [span.between(span.address, from), span.between(to, span.limit())];
            open.extend(sides.into_iter().filter(|side| side.bytes > 0).map(|s| (s.address, s)));
        }
        if kind == EventKind::Release {
            open.insert(address, changed);
        }
    }
    closed.extend(open.into_values());
    closed.sort_by_key(|span| (span.start, span.address));
    closed
}

/// Fills the trace's segments and buffers. Block `n` holds value `n`, and takes one buffer for each
/// segment that it touches. Returns the first buffer of each block.
pub(super) fn place(
    pickle: &Pickle,
    trace: &mut Trace,
    segments: &[Span],
    blocks: &[(Span, Buffer)],
) -> Result<Vec<usize>> {
    let segment = |span: &Span| {
        let Span { bytes, start, end, .. } = *span;
        Segment { purpose: Purpose::Arena, bytes, start, end }
    };
    trace.segments = segments.iter().map(segment).collect();
    let mut order = Vec::from_iter(0..blocks.len());
    order.sort_by_key(|&block| blocks[block].0.start);

    let mut first_buffers = vec![0; blocks.len()];
    let mut arriving = segments.iter().enumerate().peekable();
    let mut present: BTreeMap<u64, usize> = BTreeMap::new();
    for block in order {
        let (span, buffer) = &blocks[block];
        while let Some((at, new)) = arriving.next_if(|(_, new)| new.start <= span.start) {
            present.extract_if(new.address..new.limit(), |_, _| true).for_each(drop);
            present.insert(new.address, at);
        }
        first_buffers[block] = trace.buffers.len();
        let mut address = span.address;
        for piece in 0.. {
            pickle.visit(size_of::<Buffer>() / 4)?;
            pickle.keep(usize::from(piece > 0))?;
            let around = present.range(..=address).next_back().map(|(_, &at)| (at, segments[at]));
            let (at, host) =
                around.filter(|(_, host)| host.limit() > address).unwrap_or_else(|| {
                    // No segment is known for it. It must not count as reserved at the end.
                    let end = span.end.min(trace.events.len()).max(span.start);
                    let host = Span { end, ..span.between(address, span.limit()) };
                    trace.segments.push(segment(&host));
                    (trace.segments.len() - 1, host)
                });
            let (offset, bytes) =
                (address - host.address, span.limit().min(host.limit()) - address);
            trace.buffers.push(Buffer { piece, segment: at, offset, bytes, ..*buffer });
            address += bytes;
            if address == span.limit() {
                break;
            }
        }
    }
    Ok(first_buffers)
}
