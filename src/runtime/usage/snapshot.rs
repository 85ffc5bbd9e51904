//! The values that are alive between steps, and how they have grown.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use crate::runtime::{Device, Value};
use crate::trace::{Role, Site};
use crate::{Bytes, DType};

/// Every value that takes memory at one moment. It keeps none of them alive, and prints as a list.
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::randn(&device, [1024]).eval()?;
/// assert_eq!(device.snapshot().values().len(), 1);
/// println!("{}", device.snapshot());
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Snapshot {
    values: Vec<LiveValue>,
}

/// A value in a [`Snapshot`].
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let doubled = Tensor::randn(&device, [1024]).eval()? * 2.0;
/// let value = device.snapshot().values()[0].clone();
/// assert_eq!((value.bytes, value.handles, value.recipes), (4096, 0, 1));
/// # Ok::<(), tightrope::Error>(())
/// ```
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
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let before = device.snapshot();
/// let x = Tensor::randn(&device, [1024]).eval()?;
/// assert_eq!(device.snapshot().growth_since(&before)[0].added_bytes, 4096);
/// # Ok::<(), tightrope::Error>(())
/// ```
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

    pub(in crate::runtime) fn by_line(&self) -> BTreeMap<Site, Growth> {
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

impl Device {
    /// Lists the values that are on the device or offloaded. It never waits.
    pub fn snapshot(&self) -> Snapshot {
        let mut values = Vec::new();
        self.shared.values.visit(|value| values.extend(LiveValue::of(value)));
        values.sort_by_key(|value| Reverse(value.bytes));
        Snapshot { values }
    }
}

pub(in crate::runtime) fn counted(count: usize, noun: &str) -> String {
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
