//! The order in which an epoch takes the windows.
//!
//! A shuffle is a keyed permutation that is worked out for one position at a time. It takes no
//! memory, and a resumed run starts anywhere in it. Saved runs depend on it staying as it is.

const ROUNDS: u64 = 8;

#[derive(Clone, Copy)]
pub enum Order {
    AsWritten,
    Shuffled { seed: u64 },
}

impl Order {
    /// Which of `windows` comes at `position` of an epoch.
    pub fn window(self, windows: u64, epoch: u64, position: u64) -> u64 {
        let Self::Shuffled { seed } = self else { return position };
        // A Feistel network permutes a power of four. Repeating it until the result is in range
        // permutes any smaller count.
        let half_bits = (windows.max(16) - 1).ilog2() / 2 + 1;
        let (key, mask) = (mix(mix(seed) ^ epoch), (1 << half_bits) - 1);
        let mut window = position;
        loop {
            let (mut left, mut right) = (window >> half_bits, window & mask);
            for round in 0..ROUNDS {
                (left, right) = (right, left ^ (mix(mix(key ^ round) ^ right) & mask));
            }
            window = left << half_bits | right;
            if window < windows {
                return window;
            }
        }
    }
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let mut z = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(seed: u64, windows: u64, epoch: u64) -> Vec<u64> {
        (0..windows).map(|at| Order::Shuffled { seed }.window(windows, epoch, at)).collect()
    }

    #[test]
    fn an_epoch_takes_each_window_once() {
        for windows in (1..70).chain([1023, 1024, 1025]) {
            let mut taken = epoch(windows, windows, 0);
            taken.sort_unstable();
            assert!(taken.into_iter().eq(0..windows));
        }
    }

    #[test]
    fn any_window_is_as_likely_to_come_first() {
        let mut counts = [0; 10];
        (0..5000).for_each(|number| counts[epoch(0, 10, number)[0] as usize] += 1);
        assert!(counts.iter().all(|count| (420..580).contains(count)), "{counts:?}");
    }

    #[test]
    fn saved_runs_keep_their_order() {
        assert_eq!(epoch(7, 8, 1), [0, 7, 3, 4, 6, 2, 5, 1]);
    }
}
