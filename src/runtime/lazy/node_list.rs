//! Counts the lazy graph by source line. Nodes are listed only while someone asks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::lock;
use crate::runtime::Node;
use crate::runtime::storage::value::{push_weak, upgrade_all};
use crate::trace::Site;

#[derive(Default)]
pub(in crate::runtime) struct NodeList {
    watchers: AtomicUsize,
    nodes: Mutex<Vec<Weak<Node>>>,
}

pub(in crate::runtime) struct Watch<'a>(&'a NodeList);

impl NodeList {
    pub fn add(&self, node: &Arc<Node>) {
        if self.watchers.load(Relaxed) > 0 {
            push_weak(&self.nodes, node);
        }
    }

    pub fn watch(&self) -> Watch<'_> {
        self.watchers.fetch_add(1, Relaxed);
        Watch(self)
    }
}

impl Watch<'_> {
    /// How many of each line's listed nodes still exist.
    pub fn by_line(&self) -> BTreeMap<Site, usize> {
        let mut lines = BTreeMap::new();
        for node in upgrade_all(&self.0.nodes) {
            *lines.entry(node.origin.site().without_scope()).or_default() += 1;
        }
        lines
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut nodes = lock(&self.0.nodes);
        if self.0.watchers.fetch_sub(1, Relaxed) == 1 {
            *nodes = Vec::new();
        }
    }
}
