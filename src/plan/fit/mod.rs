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
use crate::Result;
use crate::graph::Profile;

/// The shares of the room, in quarters, that are tried for values that stay between steps.
const RESIDENT_QUARTERS: [u64; 3] = [0, 2, 3];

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
    goal.best.map_or_else(|| fitter.smallest(tier, observer), Ok)
}

struct Fitter<'a> {
    by_rows: Search<'a>,
    by_columns: Option<Search<'a>>,
    profile: &'a Profile,
    room: u64,
    effort: Effort<'a>,
}

impl Fitter<'_> {
    fn try_resident(&mut self, goal: &mut Goal) -> Result<()> {
        let program = self.by_rows.program.clone();
        self.by_rows.improve(&program, self.room, goal, &self.effort)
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
    fn smallest(mut self, tier: Option<Tier>, observer: &dyn Observer) -> Result<Layout> {
        let (resident, limits) = (self.by_rows.program.clone(), &self.profile.limits);
        let precision = resident_bytes(&resident, limits) / 256;
        let mut smallest = |program: &Rc<Program>, tier: Option<Tier>| {
            self.by_rows.smallest(program, tier, precision, &Effort::new(observer))
        };
        let Some(tier) = tier else { return smallest(&resident, None) };
        let streaming = Rc::new(keep_resident(&resident, limits, 0));
        let mut wanted = streamed_bytes(&streaming);
        if wanted <= tier.bytes {
            let layout = smallest(&streaming, Some(tier))?;
            wanted = layout.tier_bytes();
            if wanted <= tier.bytes {
                return Ok(layout);
            }
        }
        let layout = smallest(&resident, None)?;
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
