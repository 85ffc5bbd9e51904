//! The values that are alive between steps, and the lines whose values pile up.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::{Device, Value};
use crate::trace::{Role, Site};
use crate::{Bytes, DType};

/// A line is reported once it has gained a value this many times in a row. A healthy loop gains
/// twice at most: when it loads its state, and when it first holds the last step's result.
const SUSPICIOUS_STREAK: usize = 3;
/// It takes this many new highs if there are pauses between them, or if its values only get
/// larger, which shuffled lengths also do for a while.
const SUSPICIOUS_CLIMB: usize = 8;

/// Every value that takes memory at one moment. It keeps none of them alive, and prints as a list.
#[derive(Clone, Debug)]
pub struct Snapshot {
    values: Vec<LiveValue>,
}

/// A value in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveValue {
    /// The size of its elements.
    pub bytes: u64,
    /// Whether it is in the offload tier rather than on the device.
    pub is_offloaded: bool,
    /// What it is for.
    pub role: Role,
    /// The name of its parameter.
    pub name: Option<String>,
    /// The type of its elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The line that made it.
    pub site: Site,
    /// How many tensors are this value. A parameter has one.
    pub handles: usize,
    /// How many tensors are made directly from it. [`Tensor::eval`](crate::Tensor::eval) gives a
    /// tensor without such ties.
    pub recipes: usize,
}

/// How much more one line's values take than they did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Growth {
    /// The line, in all of its scopes.
    pub site: Site,
    /// The bytes that it gained.
    pub added_bytes: u64,
    /// The bytes of its values now, on the device or offloaded.
    pub bytes: u64,
    /// How many values it has now.
    pub values: usize,
    /// How many of those are held only by tensors that are made from them.
    pub held_by_recipes: usize,
}

/// Finds the lines whose memory grows step after step. See [`Device::watch_leaks`].
#[derive(Debug)]
pub struct LeakWatch {
    device: Device,
    histories: BTreeMap<Site, History>,
}

/// What a watch remembers of one line.
#[derive(Debug, Default)]
struct History {
    most_bytes: u64,
    most_values: usize,
    last_bytes: u64,
    /// How many checks in a row have raised `most_values`.
    streak: usize,
    /// How many checks have raised either since the line last shrank, and its bytes before them.
    climb: usize,
    from_bytes: u64,
}

impl History {
    /// Takes in one more check, and tells whether the line looks like a leak.
    fn is_suspicious_after(&mut self, bytes: u64, values: usize) -> bool {
        let gains_value = values > self.most_values;
        let is_high = gains_value || bytes > self.most_bytes;
        if !is_high && bytes < self.last_bytes {
            self.climb = 0;
        }
        if self.climb == 0 {
            self.from_bytes = self.last_bytes;
        }
        self.streak = if gains_value { self.streak + 1 } else { 0 };
        self.climb += usize::from(is_high);
        self.most_bytes = self.most_bytes.max(bytes);
        self.most_values = self.most_values.max(values);
        self.last_bytes = bytes;
        is_high && (self.streak >= SUSPICIOUS_STREAK || self.climb >= SUSPICIOUS_CLIMB)
    }
}

impl LiveValue {
    fn of(value: &Value) -> Option<Self> {
        let (nodes, is_offloaded) = (value.nodes(), value.resident_bytes() == 0);
        (!is_offloaded || value.offloaded_bytes() > 0).then(|| Self {
            bytes: value.bytes(),
            is_offloaded,
            role: value.label.role,
            name: value.name().map(str::to_owned),
            dtype: value.dtype,
            shape: value.shape.clone(),
            site: value.label.origin.site(),
            handles: nodes.iter().map(|node| node.handles.load(Relaxed)).sum(),
            recipes: nodes.iter().map(|node| node.users.load(Relaxed)).sum(),
        })
    }
}

impl Snapshot {
    /// The values, largest first.
    pub fn values(&self) -> &[LiveValue] {
        &self.values
    }

    /// The lines whose values take more than they did in `earlier`, largest growth first.
    pub fn growth_since(&self, earlier: &Self) -> Vec<Growth> {
        let before = earlier.by_line();
        let mut lines: Vec<Growth> = self.by_line().into_values().collect();
        for line in &mut lines {
            let had = before.get(&line.site).map_or(0, |line| line.bytes);
            line.added_bytes = line.bytes.saturating_sub(had);
        }
        lines.retain(|line| line.added_bytes > 0);
        lines.sort_by_key(|line| Reverse(line.added_bytes));
        lines
    }

