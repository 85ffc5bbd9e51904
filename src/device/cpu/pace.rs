//! How this processor compares with the one that the tables of costs describe.

use std::sync::LazyLock;

use pulp::{Simd, WithSimd};

use super::block::ARCH;
use crate::device::threads;
use crate::graph::Pace;

/// The tables were measured on two cores with AVX2.
const MEASURED_CORES: usize = 2;
const MEASURED_LANES: usize = 8;

struct Lanes;

impl WithSimd for Lanes {
    type Output = usize;

    fn with_simd<S: Simd>(self, _: S) -> usize {
        size_of::<S::f32s>() / size_of::<f32>()
    }
}

pub(super) fn pace() -> Pace {
    pace_of(cores(), ARCH.dispatch(Lanes))
}

/// For an emulated GPU, beside the costs of an integrated one. It gains nothing from wider vectors.
#[cfg(feature = "wgpu")]
pub(in crate::device) fn emulated_pace() -> Pace {
    /// Fitted to lavapipe.
    const MEASURED: Pace = Pace { products: 0.035, other: 0.06 };
    let pace = pace_of(cores(), MEASURED_LANES);
    Pace { products: MEASURED.products * pace.products, other: MEASURED.other * pace.other }
}

/// Two threads of one core share its arithmetic.
fn cores() -> usize {
    static CORES: LazyLock<Option<usize>> = LazyLock::new(sysinfo::System::physical_core_count);
    threads::count().min(CORES.unwrap_or(usize::MAX)).max(1)
}

fn pace_of(cores: usize, lanes: usize) -> Pace {
    let cores = cores as f64 / MEASURED_CORES as f64;
    let lanes = lanes as f64 / MEASURED_LANES as f64;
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
