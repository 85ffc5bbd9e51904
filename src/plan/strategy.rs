//! The choices above a tiling: how products are laid out, and what stays on the device.

use super::Failure;
use super::fuse::fuse;
use super::program::Program;
use super::residency::{keep_resident, resident_bytes};
use super::search::{Layout, Search};
use super::sequence::sequence;
use super::simplify::{simplify, wide_products};
use super::stage::stage;
use crate::graph::{Graph, NodeId, Profile};

/// The shares of the room, in quarters, that are tried for values that stay between steps.
const RESIDENT_QUARTERS: [u64; 3] = [0, 2, 3];

fn lower(graph: &Graph, rotated: &[NodeId], profile: &Profile) -> Result<Program, Failure> {
    let mut program = fuse(&simplify(graph, rotated, profile), profile)?;
    stage(&mut program, &profile.costs);
    sequence(&mut program, profile.optimize);
    Ok(program)
}

/// The fastest layout found that takes at most `room` bytes, or else the smallest.
pub(super) fn choose(graph: &Graph, profile: &Profile, room: u64) -> Result<Layout, Failure> {
    let limits = &profile.limits;
    let fastest = |program: Program, best: &mut Option<Layout>| -> Result<(), Failure> {
        if let Some(arena) = room.checked_sub(resident_bytes(&program, limits)) {
            let to_beat = best.as_ref().map_or(f64::INFINITY, |best| best.timeline.seconds);
            *best = Search::new(program, profile)?.fastest(arena, to_beat).or(best.take());
        }
        Ok(())
    };
    let program = lower(graph, &[], profile)?;
    if !profile.optimize {
        return Ok(Search::new(program, profile)?.unlimited());
    }
    let persistent = resident_bytes(&program, limits);
    let mut best = None;
    fastest(program.clone(), &mut best)?;
    if profile.tier.is_none() {
        return best
            .map_or_else(|| Ok(Search::new(program, profile)?.smallest(persistent / 256)), Ok);
    }

    if !best.as_ref().is_some_and(|best| best.unconstrained) {
        let wide = wide_products(graph);
        // A hint can forbid what the other layout would store.
        let by_columns = (!wide.is_empty()).then(|| lower(graph, &wide, profile).ok()).flatten();
        for program in by_columns.iter().chain([&program]) {
            let mut tried = vec![persistent];
            for quarters in RESIDENT_QUARTERS {
                let streaming =
                    keep_resident(program, limits, (room / 4 * quarters).max(room / 64));
                let resident = resident_bytes(&streaming, limits);
                if !tried.contains(&resident) {
                    tried.push(resident);
                    fastest(streaming, &mut best)?;
                }
            }
        }
    }
    let streaming = || Search::new(keep_resident(&program, limits, 0), profile);
    let mut layout =
        best.map_or_else(|| streaming().map(|search| search.smallest(persistent / 256)), Ok)?;
    layout.unconstrained &= layout.program.values.iter().all(|value| !value.streamed);
    Ok(layout)
}