    fn by_line(&self) -> BTreeMap<Site, Growth> {
        let mut lines = BTreeMap::new();
        for value in &self.values {
            let line =
                lines.entry(value.site.clone().without_scope()).or_insert_with_key(|site| Growth {
                    site: site.clone(),
                    added_bytes: 0,
                    bytes: 0,
                    values: 0,
                    held_by_recipes: 0,
                });
            line.bytes += value.bytes;
            line.values += 1;
            line.held_by_recipes += usize::from(value.handles == 0);
        }
        lines
    }
}

impl LeakWatch {
    /// Call this at one place in the loop, once a step. It returns the lines that have just grown,
    /// largest growth first, if they have gained a value at each of the last three calls, or have
    /// reached eight new highs without shrinking in between.
    pub fn check(&mut self) -> Vec<Growth> {
        let mut lines = self.device.snapshot().by_line();
        for site in lines.keys() {
            self.histories.entry(site.clone()).or_default();
        }
        let mut leaks = Vec::new();
        for (site, history) in &mut self.histories {
            let line = lines.remove(site);
            let (bytes, values) = line.as_ref().map_or((0, 0), |line| (line.bytes, line.values));
            if history.is_suspicious_after(bytes, values) {
                let added_bytes = bytes.saturating_sub(history.from_bytes);
                leaks.extend(line.map(|line| Growth { added_bytes, ..line }));
            }
        }
        leaks.sort_by_key(|line| Reverse(line.added_bytes));
        leaks
    }
}

impl Device {
    /// Lists the values that are on the device or offloaded. It never waits.
    pub fn snapshot(&self) -> Snapshot {
        let mut values = Vec::new();
        self.shared.values.visit(|value| values.extend(LiveValue::of(value)));
        values.sort_by_key(|value| Reverse(value.bytes));
        Snapshot { values }
    }

    /// Starts a watch for leaks. It costs nothing between its checks.
    ///
    /// ```
    /// use tightrope::{Device, Tensor};
    ///
    /// let device = Device::cpu();
    /// let (mut watch, mut history, mut leaks) = (device.watch_leaks(), Vec::new(), Vec::new());
    /// for _ in 0..3 {
    ///     history.push(Tensor::randn(&device, [1024]).eval()?);
    ///     leaks = watch.check();
    /// }
    /// assert_eq!(leaks[0].bytes, 3 * 4096);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    pub fn watch_leaks(&self) -> LeakWatch {
        LeakWatch { device: self.clone(), histories: BTreeMap::new() }
    }

    /// For tests: calls `work` twice, and panics if the second call leaves more values or more
    /// graph behind. The first may load weights and make an optimizer's state.
    #[track_caller]
    pub fn assert_no_leaks(&self, mut work: impl FnMut()) {
        let census = self.shared.node_list.start_census();
        work();
        let (before, nodes, nodes_by_line) =
            (self.snapshot(), self.counters().nodes, census.by_line());
        work();
        let lines = self.snapshot().growth_since(&before);
        let lines: Vec<String> = lines.iter().map(Growth::to_string).collect();
        assert!(lines.is_empty(), "the closure leaks:\n{}", lines.join("\n"));
        let added = self.counters().nodes.saturating_sub(nodes);
        let growth = census.by_line().into_iter().filter_map(|(site, count)| {
            let added = count.saturating_sub(nodes_by_line.get(&site).copied().unwrap_or(0));
            (added > 0).then(|| format!("\n{site} grew by {}", counted(added, "operator")))
        });
        assert!(
            added == 0,
            "the closure leaks {} of lazy tensors that it keeps; `eval` those:{}",
            counted(added as usize, "operator"),
            growth.collect::<String>()
        );
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = Bytes::new(self.values.iter().map(|value| value.bytes).sum());
        write!(f, "{bytes} in {}", counted(self.values.len(), "value"))?;
        self.values.iter().try_for_each(|value| write!(f, "\n{value}"))
    }
}

impl fmt::Display for LiveValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { role, dtype, shape, site, .. } = self;
        write!(f, "{:>13}  {role:<10} ", Bytes::new(self.bytes))?;
        self.name.as_ref().map_or(Ok(()), |name| write!(f, " `{name}`"))?;
        let [handles, recipes] = [counted(self.handles, "handle"), counted(self.recipes, "recipe")];
        let place = if self.is_offloaded { "; offloaded" } else { "" };
        write!(f, " {dtype}{shape:?} from {site}; {handles}, {recipes}{place}")
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [added, bytes] = [self.added_bytes, self.bytes].map(Bytes::new);
        write!(f, "{} grew by {added} to {bytes} in {}", self.site, counted(self.values, "value"))?;
        match self.held_by_recipes {
            0 => Ok(()),
            count => write!(f, ", {count} held only by tensors made from them; `eval` those"),
        }
    }
}
