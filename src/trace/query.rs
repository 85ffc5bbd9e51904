//! Questions about one moment of a trace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashMap;

use super::{Buffer, Departure, Purpose, Role, Site, Trace};
use crate::Bytes;

/// A tensor that is alive at some moment, and who needs it. It prints on one line, and with `{:#}`
/// also lists what needs it.
///
/// One that is cut into pieces may be partly on the device, partly dropped and partly offloaded.
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::randn(&device, [64, 64]).eval()?;
/// for holder in device.plan([&x.matmul(&x).matmul(&x)])?.holders() {
///     let needs = holder.needed_by.iter().map(|need| format!("{} at {}", need.operator, need.site));
///     println!("{} bytes for {:?}", holder.bytes, Vec::from_iter(needs));
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Holder {
    /// The bytes that are kept on the device, without padding.
    pub bytes: u64,
    /// The bytes that have been dropped, and will be recomputed.
    pub dropped_bytes: u64,
    /// The bytes that are only in the offload tier.
    pub offloaded_bytes: u64,
    /// What it is for. Only a PyTorch snapshot may not say.
    pub role: Option<Role>,
    /// The name of its parameter.
    pub name: Option<String>,
    /// The type of its elements, such as `f32`.
    pub dtype: Option<String>,
    /// The length of each axis.
    pub shape: Option<Vec<u64>>,
    /// The line that made it.
    pub site: Option<Site>,
    /// Why it is in memory at all.
    pub reason: Option<String>,
    /// The operators that have yet to finish reading it, soonest first.
    pub needed_by: Vec<Need>,
}

/// An operator that needs a [`Holder`]. For a backward one, the site is the forward line.
///
/// ```
/// # use tightrope::{Device, Param, Tensor, optim::Sgd, trace::*};
/// # let w = Param::new(Tensor::ones(&Device::cpu(), [8, 8]));
/// # let plan = Sgd::new(&w).plan(|| w.tensor().matmul(&w).tanh().mean(..))?;
/// let trace = plan.trace();
/// if let Some(need) = trace.operator_at(trace.peak_moment()) {
///     println!("the peak is in {} at {}", need.operator, need.site);
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Need {
    /// Such as `matmul`.
    pub operator: String,
    /// Where it is.
    pub site: Site,
    /// The last moment at which it reads the tensor.
    pub last: usize,
}

/// The sum, at each moment, of sizes that each have a start and an end.
fn profile(moments: usize, spans: impl Iterator<Item = (u64, usize, usize)>) -> Vec<u64> {
    let mut sums = vec![0u64; moments + 1];
    for (bytes, start, end) in spans {
        sums[start] = sums[start].wrapping_add(bytes);
        sums[end] = sums[end].wrapping_sub(bytes);
    }
    for moment in 1..moments {
        sums[moment] = sums[moment].wrapping_add(sums[moment - 1]);
    }
    sums.truncate(moments);
    sums
}

impl Trace {
    /// How many moments there are: one more than events.
    pub fn moments(&self) -> usize {
        self.events.len() + 1
    }

    pub(crate) fn is_on_device(&self, buffer: &Buffer) -> bool {
        self.segments[buffer.segment].purpose != Purpose::Tier
    }

    pub(crate) fn bytes_where(&self, counts: impl Fn(&Buffer) -> bool) -> Vec<u64> {
        let buffers = self.buffers.iter().filter(|buffer| counts(buffer));
        profile(self.moments(), buffers.map(|buffer| (buffer.bytes, buffer.start, buffer.end)))
    }

    /// At each moment, the bytes on the device that hold something.
    pub fn requested_bytes(&self) -> Vec<u64> {
        self.bytes_where(|buffer| self.is_on_device(buffer))
    }

    /// At each moment, the part of [`requested_bytes`](Self::requested_bytes) that has this role.
    pub fn requested_bytes_of(&self, role: Role) -> Vec<u64> {
        self.bytes_where(|b| self.is_on_device(b) && self.values[b.value].role == Some(role))
    }

    /// At each moment, the bytes that are taken from the device.
    pub fn reserved_bytes(&self) -> Vec<u64> {
        let segments = self.segments.iter().filter(|segment| segment.purpose != Purpose::Tier);
        profile(self.moments(), segments.map(|s| (s.bytes, s.start, s.end)))
    }

    /// The first moment at which the most bytes hold something.
    pub fn peak_moment(&self) -> usize {
        let requested = self.requested_bytes();
        (0..requested.len()).min_by_key(|&moment| Reverse(requested[moment])).unwrap_or(0)
    }

