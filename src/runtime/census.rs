//! Counts the lazy graph by source line. Nodes are listed only while someone asks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::Node;
use super::value::{push_weak, upgrade_all};
use crate::lock;
use crate::trace::Site;

#[derive(Default)]
pub(super) struct NodeList {
    censuses: AtomicUsize,
    nodes: Mutex<Vec<Weak<Node>>>,
}

pub(super) struct Census<'a>(&'a NodeList);

impl NodeList {
    pub fn add(&self, node: &Arc<Node>) {
        if self.censuses.load(Relaxed) > 0 {
            push_weak(&self.nodes, node);
        }
    }

    pub fn start_census(&self) -> Census<'_> {
        self.censuses.fetch_add(1, Relaxed);
        Census(self)
    }
}

impl Census<'_> {
    /// How many of each line's listed nodes still exist.
    pub fn by_line(&self) -> BTreeMap<Site, usize> {
        let mut lines = BTreeMap::new();
        for node in upgrade_all(&self.0.nodes) {
            *lines.entry(node.origin.site().without_scope()).or_default() += 1;
        }
        lines
    }
}

impl Drop for Census<'_> {
    fn drop(&mut self) {
        let mut nodes = lock(&self.0.nodes);
        if self.0.censuses.fetch_sub(1, Relaxed) == 1 {
            *nodes = Vec::new();
        }
    }
}
