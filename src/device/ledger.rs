//! The count of what a backend really allocates. It knows nothing of plans, so it can check them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Bytes, Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Ledger {
    budget: AtomicU64,
    reserved: AtomicU64,
    peak: AtomicU64,
}

impl Ledger {
    /// A ledger without a budget: the default one is known only once the device is open.
    pub fn new() -> Arc<Self> {
        Arc::new(Self { budget: u64::MAX.into(), reserved: 0.into(), peak: 0.into() })
    }

    pub fn set_budget(&self, bytes: u64) {
        self.budget.store(bytes, Relaxed);
    }

    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    pub fn reserved(&self) -> u64 {
        self.reserved.load(Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.reserved(), Relaxed);
    }

    /// Books an allocation before it is made. This is what makes the budget hard.
    pub fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge> {
        let budget = self.budget();
        let within = |reserved: u64| reserved.checked_add(bytes).filter(|&total| total <= budget);
        let before = self.reserved.fetch_update(Relaxed, Relaxed, within).map_err(|reserved| {
            let [bytes, reserved, budget] = [bytes, reserved, budget].map(Bytes::new);
            let message =
                format!("{bytes} more, with {reserved} in use, is over the budget of {budget}");
            Error::new(ErrorKind::OverBudget, message)
        })?;
        Ok(Charge { ledger: self.clone(), bytes, total: before + bytes })
    }
}

/// Bytes that stay on the ledger until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    ledger: Arc<Ledger>,
    bytes: u64,
    /// What was reserved with it.
    total: u64,
}

impl Charge {
    /// Counts toward the peak, now that the memory exists.
    pub fn granted(self) -> Self {
        self.ledger.peak.fetch_max(self.total, Relaxed);
        self
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.ledger.reserved.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_the_byte_after_the_budget() {
        let ledger = Ledger::new();
        ledger.set_budget(100);
        let first = ledger.charge(60).unwrap();
        assert_eq!(ledger.charge(41).unwrap_err().kind(), ErrorKind::OverBudget);
        drop((ledger.charge(40).unwrap().granted(), first));
        assert_eq!((ledger.reserved(), ledger.peak()), (0, 100));
    }
}