    /// The most bytes that hold something while a kernel of this [`scope`](crate::scope) runs, or
    /// one of a scope inside it, forward or backward. `None` if none does.
    pub fn peak_in(&self, scope: &str) -> Option<u64> {
        let is_inside = |&operator: &usize| {
            let rest = self.sites[self.operators[operator].site].scope.strip_prefix(scope);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let inside: Vec<bool> =
            self.kernels.iter().map(|k| k.operators.iter().any(is_inside)).collect();
        let during = self.events.iter().zip(self.requested_bytes().into_iter().skip(1));
        during
            .filter(|(event, _)| event.kernel.is_some_and(|k| inside[k]))
            .map(|(_, bytes)| bytes)
            .max()
    }

    /// Every tensor that is alive at a moment, those with the most bytes on the device first.
    pub fn holders(&self, moment: usize) -> Vec<Holder> {
        const KEPT: usize = 0;
        const OFFLOADED: usize = 1;
        const DROPPED: usize = 2;
        let mut by_value: BTreeMap<usize, [u64; 3]> = BTreeMap::new();
        // For each piece, its latest stay on the device so far, and whether another follows.
        let mut stays: FxHashMap<(usize, usize), (Option<&Buffer>, bool)> = FxHashMap::default();
        for buffer in self.buffers.iter().filter(|buffer| self.is_on_device(buffer)) {
            let (latest, returns) = stays.entry((buffer.value, buffer.piece)).or_default();
            *returns |= buffer.start > moment;
            if buffer.start <= moment && latest.is_none_or(|other| other.end < buffer.end) {
                *latest = Some(buffer);
            }
        }
        for buffer in self.buffers.iter().filter(|b| (b.start..b.end).contains(&moment)) {
            let stay = stays.get(&(buffer.value, buffer.piece)).and_then(|stays| stays.0);
            let sizes = by_value.entry(buffer.value).or_default();
            if self.is_on_device(buffer) {
                sizes[KEPT] += buffer.bytes;
            } else if stay.is_none_or(|stay| stay.end <= moment) {
                sizes[OFFLOADED] += buffer.bytes;
            }
        }
        for (latest, returns) in stays.into_values() {
            if let Some(stay) = latest
                && returns
                && stay.end <= moment
                && stay.departure == Departure::Dropped
            {
                by_value.entry(stay.value).or_default()[DROPPED] += stay.bytes;
            }
        }
        let mut holders: Vec<Holder> =
            by_value.into_iter().map(|(value, sizes)| self.holder(value, sizes, moment)).collect();
        holders.sort_by_key(|h| Reverse((h.bytes, h.dropped_bytes + h.offloaded_bytes)));
        holders
    }

    fn holder(&self, value: usize, sizes: [u64; 3], moment: usize) -> Holder {
        let (value, [bytes, offloaded_bytes, dropped_bytes]) = (&self.values[value], sizes);
        let needed_by = value.uses.iter().filter(|used| used.last >= moment).map(|used| {
            let operator = &self.operators[used.operator];
            let site = self.sites[operator.site].clone();
            Need { operator: operator.name.clone(), site, last: used.last }
        });
        Holder {
            bytes,
            dropped_bytes,
            offloaded_bytes,
            role: value.role,
            name: value.name.clone(),
            dtype: value.dtype.clone(),
            shape: value.shape.clone(),
            site: value.site.map(|site| self.sites[site].clone()),
            reason: value.reason.clone(),
            needed_by: needed_by.collect(),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>13} ", Bytes::new(self.bytes))?;
        self.role.map_or(Ok(()), |role| write!(f, " {role:<10} "))?;
        self.name.as_ref().map_or(Ok(()), |name| write!(f, " `{name}`"))?;
        if let (Some(dtype), Some(shape)) = (&self.dtype, &self.shape) {
            write!(f, " {dtype}{shape:?}")?;
        }
        match &self.site {
            Some(site) => write!(f, " from {site}")?,
            None => write!(f, " from an unknown line")?,
        }
        for (bytes, fate) in
            [(self.dropped_bytes, "to be recomputed"), (self.offloaded_bytes, "offloaded")]
        {
            if bytes > 0 {
                write!(f, "; {} {fate}", Bytes::new(bytes))?;
            }
        }
        for need in if f.alternate() { &self.needed_by[..] } else { &[] } {
            write!(f, "\n{:15}needed by {need}", "")?;
        }
        Ok(())
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.site.backward { "backward of " } else { "" };
        write!(f, "{prefix}{} at {}", self.operator, Site { backward: false, ..self.site.clone() })
    }
}
