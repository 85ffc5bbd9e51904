//! What a snapshot's summary says beyond any trace's: lines rather than tensors, and fragmentation.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use crate::Bytes;
use crate::trace::{Buffer, EventKind, Holder, Site, Trace};

const LISTED_LINES: usize = 10;

/// The user's lines whose blocks are the largest among `holders`.
pub(crate) fn lines(holders: &[Holder]) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let mut by_line: BTreeMap<String, (u64, usize)> = BTreeMap::new();
        for holder in holders {
            let (bytes, blocks) = by_line.entry(line(holder.site.as_ref())).or_default();
            (*bytes, *blocks) = (*bytes + holder.bytes, *blocks + 1);
        }
        let mut rows = Vec::from_iter(by_line);
        rows.sort_by_key(|&(_, (bytes, _))| Reverse(bytes));
        write!(f, "largest holders, by line:")?;
        for (line, (bytes, blocks)) in rows.into_iter().take(LISTED_LINES) {
            let noun = if blocks == 1 { "block " } else { "blocks" };
            write!(f, "\n{:>13}  {blocks:>5} {noun}  {line}", Bytes::new(bytes))?;
        }
        Ok(())
    })
}

fn line(site: Option<&Site>) -> String {
    match site {
        None => "no line was recorded".to_owned(),
        Some(Site { line: 0, file, function, .. }) => function.as_ref().unwrap_or(file).clone(),
        Some(site) => site.to_string(),
    }
}

/// The free memory at the peak, and when memory last ran out.
pub(crate) fn fragmentation(trace: &Trace) -> impl fmt::Display {
    fmt::from_fn(|f| {
        write!(f, "fragmentation at the peak: {}", gaps(trace, trace.peak_moment()))?;
        let Some(at) = trace.events.iter().rposition(|e| e.kind == EventKind::OutOfMemory) else {
            return Ok(());
        };
        let event = &trace.events[at];
        write!(f, "\nout of memory at event {}", at + 1)?;
        event.bytes.map_or(Ok(()), |bytes| write!(f, ", asking for {}", Bytes::new(bytes)))?;
        event.site.map_or(Ok(()), |site| write!(f, " at {}", line(trace.sites.get(site))))?;
        write!(f, ": {}", gaps(trace, at + 1))
    })
}

fn gaps(trace: &Trace, moment: usize) -> String {
    let mut present: Vec<&Buffer> = trace
        .buffers
        .iter()
        .filter(|buffer| (buffer.start..buffer.end).contains(&moment))
        .collect();
    present.sort_by_key(|buffer| buffer.offset);
    let (mut filled, mut stretches) = (vec![0; trace.segments.len()], Vec::new());
    for Buffer { segment, offset, bytes, .. } in present {
        stretches.push(offset.saturating_sub(filled[*segment]));
        filled[*segment] = filled[*segment].max(offset + bytes);
    }
    let segments = trace.segments.iter().zip(filled);
    let segments = segments.filter(|(segment, _)| (segment.start..segment.end).contains(&moment));
    stretches.extend(segments.map(|(segment, filled)| segment.bytes - filled));
    let [free, longest] = [stretches.iter().sum(), stretches.into_iter().max().unwrap_or(0)];
    let [free, longest] = [free, longest].map(Bytes::new);
    format!("{free} reserved but free, in stretches of at most {longest}")
}
