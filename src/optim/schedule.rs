//! Learning-rate schedules.

use std::f64::consts::PI;

use super::checked;

/// A factor on every learning rate, as a function of the number of updates made so far.
///
/// The shapes are those of `transformers`, so a warm-up's first update has rate zero.
///
/// ```
/// use tightrope::optim::Schedule;
///
/// let schedule = Schedule::cosine(110).warmup(10);
/// assert_eq!([5, 10, 110].map(|step| schedule.factor(step)), [0.5, 1.0, 0.0]);
/// ```
// Not `Copy`, so that a schedule can one day hold a list.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Schedule {
    decay: Decay,
    warmup: u64,
    total: u64,
    floor: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Decay {
    #[default]
    None,
    Linear,
    Cosine,
}

impl Schedule {
    /// Stays at 1.
    pub fn constant() -> Self {
        Self::default()
    }

    /// Falls in a straight line, to the floor after `total` updates.
    pub fn linear(total: u64) -> Self {
        Self { decay: Decay::Linear, total, ..Self::default() }
    }

    /// Falls along half a cosine wave, to the floor after `total` updates.
    pub fn cosine(total: u64) -> Self {
        Self { decay: Decay::Cosine, total, ..Self::default() }
    }

    /// First rises from 0 to 1 over this many updates, which count toward the total.
    pub fn warmup(self, warmup: u64) -> Self {
        Self { warmup, ..self }
    }

    /// The factor at which the decay ends and stays. The default is 0.
    ///
    /// # Panics
    /// Unless it is finite and at least zero.
    #[track_caller]
    pub fn floor(self, floor: f64) -> Self {
        Self { floor: checked("floor", floor), ..self }
    }

    /// The factor of the update that follows `step` others.
    pub fn factor(&self, step: u64) -> f64 {
        if step < self.warmup {
            return step as f64 / self.warmup as f64;
        }
        let length = self.total.saturating_sub(self.warmup).max(1);
        let progress = ((step - self.warmup) as f64 / length as f64).min(1.0);
        let height = match self.decay {
            Decay::None => return 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => f64::midpoint(1.0, (PI * progress).cos()),
        };
        self.floor + (1.0 - self.floor) * height
    }
}
