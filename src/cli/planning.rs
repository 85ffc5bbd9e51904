//! Says that the planner is at work, when that takes long.
//!
//! Any step or read may plan, so a thread watches the device's counters instead of any one call.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tightrope::Device;

use crate::output::Output;
use crate::progress::Intervals;

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// A plan that begins this long after the last sign of planning is part of other work.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Reports on standard error until it is dropped.
pub struct PlanningReports {
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

impl PlanningReports {
    pub fn start(device: &Device, output: Output) -> Self {
        let (device, (stop, stopped)) = (device.clone(), channel());
        let first = Look::at(&device);
        let work = move || watch(first, || Look::at(&device), |line| output.note(line), &stopped);
        // The work can go on without reports.
        let watcher = thread::Builder::new().name("tightrope-progress".into()).spawn(work).ok();
        Self { watcher: watcher.map(|watcher| (stop, watcher)) }
    }
}

impl Drop for PlanningReports {
    fn drop(&mut self) {
        if let Some((stop, watcher)) = self.watcher.take() {
            drop(stop);
            _ = watcher.join();
        }
    }
}

fn watch(first: Look, mut look: impl FnMut() -> Look, note: impl Fn(String), stop: &Receiver<()>) {
    let mut observer = Observer { last: first, spell: None };
    while stop.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout) {
        if let Some(line) = observer.see(look()) {
            note(line);
        }
    }
}

/// A device's counters at one moment.
#[derive(Clone, Copy)]
struct Look {
    time: Instant,
    plans: u64,
    effort: u64,
    submissions: u64,
}

impl Look {
    fn at(device: &Device) -> Self {
        let counters = device.counters();
        Self {
            time: Instant::now(),
            plans: counters.plans,
            effort: counters.planning_effort,
            submissions: counters.submissions,
        }
    }
}

struct Observer {
    last: Look,
    spell: Option<Spell>,
}

/// The plans that are made in a row for one step.
struct Spell {
    before: Look,
    last_active: Instant,
    intervals: Intervals,
}

impl Observer {
    /// The line to print, if one is due and the planner has got further since the last look.
    fn see(&mut self, now: Look) -> Option<String> {
        let last = std::mem::replace(&mut self.last, now);
        let (has_begun, has_advanced) = (now.plans > last.plans, now.effort > last.effort);
        let has_run = now.submissions > last.submissions;
        self.spell.take_if(|spell| {
            has_run || (has_begun && now.time - spell.last_active > LONGEST_PAUSE)
        });
        if !has_begun && !has_advanced {
            return None;
        }
        let spell = self.spell.get_or_insert_with(|| Spell {
            before: last,
            last_active: now.time,
            intervals: Intervals::new(last.time),
        });
        spell.last_active = now.time;
        (has_advanced && spell.intervals.take_turn(now.time)).then(|| {
            let seconds = (now.time - spell.before.time).as_secs();
            format!("planning: {} tiles tried in {seconds} s", now.effort - spell.before.effort)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is half a second: `P` begins a plan and schedules ten tiles, `p` only schedules
    /// them, `R` does as `P` and runs a step, `r` only runs one, and `.` changes no counter.
    fn looks(script: &str) -> Vec<Look> {
        let mut looks = vec![Look { time: Instant::now(), plans: 0, effort: 0, submissions: 0 }];
        for letter in script.chars() {
            let last = looks[looks.len() - 1];
            looks.push(Look {
                time: last.time + Duration::from_millis(500),
                plans: last.plans + u64::from("PR".contains(letter)),
                effort: last.effort + 10 * u64::from("PpR".contains(letter)),
                submissions: last.submissions + u64::from("Rr".contains(letter)),
            });
        }
        looks
    }

    fn lines(script: &str) -> Vec<String> {
        let looks = looks(script);
        let mut observer = Observer { last: looks[0], spell: None };
        looks[1..].iter().filter_map(|&look| observer.see(look)).collect()
    }

    fn line((tiles, seconds): (u64, u64)) -> String {
        format!("planning: {tiles} tiles tried in {seconds} s")
    }

    #[test]
    fn long_planning_is_reported_ever_more_rarely() {
        assert_eq!(lines("..Ppppppppppppppp...."), [(20, 1), (60, 3), (140, 7)].map(line));
    }

    #[test]
    fn quick_plans_and_other_slow_work_are_not() {
        for script in ["P......", "PrPrPrPr", "RRRRRR", "P.....P.....", "rrrrrr"] {
            assert_eq!(lines(script), [""; 0], "{script}");
        }
    }

    #[test]
    fn a_steps_plans_and_their_quiet_passes_count_together() {
        assert_eq!(lines("PP"), [line((20, 1))]);
        assert_eq!(lines("P......p"), [line((20, 4))]);
    }

    #[test]
    fn the_next_step_counts_from_zero() {
        assert_eq!(lines("PprPp....Pp"), [(20, 1); 3].map(line));
    }

    #[test]
    fn the_watcher_reports_until_it_is_told_to_stop() {
        let (looks, (stop, stopped), (lines, printed)) = (looks("Pp"), channel(), channel());
        let (mut later, mut stop) = (looks[1..].iter(), Some(stop));
        let look = || {
            stop.take_if(|_| later.len() == 1);
            *later.next().unwrap()
        };
        watch(looks[0], look, |line| lines.send(line).unwrap(), &stopped);
        assert_eq!(Vec::from_iter(printed.try_iter()), [line((20, 1))]);
    }
}
