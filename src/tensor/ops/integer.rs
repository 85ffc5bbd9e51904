//! Division with a remainder, powers of integers, and bit operations.

use crate::graph::{BinaryOp, DType};
use crate::tensor::{Operand, Tensor};

impl Tensor {
    /// `self / other`, rounded down, as Python's `//`. Integers stay integers: dividing one by zero
    /// gives 0, and `i32::MIN` by -1 wraps.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::from_vec(&Device::cpu(), vec![7, -7], [2]);
    /// assert_eq!(x.floor_divide(2).to_vec::<i32>()?, [3, -4]);
    /// assert_eq!(x.remainder(2).to_vec::<i32>()?, [1, 1]);
    /// assert_eq!(x.trunc_divide(2).to_vec::<i32>()?, [3, -3]);
    /// assert_eq!(x.fmod(2).to_vec::<i32>()?, [1, -1]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn floor_divide(&self, other: impl Operand) -> Self {
        let (a, b) = self.pair("floor_divide", BinaryOp::Fmod, other);
        let (rest, quotient) = (a.combine(BinaryOp::Fmod, &b), a.combine(BinaryOp::Div, &b));
        let excess = opposes(&rest, &b).cast(a.dtype());
        if !a.dtype().is_float() {
            return quotient - excess;
        }
        // The plain quotient may have been rounded up to a whole number, as that of 1 and 0.1 is.
        b.eq(b.zeros_like()).where_cond(quotient, (&a - rest) / &b - excess).round()
    }

    /// `self / other`, rounded toward zero, as in Rust: PyTorch's `div` with `rounding_mode="trunc"`.
    /// Integers stay integers: dividing one by zero gives 0, and `i32::MIN` by -1 wraps.
    #[track_caller]
    pub fn trunc_divide(&self, other: impl Operand) -> Self {
        let (a, b) = self.pair("trunc_divide", BinaryOp::Fmod, other);
        let quotient = a.combine(BinaryOp::Div, &b);
        if !a.dtype().is_float() {
            return quotient;
        }
        // A GPU's quotient may fall just short of a whole number that is exact.
        let is_exact = a.combine(BinaryOp::Fmod, &b).eq(a.zeros_like());
        is_exact.where_cond(quotient.round(), quotient.trunc())
    }

    /// What [`floor_divide`](Self::floor_divide) leaves, which has the sign of `other`, as Python's
    /// `%`. Dividing by zero leaves 0 of an integer, and NaN of a float.
    #[track_caller]
    pub fn remainder(&self, other: impl Operand) -> Self {
        let (a, b) = self.pair("remainder", BinaryOp::Fmod, other);
        let rest = a.combine(BinaryOp::Fmod, &b);
        opposes(&rest, &b).where_cond(&rest + &b, &rest)
    }

    /// What [`trunc_divide`](Self::trunc_divide) leaves, which has the sign of `self`, as Rust's
    /// `%`. Dividing by zero leaves 0 of an integer, and NaN of a float.
    #[track_caller]
    pub fn fmod(&self, other: impl Operand) -> Self {
        let (a, b) = self.pair("fmod", BinaryOp::Fmod, other);
        a.combine(BinaryOp::Fmod, &b)
    }

    /// Each integer to the power of `exponent`, as an integer that wraps. A negative power is 0,
    /// unless it is one of 1 or -1.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::from_vec(&Device::cpu(), vec![3, -1], [2]);
    /// assert_eq!(x.wrapping_pow(19).to_vec::<i32>()?, [1_162_261_467, -1]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn wrapping_pow(&self, exponent: impl Operand) -> Self {
        let (base, exponent) = self.whole_pair("wrapping_pow", BinaryOp::Fmod, exponent);
        base.combine(BinaryOp::Pow, &exponent)
    }

    /// One of `& | ^ << >>`.
    #[track_caller]
    pub(super) fn bitwise(&self, symbol: &str, op: BinaryOp, other: impl Operand) -> Self {
        let (a, b) = self.whole_pair(symbol, op, other);
        // Logic is the same node as `minimum`, `maximum` and `ne` of booleans, so that they merge.
        let op = match (a.dtype(), op) {
            (DType::Bool, BinaryOp::And) => BinaryOp::Min,
            (DType::Bool, BinaryOp::Or) => BinaryOp::Max,
            (DType::Bool, BinaryOp::Xor) => BinaryOp::Ne,
            _ => op,
        };
        a.combine(op, &b)
    }

    /// A [`pair`](Self::pair) with the type that `promoted_as` would give it, which has no floats.
    #[track_caller]
    fn whole_pair(
        &self,
        operator: &str,
        promoted_as: BinaryOp,
        other: impl Operand,
    ) -> (Self, Self) {
        let pair = self.pair(operator, promoted_as, other);
        pair.0.expect_whole(operator, "operands");
        pair
    }

    #[track_caller]
    pub(super) fn expect_whole(&self, operator: &str, role: &str) {
        let (dtype, shape) = (self.dtype(), self.shape());
        assert!(
            !dtype.is_float(),
            "{operator}: the {role} must be bool or i32, not {dtype}{shape:?}"
        );
    }
}

/// Where rounding a quotient toward zero has rounded it up: the rest's sign is not the divisor's.
#[track_caller]
fn opposes(rest: &Tensor, divisor: &Tensor) -> Tensor {
    let zero = rest.zeros_like();
    rest.ne(&zero) & (rest.lt(&zero) ^ divisor.lt(&zero))
}
