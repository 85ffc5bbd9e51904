//! Turns a launch into one whose points are *quads*: four neighbours along one axis.
//!
//! The kernel does not know which axis that is. It gets each access's step along it, and one more
//! access, whose address is the number of points that are left.

use crate::graph::kernel::{Addressing, Kernel, KernelKind, Launch};

pub(super) const QUAD: usize = 4;

/// `along_terms` is for a reduction.
pub(super) fn quad_axis(kernel: &Kernel, launch: &Launch, along_terms: bool) -> Option<usize> {
    match kernel.kind {
        KernelKind::Map => cheapest_axis(kernel, launch),
        KernelKind::Reduce(_) if !along_terms => kernel.parallel.checked_sub(1),
        _ => (kernel.parallel..kernel.rank).last(),
    }
}

/// The launch, and each of its accesses' steps.
pub(super) fn in_quads(
    kernel: &Kernel,
    launch: &Launch,
    axis: Option<usize>,
) -> (Launch, Vec<i32>) {
    let mut launch = launch.clone();
    let strides = (0..kernel.rank).map(|other| -i32::from(Some(other) == axis)).collect();
    let offset = axis.map_or(1, |axis| launch.extents[axis] as i32);
    launch.accesses.push(Addressing { offset, strides, last: 0, gate: [0; 2] });
    let steps = launch.accesses.iter().map(|a| axis.map_or(0, |axis| a.strides[axis])).collect();
    if let Some(axis) = axis {
        launch.extents[axis] = launch.extents[axis].div_ceil(QUAD);
        for access in &mut launch.accesses {
            access.strides[axis] = access.strides[axis].wrapping_mul(QUAD as i32);
        }
    }
    (launch, steps)
}

/// Threads are neighbours along the last axis. In a transpose, quads are better along the other.
fn cheapest_axis(kernel: &Kernel, launch: &Launch) -> Option<usize> {
    let last = kernel.rank.checked_sub(1)?;
    let cost = |axis: usize| {
        let bound =
            launch.accesses.iter().zip(&kernel.operands).filter(|(_, o)| o.binding.is_some());
        let sectors = bound.map(|(access, _)| {
            match [axis, last].map(|axis| access.strides[axis].unsigned_abs() <= 1) {
                [true, _] if axis == last => 1.0,
                [_, true] => 1.5,
                [true, false] => 2.0,
                [false, false] => 8.0,
            }
        });
        let extent = launch.extents[axis];
        sectors.sum::<f64>() * extent.next_multiple_of(QUAD) as f64 / extent as f64
    };
    (0..kernel.rank).rev().min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
}

/// The `m` and `s` for which `(high_word(n * m) + n) >> s` is `n / divisor` for every `n` below 2³¹.
pub(super) fn reciprocal(divisor: usize) -> [i32; 2] {
    let (divisor, shift) = (divisor as u64, divisor.next_power_of_two().ilog2());
    let multiplier = (((1 << shift) - divisor) << 32) / divisor + 1;
    [multiplier as i32, shift as i32]
}

#[cfg(test)]
mod tests {
    #[test]
    fn reciprocals_divide_exactly() {
        let most = u64::from(i32::MAX.cast_unsigned());
        for divisor in (1..2000).chain([50_257, 65_535, 65_537, (1 << 30) - 1, 1 << 30]) {
            let [multiplier, shift] = super::reciprocal(divisor as usize).map(i32::cast_unsigned);
            let last_multiple = most / divisor * divisor;
            for n in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, most] {
                let sum = u32::try_from(((n * u64::from(multiplier)) >> 32) + n).unwrap();
                assert_eq!(u64::from(sum >> shift), n / divisor, "{n} / {divisor}");
            }
        }
    }
}
