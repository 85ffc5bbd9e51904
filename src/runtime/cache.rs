//! A bounded cache that forgets what was used longest ago.

use std::hash::Hash;

use rustc_hash::FxHashMap;

pub(super) struct Cache<K, V> {
    entries: FxHashMap<K, Entry<V>>,
    /// The most that the entries may weigh. The newest stays even if it is heavier.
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
        while self.weight > self.capacity && self.entries.len() > 1 {
            let oldest = self.entries.values().map(|entry| entry.used).min();
            self.entries.retain(|_, entry| Some(entry.used) != oldest);
            self.weight = self.entries.values().map(|entry| entry.weight).sum();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forgets_the_least_recently_used() {
        let mut cache = Cache::new(5);
        cache.insert('a', 1, 2);
        cache.insert('b', 2, 2);
        cache.get(&'a');
        cache.insert('c', 3, 2);
        assert_eq!(['a', 'b', 'c'].map(|key| cache.get(&key)), [Some(1), None, Some(3)]);
        cache.insert('d', 4, 9);
        assert_eq!(['a', 'c', 'd'].map(|key| cache.get(&key)), [None, None, Some(4)]);
    }
}
