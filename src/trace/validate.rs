//! The checks that a trace from a file has to pass.

use super::{Site, Trace};
use crate::{Bytes, Error, ErrorKind, Result};

/// The most bytes in all tables, so that sums cannot overflow.
const MAX_TOTAL_BYTES: u64 = 1 << 62;

/// The most text that values refer to. A small file could refer to one long name a million times.
const MAX_TEXT: Bytes = Bytes::gib(2);

impl Trace {
    /// Checks all that the other methods rely on.
    pub(super) fn validate(&self) -> Result<()> {
        fn each<T>(name: &str, rows: &[T], is_valid: impl Fn(usize, &T) -> bool) -> Result<()> {
            match rows.iter().enumerate().position(|(at, row)| !is_valid(at, row)) {
                None => Ok(()),
                Some(at) => Err(Error::invalid(format!(
                    "the trace is damaged: entry {at} of `{name}` points outside the trace"
                ))),
            }
        }
        let within = |index: Option<usize>, len: usize| index.is_none_or(|index| index < len);
        let is_span = |start: usize, end: usize| start <= end && end <= self.moments();
        let (sites, operators) = (self.sites.len(), self.operators.len());
        each("sites", &self.sites, |at, site| within(site.caller, at))?;
        each("operators", &self.operators, |_, operator| operator.site < sites)?;
        each("kernels", &self.kernels, |_, k| k.operators.iter().all(|&id| id < operators))?;
        each("steps", &self.steps, |_, step| step.site < sites && is_span(step.start, step.end))?;
        each("segments", &self.segments, |_, segment| is_span(segment.start, segment.end))?;
        each("values", &self.values, |_, value| {
            within(value.site, sites)
                && value.uses.iter().all(|u| u.operator < operators && u.last < self.moments())
        })?;
        each("events", &self.events, |at, event| {
            within(event.kernel, self.kernels.len())
                && within(event.buffer, self.buffers.len())
                && within(event.site, sites)
                && event.end.is_none_or(|end| is_span(at + 1, end))
        })?;
        each("buffers", &self.buffers, |_, buffer| {
            let room = self.segments.get(buffer.segment).map(|segment| segment.bytes);
            buffer.value < self.values.len()
                && is_span(buffer.start, buffer.end)
                && room.is_some_and(|room| buffer.offset.saturating_add(buffer.bytes) <= room)
        })?;
        let sizes =
            self.segments.iter().map(|s| s.bytes).chain(self.buffers.iter().map(|b| b.bytes));
        if sizes.fold(0, u64::saturating_add) > MAX_TOTAL_BYTES {
            return Err(Error::invalid("the trace is damaged: its sizes are impossibly large"));
        }
        if self.holders_text_bytes() > MAX_TEXT.get() {
            let message =
                format!("the names of the trace's values and their users pass {MAX_TEXT}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(())
    }

    /// What [`holders`](Self::holders) would copy if every value were alive.
    fn holders_text_bytes(&self) -> u64 {
        let of_site = |site: usize| {
            let Site { file, scope, function, .. } = &self.sites[site];
            (file.len() + scope.len() + function.as_ref().map_or(0, String::len)) as u64
        };
        let uses = self.values.iter().flat_map(|value| &value.uses);
        let operators = uses.map(|used| &self.operators[used.operator]);
        (operators.map(|operator| operator.name.len() as u64 + of_site(operator.site)))
            .chain(self.values.iter().filter_map(|value| value.site.map(of_site)))
            .sum()
    }
}
