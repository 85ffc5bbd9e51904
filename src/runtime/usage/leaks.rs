//! Finds the lines whose values pile up.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::snapshot::counted;
use crate::runtime::{Device, Growth};
use crate::trace::Site;

/// A line is reported once it has gained a value this many times in a row. A healthy loop gains
/// twice at most: when it loads its state, and when it first holds the last step's result.
const SUSPICIOUS_STREAK: usize = 3;
/// It takes this many new highs if there are pauses between them, or if its values only get
/// larger, which shuffled lengths also do for a while.
const SUSPICIOUS_CLIMB: usize = 8;

/// Finds the lines whose memory grows step after step. See [`Device::watch_leaks`].
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let mut watch = device.watch_leaks();
/// for _ in 0..5 {
///     let batch = Tensor::randn(&device, [1024]).eval()?;
///     assert_eq!(watch.check(), []);
/// }
/// # Ok::<(), tightrope::Error>(())
/// ```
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
        let watch = self.shared.node_list.watch();
        work();
        let (before, nodes, nodes_by_line) =
            (self.snapshot(), self.counters().nodes, watch.by_line());
        work();
        let lines = self.snapshot().growth_since(&before);
        let lines: Vec<String> = lines.iter().map(Growth::to_string).collect();
        assert!(lines.is_empty(), "the closure leaks:\n{}", lines.join("\n"));
        let added = self.counters().nodes.saturating_sub(nodes);
        let growth = watch.by_line().into_iter().filter_map(|(site, count)| {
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
