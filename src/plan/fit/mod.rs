//! Fit: the search for a fast way to run a program within a budget.
//!
//! It chooses how the widest products are laid out, and which values stay on the device. For each
//! choice, [`search`] tries a few piece sizes. Arithmetic rules most candidates out before they are tried.

mod assign;
mod candidate;
mod effort;
mod evict;
mod ladder;
mod layout;
mod overlap;
mod residency;
mod search;
mod timeline;

use std::rc::Rc;

use candidate::Tier;
use effort::Effort;
pub(super) use layout::Layout;
use residency::{keep_resident, resident_bytes, streamed_bytes};
use search::{Goal, Search};
pub(super) use timeline::{Run, SlotId};

use super::Observer;
use super::lower::Program;
use super::tile::strip;
use crate::Result;
use crate::graph::Profile;

/// The shares of the room, in quarters, that are tried for values that stay between steps.
const RESIDENT_QUARTERS: [u64; 3] = [0, 2, 3];

/// How many axes strips are tried along.
const STRIP_AXES: usize = 2;

const NEGLIGIBLE_PRECISIONS: u64 = 16;

/// The fastest layout found that takes at most `room` bytes, or else the smallest.
///
/// `by_columns` gives the program with its widest products stored by columns, if it has any.
pub(super) fn fit(
    by_rows: Program,
    by_columns: impl FnOnce() -> Option<Program>,
    profile: &Profile,
    room: u64,
    observer: &dyn Observer,
) -> Result<Layout> {
    let mut fitter = Fitter {
        by_rows: Search::new(by_rows, profile, observer),
        by_columns: None,
        by_strips: None,
        observer,
        profile,
        room,
        effort: Effort::new(observer),
    };
    let tier = profile.tier.map(|costs| Tier { costs, bytes: profile.tier_bytes });
    let mut goal = Goal { tier, best: None };
    if !profile.optimize {
        let resident = fitter.by_rows.program.clone();
        return fitter.by_rows.unlimited(&resident, tier, &fitter.effort);
    }
    fitter.try_resident(&mut goal)?;
    if tier.is_some() && !goal.is_met() {
        fitter.by_columns = by_columns().map(|program| Search::new(program, profile, observer));
        fitter.try_streaming(&mut goal)?;
    }
    goal.best.map_or_else(|| fitter.smallest(tier), Ok)
}

struct Fitter<'a> {
    by_rows: Search<'a>,
    by_columns: Option<Search<'a>>,
    /// They are made when they are first needed.
    by_strips: Option<Vec<Search<'a>>>,
    observer: &'a dyn Observer,
    profile: &'a Profile,
    room: u64,
    effort: Effort<'a>,
}

impl Fitter<'_> {
    fn try_resident(&mut self, goal: &mut Goal) -> Result<()> {
        let program = self.by_rows.program.clone();
        self.by_rows.improve(&program, self.room, goal, &self.effort)?;
        if goal.is_pressed() && resident_bytes(&program, &self.profile.limits) < self.room {
            self.find_strips();
        }
        for search in self.by_strips.iter_mut().flatten() {
            if goal.is_pressed() && !self.effort.is_exhausted() {
                search.improve(&search.program.clone(), self.room, goal, &self.effort)?;
            }
        }
        Ok(())
    }

    fn find_strips(&mut self) {
        let (program, profile, observer) = (&self.by_rows.program, self.profile, self.observer);
        self.by_strips.get_or_insert_with(|| {
            let programs = (0..STRIP_AXES).map_while(|n| strip(program, n, &profile.limits));
            let programs = programs.inspect(|program| observer.after("strip", program));
            programs.map(|program| Search::new(program, profile, observer)).collect()
        });
    }

    /// The smallest layout in which all that outlives the step is streamed, or else resident.
    fn smallest_with(&mut self, tier: Option<Tier>) -> Result<Layout> {
        let (limits, observer) = (&self.profile.limits, self.observer);
        let precision = resident_bytes(&self.by_rows.program, limits) / 256;
        let placed = |search: &Search| match tier {
            Some(_) => Rc::new(keep_resident(&search.program, limits, 0)),
            None => search.program.clone(),
        };
        let (program, effort) = (placed(&self.by_rows), Effort::new(observer));
        let mut best = self.by_rows.unlimited(&program, tier, &effort)?;
        best = self.by_rows.smallest(&program, tier, best, precision, &effort)?;
        if best.arena.bytes() > NEGLIGIBLE_PRECISIONS * precision {
            self.find_strips();
            for search in self.by_strips.iter_mut().flatten() {
                best = search.smallest(
                    &placed(search),
                    tier,
                    best,
                    precision,
                    &Effort::new(observer),
                )?;
            }
        }
        Ok(best)
    }

    fn try_streaming(&mut self, goal: &mut Goal) -> Result<()> {
        let (limits, room) = (&self.profile.limits, self.room);
        for search in self.by_columns.iter_mut().chain([&mut self.by_rows]) {
            let mut tried = vec![resident_bytes(&search.program, limits)];
            for quarters in RESIDENT_QUARTERS {
                let share = (room / 4 * quarters).max(room / 64);
                let streaming = Rc::new(keep_resident(&search.program, limits, share));
                let resident = resident_bytes(&streaming, limits);
                if !tried.contains(&resident) {
                    tried.push(resident);
                    search.improve(&streaming, room, goal, &self.effort)?;
                }
            }
        }
        Ok(())
    }

    /// The smallest layout, which does not depend on the room.
    fn smallest(mut self, tier: Option<Tier>) -> Result<Layout> {
        let (resident, limits) = (self.by_rows.program.clone(), &self.profile.limits);
        let Some(tier) = tier else { return self.smallest_with(None) };
        let streaming = Rc::new(keep_resident(&resident, limits, 0));
        let mut wanted = streamed_bytes(&streaming);
        if wanted <= tier.bytes {
            let layout = self.smallest_with(Some(tier))?;
            wanted = layout.tier_bytes();
            if wanted <= tier.bytes {
                return Ok(layout);
            }
        }
        let layout = self.smallest_with(None)?;
        if layout.bytes(limits) > self.room {
            wanted = self.tier_bytes_without_cap(tier)?.unwrap_or(wanted);
        }
        Ok(Layout { wanted_tier_bytes: Some(wanted), ..layout })
    }

    /// How large a tier would serve this room, for a refusal to say.
    fn tier_bytes_without_cap(&mut self, tier: Tier) -> Result<Option<u64>> {
        let mut goal = Goal { tier: Some(Tier { bytes: u64::MAX, ..tier }), best: None };
        self.try_resident(&mut goal)?;
        self.try_streaming(&mut goal)?;
        Ok(goal.best.map(|best| best.tier_bytes()))
    }
}
