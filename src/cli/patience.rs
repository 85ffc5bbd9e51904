//! When a download counts as stalled.

use std::time::{Duration, Instant};

/// How long nothing may come, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const DEFAULT_SECONDS: u32 = 60;

/// A Xet transfer fetches four or more blocks of up to 64 MiB at once, and counts only whole ones. By
/// default this lets it be as slow as 0.2 MiB a second.
const BLOCKS_FACTOR: u32 = 20;

pub struct Patience {
    for_bytes: Duration,
    comes_in_blocks: bool,
    received: u64,
    since: Instant,
}

impl Patience {
    pub fn from_environment() -> Self {
        let given =
            std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        Self::new(given.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_SECONDS), Instant::now())
    }

    fn new(seconds: u32, now: Instant) -> Self {
        let for_bytes = Duration::from_secs(seconds.into());
        Self { for_bytes, comes_in_blocks: false, received: 0, since: now }
    }

    pub fn limit(&self) -> Duration {
        self.for_bytes * if self.comes_in_blocks { BLOCKS_FACTOR } else { 1 }
    }

    pub fn left(&self, now: Instant) -> Duration {
        self.limit().saturating_sub(now - self.since)
    }

    pub fn renew(&mut self, now: Instant) {
        self.since = now;
    }

    pub fn expect_blocks(&mut self) {
        self.comes_in_blocks = true;
    }

    /// A Xet transfer reports its count ten times a second, whether or not that has changed.
    pub fn count(&mut self, received: u64, now: Instant) {
        if std::mem::replace(&mut self.received, received) != received {
            self.renew(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_count_renews_it_and_blocks_get_longer() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut patience = Patience::new(60, start);
        for (received, now, left) in [(0, 10, 50), (5, 20, 60), (5, 50, 30), (5, 90, 0)] {
            patience.count(received, at(now));
            assert_eq!(patience.left(at(now)).as_secs(), left);
        }
        patience.expect_blocks();
        assert_eq!([620, 1220].map(|now| patience.left(at(now)).as_secs()), [600, 0]);
    }
}
