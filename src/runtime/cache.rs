//! A bounded cache that forgets what was used longest ago.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// A loop may take turns among a few large entries, as among the plans that accumulate gradients,
/// apply them and evaluate. Forgetting one of those would miss every time.
const ALWAYS_KEPT: usize = 4;

pub(super) struct Cache<K, V> {
    entries: FxHashMap<K, Entry<V>>,
    /// The most that the entries may weigh. The newest few stay even if they are heavier.
    capacity: usize,
    weight: usize,
    clock: u64,
}

struct Entry<V> {
    value: V,
    weight: usize,
    used: u64,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: FxHashMap::default(), capacity, weight: 0, clock: 0 }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        let entry = self.entries.get_mut(key)?;
        self.clock += 1;
        entry.used = self.clock;
        Some(entry.value.clone())
    }

    pub fn insert(&mut self, key: K, value: V, weight: usize) {
        self.clock += 1;
        let replaced = self.entries.insert(key, Entry { value, weight, used: self.clock });
        self.weight = self.weight + weight - replaced.map_or(0, |entry| entry.weight);
        while self.weight > self.capacity && self.entries.len() > ALWAYS_KEPT {
            let oldest = self.entries.values().map(|entry| entry.used).min();
            self.entries.retain(|_, entry| Some(entry.used) != oldest);
            self.weight = self.entries.values().map(|entry| entry.weight).sum();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(cache: &Cache<u8, ()>) -> Vec<u8> {
        (0..10).filter(|key| cache.entries.contains_key(key)).collect()
    }

    #[test]
    fn forgets_the_least_recently_used() {
        let mut cache = Cache::new(11);
        (0..5).for_each(|key| cache.insert(key, (), 2));
        cache.get(&0);
        cache.insert(5, (), 2);
        assert_eq!(kept(&cache), [0, 2, 3, 4, 5]);
    }

    #[test]
    fn keeps_the_newest_few_however_heavy() {
        let mut cache = Cache::new(11);
        (0..6).for_each(|key| cache.insert(key, (), 100));
        assert_eq!(kept(&cache), [2, 3, 4, 5]);
    }
}
