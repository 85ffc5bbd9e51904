//! When a run saves, and how long it goes on trying before it gives its work up.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use tightrope::{ErrorKind, Result};

use crate::output::Output;

/// The most work that a crash costs, without `--save-every`.
const INTERVAL: Duration = Duration::from_hours(1);

/// The wait between tries of a save that has failed.
const PAUSE: Duration = Duration::from_secs(30);

pub struct Cadence {
    every: Option<NonZeroU64>,
    tried: Instant,
    saved: Instant,
}

impl Cadence {
    pub fn new(every: Option<NonZeroU64>, now: Instant) -> Self {
        Self { every, tried: now, saved: now }
    }

    pub fn is_due(&self, step: u64, now: Instant) -> bool {
        self.every.map_or(now - self.tried >= INTERVAL, |every| step % every == 0)
    }

    pub fn note(&mut self, is_saved: bool, now: Instant) {
        self.tried = now;
        if is_saved {
            self.saved = now;
        }
    }

    /// A final save is worth waiting for as long as the unsaved steps took.
    pub fn pauses(&self, now: Instant) -> Vec<Duration> {
        vec![PAUSE; (now - self.saved).div_duration_f64(PAUSE) as usize]
    }
}

/// Saves, and tries again after each pause for as long as the disk is at fault.
pub fn insist(
    pauses: &[Duration],
    output: Output,
    mut save: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut outcome = save();
    for (at, &pause) in pauses.iter().enumerate() {
        let Some(error) = outcome.as_ref().err().filter(|error| error.kind() == ErrorKind::Io)
        else {
            break;
        };
        output.note(format_args!(
            "warning: {error}; the run's last steps are not saved yet, so it tries again in {} s \
             (try {} of {})",
            pause.as_secs(),
            at + 2,
            pauses.len() + 1,
        ));
        std::thread::sleep(pause);
        outcome = save();
    }
    outcome
}

#[cfg(test)]
mod tests {
    use tightrope::Error;

    use super::*;

    #[test]
    fn saves_are_hourly_unless_steps_are_given_and_a_failure_raises_the_stakes() {
        let start = Instant::now();
        let at = |minutes| start + Duration::from_mins(minutes);
        let mut hourly = Cadence::new(None, start);
        assert_eq!([59, 60].map(|now| hourly.is_due(1, at(now))), [false, true]);
        hourly.note(true, at(60));
        hourly.note(false, at(120));
        assert_eq!([179, 180].map(|now| hourly.is_due(1, at(now))), [false, true]);
        assert_eq!(hourly.pauses(at(150)).iter().sum::<Duration>(), Duration::from_mins(90));

        let counted = Cadence::new(NonZeroU64::new(3), start);
        assert_eq!([2, 3].map(|step| counted.is_due(step, at(999))), [false, true]);
    }

    #[test]
    fn only_a_failure_of_the_disk_is_tried_again() {
        for (kind, failures, expected) in [
            (ErrorKind::Io, 2, (true, 3)),
            (ErrorKind::Io, 9, (false, 4)),
            (ErrorKind::InvalidInput, 2, (false, 1)),
        ] {
            let mut tries = 0;
            let outcome = insist(&[Duration::ZERO; 3], Output { json: false }, || {
                tries += 1;
                if tries > failures { Ok(()) } else { Err(Error::new(kind, "no room")) }
            });
            assert_eq!((outcome.is_ok(), tries), expected);
        }
    }
}
