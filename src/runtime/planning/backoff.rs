//! Lowers the budget when the driver has less memory than the budget promised.
//!
//! A run allocates and compiles all that it needs before it changes anything, so it can be planned
//! again. Only what the driver takes for itself at a launch can run out later.

use std::io::Write;

use crate::runtime::Device;
use crate::{Bytes, Error, ErrorKind, Result};

/// The search for a budget at which one run works. If none does, the budget stays as it was.
pub(in crate::runtime) struct Backoff<'a> {
    device: &'a Device,
    /// The budget to go back to.
    from: u64,
    /// The least that the driver has refused to let the device hold in all, and its error.
    shortage: Option<(u64, Error)>,
    has_succeeded: bool,
}

impl<'a> Backoff<'a> {
    pub fn new(device: &'a Device) -> Self {
        Self { device, from: device.budget(), shortage: None, has_succeeded: false }
    }

    /// The driver would not let the device hold `demand` bytes. Giving up an eighth takes few
    /// attempts, and leaves the driver some memory for its own needs.
    fn budget_below(&self, demand: u64) -> u64 {
        let planned = demand - self.device.shared.description.staging_bytes;
        self.device.budget().min(demand - planned.div_ceil(8))
    }

    /// Lowers the budget for another attempt, unless that has stopped lowering the demand.
    pub fn lower(&mut self, demand: u64, error: Error) -> Result<()> {
        if self.shortage.as_ref().is_some_and(|&(least, _)| least <= demand) {
            return Err(error);
        }
        self.device.shared.ledger.set_budget(self.budget_below(demand));
        self.shortage = Some((demand, error));
        Ok(())
    }

    /// For a shortage after the first update. Under the same budget, the reloaded model would meet it
    /// again. The error is not `OutOfMemory`, which says that nothing was changed.
    pub fn lower_for_next_run(&mut self, demand: u64, cause: &Error) -> Error {
        self.from = self.budget_below(demand);
        let message = format!(
            "{} ran out of memory after the step's first update, so tightrope lowered its budget; \
             load the model and the optimizer from their last save, and repeat the step ({cause})",
            self.device
        );
        Error::new(ErrorKind::Device, message)
    }

    /// A lowered budget is only an estimate. If `error` refuses a step, this raises the budget to
    /// what the step needs, unless the user or the driver has ruled that out.
    pub fn raise(&mut self, error: Error) -> Result<()> {
        let shared = &self.device.shared;
        let Some(needed) = error.fits_in_bytes() else { return Err(error) };
        let budget = needed.min(shared.initial_budget);
        let is_possible = self.shortage.as_ref().is_none_or(|&(demand, _)| budget < demand);
        if is_possible && budget > self.device.budget() {
            shared.ledger.set_budget(budget);
            return Ok(());
        }
        let Some((demand, cause)) = self.shortage.take() else { return Err(error) };
        let [demand, budget, needed] = [demand, shared.initial_budget, needed].map(Bytes::new);
        let message = format!(
            "{} ran out of memory before {demand}, although its budget is {budget}, and the step \
             needs {needed}; stop other programs that use the device, or make the step smaller \
             ({cause})",
            self.device
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// Keeps the budget at which the run worked, so that later steps repeat its plan.
    pub fn succeed(mut self) {
        self.has_succeeded = true;
        let (from, to) = (self.from, self.device.budget());
        if let Some((demand, _)) = self.shortage.take().filter(|_| to < from) {
            let [demand, from, to] = [demand, from, to].map(Bytes::new);
            let warning = format!(
                "warning: {} ran out of memory before {demand}, so tightrope lowered its budget \
                 from {from} to {to} and planned again",
                self.device
            );
            // The sweep of faults would print this thousands of times.
            if !cfg!(test) {
                _ = writeln!(std::io::stderr(), "{warning}");
            }
        }
    }
}

impl Drop for Backoff<'_> {
    fn drop(&mut self) {
        if !self.has_succeeded {
            // The run may have taken memory under a raised budget.
            let ledger = &self.device.shared.ledger;
            ledger.set_budget(self.from.max(ledger.reserved()));
        }
    }
}
