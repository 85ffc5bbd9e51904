//! Three ways to find the first few elements of an axis in sorted order, without branching on data.

use crate::graph::{DType, Hint, ReduceOp};
use crate::tensor::Tensor;

/// Up to this length, comparing all pairs in one kernel beats a network of dozens.
const MAX_COUNTED: usize = 64;

/// Up to this many, two reductions for each element beat a network, and store no copy of the axis.
const MAX_PICKED: usize = 8;

/// Ties reach twice the length, and that of a padded axis three times.
pub(super) const MAX_LENGTH: usize = 1 << 29;

/// The positions of the first `count` elements of `[outer, length, inner]` along its middle axis, in
/// a stable order where NaN is greatest. `x` has to have the same bits for each kernel that reads it.
pub(super) fn first_positions(x: &Tensor, count: usize, descending: bool) -> Tensor {
    let (entries, length) = (Entries::new(x, descending), x.size(1));
    let ties = if count <= MAX_PICKED && 4 * count < length {
        entries.pick(count)
    } else if length <= MAX_COUNTED {
        return entries.count_ranks().narrow(1, 0, count);
    } else {
        entries.merge(count)
    };
    let length = length as i32;
    ties.lt(0).where_cond(&ties + length, ties.ge(length).where_cond(&ties - length, &ties))
}

/// Elements in a strict ascending order: by key, and among equal keys by tie.
struct Entries {
    /// Never NaN.
    keys: Tensor,
    /// The position, moved by the axis's length if the key is an infinity that stands for NaN.
    ties: Tensor,
}

impl Entries {
    fn new(x: &Tensor, descending: bool) -> Self {
        let x = x.cast(x.dtype().promote(DType::I32));
        let positions = x.positions_along(1).broadcast_to(x.shape());
        if !x.dtype().is_float() {
            // Negation alone would leave the least integer where it is.
            let keys = if descending { x.literal(-1.0) - x } else { x };
            return Self { keys, ties: positions };
        }
        let (keys, side) = if descending { (-&x, -1) } else { (x.clone(), 1) };
        let is_nan = x.isnan();
        Self {
            keys: is_nan.where_cond(x.literal(f64::from(side) * f64::INFINITY), keys),
            ties: is_nan.where_cond(&positions + side * x.size(1) as i32, &positions),
        }
    }

    fn view(&self, view: impl Fn(&Tensor) -> Tensor) -> Self {
        Self { keys: view(&self.keys), ties: view(&self.ties) }
    }

    fn precede(&self, other: &Self) -> Tensor {
        self.keys.eq(&other.keys).where_cond(self.ties.lt(&other.ties), self.keys.lt(&other.keys))
    }

    /// All positions in order. An element's place is the number of those that precede it.
    fn count_ranks(&self) -> Tensor {
        let ranks = self.view(|x| x.unsqueeze(1)).precede(&self.view(|x| x.unsqueeze(2))).sum(2);
        let positions = ranks.positions_along(1).broadcast_to(ranks.shape());
        positions.scatter_aligned(1, &ranks, ranks.shape(), false)
    }

    /// The first `count` ties. Each is the least of those that follow the one before.
    fn pick(&self, count: usize) -> Tensor {
        let least = |x: &Tensor, among: &Tensor| {
            among.where_cond(x, x.literal(f64::INFINITY)).reduce(ReduceOp::Min, &[1])
        };
        let mut remains = Tensor::full(self.keys.device(), [], true);
        let mut picked = Vec::new();
        for _ in 0..count {
            let keys = least(&self.keys, &remains);
            let ties = least(&self.ties, &(remains & self.keys.eq(&keys)));
            picked.push(ties.clone());
            remains = Self { keys, ties }.precede(self);
        }
        Tensor::cat(&picked, 1)
    }

    /// The first `count` ties, by a bitonic network that drops the later half of runs that are long enough.
    ///
    /// The runs are interleaved, so that all but the last few steps compare long contiguous stretches.
    fn merge(&self, count: usize) -> Tensor {
        let [outer, length, inner] = [0, 1, 2].map(|axis| self.keys.size(axis));
        let (mut runs, mut run) = (length.next_power_of_two(), 1);
        let mut entries = self.padded(runs - length);
        while runs > 1 {
            runs /= 2;
            let width = runs * inner;
            let pairs = entries.view(|x| x.reshape([outer, 1, run, 2, width]).transpose(2, 3));
            let (halves, mut distance) = (if run < count { 2 } else { 1 }, run / 2);
            let backward = pairs.half(1).view(|x| x.flip(3));
            entries = pairs.half(0).exchange(&backward, halves);
            run *= halves;
            while distance > 0 {
                let shape = [outer, run / (2 * distance), 2, distance, width];
                let pairs = entries.view(|x| x.reshape(shape));
                entries = pairs.half(0).exchange(&pairs.half(1), 2);
                distance /= 2;
            }
        }
        entries.ties.reshape([outer, run, inner]).narrow(1, 0, count)
    }

    /// With `extra` more entries, which follow all others.
    fn padded(&self, extra: usize) -> Self {
        if extra == 0 {
            return self.view(Tensor::clone);
        }
        let Self { keys, ties } = self.view(|x| x.pad(1, 0, extra));
        let (positions, length) = (keys.positions_along(1), self.keys.size(1) as i32);
        let is_own = positions.lt(length);
        Self {
            keys: is_own.where_cond(&keys, keys.literal(f64::INFINITY)),
            ties: is_own.where_cond(ties, positions + length),
        }
    }

    fn half(&self, which: usize) -> Self {
        self.view(|x| x.narrow(2, which, 1))
    }

    /// Along axis 2, the earlier of each pair, and then the later if there are two `halves`.
    fn exchange(&self, other: &Self, halves: usize) -> Self {
        let half = Tensor::positions(self.keys.device(), &[halves, 1, 1]);
        let wants_earlier = half.eq(half.zeros_like());
        // Fused into the next step, each step would be done twice.
        let choose = |is_earlier: Tensor, own: &Tensor, other: &Tensor| {
            is_earlier.eq(&wants_earlier).where_cond(own, other).hint(Hint::Store)
        };
        Self {
            // With the same comparison as the ties use, the planner would store its result.
            keys: choose(self.keys.le(&other.keys), &self.keys, &other.keys),
            ties: choose(self.precede(other), &self.ties, &other.ties),
        }
    }
}
