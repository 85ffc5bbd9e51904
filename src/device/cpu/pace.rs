//! How this processor compares with the one that the tables of costs describe.

use std::sync::LazyLock;

use pulp::{Simd, WithSimd};

use super::block::ARCH;
use crate::device::threads;
use crate::graph::Pace;

/// The tables were measured on two cores with AVX2.
const MEASURED_CORES: f64 = 2.0;
const MEASURED_LANES: f64 = 8.0;

struct Lanes;

impl WithSimd for Lanes {
    type Output = usize;

    fn with_simd<S: Simd>(self, _: S) -> usize {
        size_of::<S::f32s>() / size_of::<f32>()
    }
}

pub(in crate::device) fn pace() -> Pace {
    // Two threads of one core share its arithmetic.
    static CORES: LazyLock<Option<usize>> = LazyLock::new(sysinfo::System::physical_core_count);
    let cores = threads::count().min(CORES.unwrap_or(usize::MAX)).max(1);
    pace_of(cores, ARCH.dispatch(Lanes))
}

fn pace_of(cores: usize, lanes: usize) -> Pace {
    let (cores, lanes) = (cores as f64 / MEASURED_CORES, lanes as f64 / MEASURED_LANES);
    // Other work soon waits for memory, which more cores speed up less and less.
    Pace { products: cores * lanes, other: cores.min(cores.sqrt()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_gain_more_from_a_large_processor_than_other_work() {
        let paces = [(1, 8), (2, 8), (32, 16)].map(|(cores, lanes)| pace_of(cores, lanes));
        assert_eq!(
            paces.map(|pace| [pace.products, pace.other]),
            [[0.5; 2], [1.0; 2], [32.0, 4.0]]
        );
    }
}
