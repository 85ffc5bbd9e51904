//! Where a value with strips is cut.

use crate::graph::kernel::RESULT;
use crate::plan::lower::{Access, Operation, Strip, Value};
use crate::plan::tile::bisect::{Partition, bisect};

/// Cuts between strips of `width` steps, and within those that have over `limit` elements.
pub(in crate::plan::tile) fn cuts(
    value: &Value,
    strip: Strip,
    width: usize,
    limit: usize,
) -> Vec<usize> {
    let units = (value.pitch() / strip.unit) as u128;
    let boundary = |step: usize| {
        let nearest = (2 * step as u128 * units / strip.length as u128).div_ceil(2);
        nearest as usize * strip.unit
    };
    let mut cuts = Vec::from_iter((0..strip.length).step_by(width).map(boundary));
    cuts.push(value.pitch());
    cuts.dedup();
    subdivided(value, &cuts, limit, limit)
}

/// Cuts such that each piece needs no later piece of `leader` than the one beside it.
///
/// A halo thus moves them back by its own width at each layer. Cut alike, each layer would wait for
/// a whole piece more than the one before. `None` if the result does not advance with the leader.
pub(in crate::plan::tile) fn following_cuts(
    operation: &Operation,
    (leader, partition): (&Access, &Partition),
    result: &Value,
    usual: &[usize],
    most: usize,
) -> Option<Vec<usize>> {
    let mut first_user = vec![result.pitch(); partition.count()];
    for ranges in bisect(operation, |ranges| partition.straddle(leader, ranges)) {
        let [_, piece] = partition.touched(leader.footprint(&ranges));
        let [start, _] = operation.accesses[RESULT].footprint(&ranges);
        first_user[piece] = first_user[piece].min(start as usize);
    }
    let columns = usual.windows(2).map(|piece| piece[1] - piece[0]).max()?;
    let mut cuts = vec![result.pitch()];
    let mut earliest = result.pitch();
    for start in first_user.into_iter().rev() {
        earliest = earliest.min(start);
        // Slivers would be handed down to every later value.
        if earliest > 0 && cuts[cuts.len() - 1] - earliest > columns / 2 {
            cuts.push(earliest);
        }
    }
    cuts.push(0);
    cuts.reverse();
    let limit = columns * result.rows();
    (2 * cuts.len() > usual.len()).then(|| subdivided(result, &cuts, most.min(2 * limit), limit))
}

/// Cuts each part that has over `most` elements into pieces of at most `limit`.
fn subdivided(value: &Value, cuts: &[usize], most: usize, limit: usize) -> Vec<usize> {
    let mut finer = vec![0];
    for part in cuts.windows(2) {
        let allowed = if (part[1] - part[0]) * value.rows() <= most { most } else { limit };
        let within = value.cuts_within(part[0]..part[1], (allowed / value.rows()).max(1));
        finer.extend(&within[1..]);
    }
    finer
}
