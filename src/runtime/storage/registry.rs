//! The values that have been on a device or in its tier, so that any can be listed or moved.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::value::{Place, Value};
use crate::lock;

#[derive(Default)]
pub(in crate::runtime) struct Registry(Mutex<Vec<Entry>>);

struct Entry {
    value: Weak<Value>,
    place: Place,
}

impl Entry {
    /// The value, or else a guarantee that its memory is free: another thread may be half way
    /// through dropping it.
    fn settle(&self) -> Option<Arc<Value>> {
        self.value.upgrade().or_else(|| {
            self.place.vacate();
            None
        })
    }
}

impl Registry {
    pub fn add(&self, value: &Arc<Value>) {
        if value.is_registered.swap(true, Relaxed) {
            return;
        }
        let mut entries = lock(&self.0);
        if entries.len() == entries.capacity() {
            entries.retain(|entry| entry.settle().is_some());
            let live = entries.len();
            entries.reserve(live);
        }
        entries.push(Entry { value: Arc::downgrade(value), place: value.place.clone() });
    }

    /// All that hold memory, for a run. None dies until the caller drops them.
    pub fn pin_all(&self) -> Vec<Arc<Value>> {
        lock(&self.0).iter().filter_map(Entry::settle).collect()
    }

    /// Shows each to a report, which may be on any thread.
    pub fn visit(&self, mut visitor: impl FnMut(&Value)) {
        for entry in lock(&self.0).iter() {
            entry.value.upgrade().inspect(|value| visitor(value));
        }
    }

    /// Calls `count` while no report is keeping alive a value that its owner has dropped.
    pub fn between_visits<T>(&self, count: impl FnOnce() -> T) -> T {
        let _entries = lock(&self.0);
        count()
    }
}
