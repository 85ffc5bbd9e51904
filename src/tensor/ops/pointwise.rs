//! Operators that work on each element on its own.

use crate::graph::{BinaryOp, DType, Derivative, Op, UnaryOp, shape};
use crate::tensor::{Operand, Tensor};

macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident => $op:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.cast(DType::F32).unary(UnaryOp::$op, DType::F32)
        }
    )*};
}

macro_rules! binary_functions {
    ($($(#[$doc:meta])* $name:ident => $op:ident($first:tt, $second:tt);)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Self {
            let pair = self.pair(stringify!($name), BinaryOp::$op, other);
            pair.$first.combine(BinaryOp::$op, &pair.$second)
        }
    )*};
}

impl Tensor {
    float_functions! {
        /// `eˣ`. Like the other functions of real numbers, it converts integers to floats.
        exp => Exp;
        /// The natural logarithm.
        log => Log;
        /// `log(1 + x)`, accurate near zero.
        log1p => Log1p;
        /// The square root.
        sqrt => Sqrt;
        /// `1 / sqrt(x)`.
        rsqrt => Rsqrt;
        /// The hyperbolic tangent.
        tanh => Tanh;
        /// `1 / (1 + exp(-x))`.
        sigmoid => Sigmoid;
        /// The sine, of radians.
        sin => Sin;
        /// The cosine, of radians.
        cos => Cos;
        /// The error function.
        erf => Erf;
    }

    binary_functions! {
        /// The greater of each pair, or NaN if either is. A tie shares its gradient evenly.
        maximum => Max(0, 1);
        /// The lesser of each pair, or NaN if either is. A tie shares its gradient evenly.
        minimum => Min(0, 1);
        /// Each element to the power of `other`, as floats. [`wrapping_pow`](Self::wrapping_pow)
        /// keeps integers.
        pow => Pow(0, 1);
        /// Where `self == other`.
        eq => Eq(0, 1);
        /// Where `self != other`.
        ne => Ne(0, 1);
        /// Where `self < other`.
        lt => Lt(0, 1);
        /// Where `self <= other`.
        le => Le(0, 1);
        /// Where `self > other`.
        gt => Lt(1, 0);
        /// Where `self >= other`.
        ge => Le(1, 0);
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(&self) -> Self {
        self.unary(UnaryOp::Abs, self.dtype())
    }

    /// The nearest whole number that is not greater.
    #[track_caller]
    pub fn floor(&self) -> Self {
        if self.dtype().is_float() { self.unary(UnaryOp::Floor, DType::F32) } else { self.clone() }
    }

    /// The nearest whole number that is not less.
    #[track_caller]
    pub fn ceil(&self) -> Self {
        -(-self).floor()
    }

    /// The nearest whole number. A half goes to the even one.
    #[track_caller]
    pub fn round(&self) -> Self {
        if self.dtype().is_float() { self.unary(UnaryOp::Round, DType::F32) } else { self.clone() }
    }

    /// The nearest whole number that is no further from zero.
    #[track_caller]
    pub fn trunc(&self) -> Self {
        if self.dtype().is_float() { self.unary(UnaryOp::Trunc, DType::F32) } else { self.clone() }
    }

    /// -1, 0 or 1.
    #[track_caller]
    pub fn sign(&self) -> Self {
        let zero = self.zeros_like();
        self.gt(&zero).cast(self.dtype()) - self.lt(&zero).cast(self.dtype())
    }

    /// `x * x`.
    #[track_caller]
    pub fn square(&self) -> Self {
        self * self
    }

    /// `1 / x`.
    #[track_caller]
    pub fn reciprocal(&self) -> Self {
        self.ones_like() / self
    }

    /// Limits each element to `low..=high`. The gradient passes at the limits themselves.
    #[track_caller]
    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Self {
        let (low, high) = (low.into_tensor(self), high.into_tensor(self));
        let raised = self.lt(&low).where_cond(&low, self);
        raised.gt(&high).where_cond(&high, &raised)
    }

    /// Where an element is NaN.
    #[track_caller]
    pub fn isnan(&self) -> Self {
        self.cast(DType::F32).unary(UnaryOp::IsNan, DType::Bool)
    }

    /// Where an element is infinite.
    #[track_caller]
    pub fn isinf(&self) -> Self {
        let x = self.cast(DType::F32);
        x.abs().eq(x.literal(f64::INFINITY))
    }

    /// Where an element is neither NaN nor infinite.
    #[track_caller]
    pub fn isfinite(&self) -> Self {
        let x = self.cast(DType::F32);
        x.abs().lt(x.literal(f64::INFINITY))
    }

    /// `if_true` where this tensor of booleans is true, and `if_false` elsewhere: PyTorch's `where`.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..4);
    /// assert_eq!(x.lt(2).where_cond(&x, -1).to_vec::<i32>()?, [0, 1, -1, -1]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn where_cond(&self, if_true: impl Operand, if_false: impl Operand) -> Self {
        self.expect_dtype("where_cond", "condition", DType::Bool);
        let (a, b) = (if_true.into_tensor(self), if_false.into_tensor(self));
        let shape = joint_shape("where_cond", a.shape(), b.shape());
        let shape = joint_shape("where_cond", self.shape(), &shape);
        let dtype = a.dtype().promote(b.dtype());
        let (a, b) = (a.cast(dtype).broadcast_to(&shape), b.cast(dtype).broadcast_to(&shape));
        self.derive(Op::Select, &[&self.broadcast_to(&shape), &a, &b], &shape, dtype)
    }

    /// `value` where `mask` is true, and this tensor elsewhere.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl Operand) -> Self {
        mask.where_cond(value.into_tensor(self), self)
    }

    /// Converts the elements. Floats become integers by rounding toward zero; those out of range
    /// saturate, and NaN becomes zero. They become 16-bit by rounding to the nearest even.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Self {
        match (self.dtype(), dtype) {
            (from, to) if from == to => self.clone(),
            (_, DType::Bool) => self.ne(self.zeros_like()),
            (_, DType::BF16) => self.cast(DType::F32).unary(UnaryOp::ToBf16, dtype),
            (_, DType::F16) => self.cast(DType::F32).unary(UnaryOp::ToF16, dtype),
            (from, DType::F32) if from.is_narrow() => self.unary(UnaryOp::Widen, dtype),
            (_, DType::F32) => self.unary(UnaryOp::ToFloat, dtype),
            (from, DType::I32) if from.is_float() => self.unary(UnaryOp::ToInt, dtype),
            (_, DType::I32) => self.unary(UnaryOp::Abs, dtype),
        }
    }

    /// The same values, through which no gradient passes.
    #[track_caller]
    pub fn detach(&self) -> Self {
        self.apply(Op::Alias(Derivative::None), self.shape())
    }

    #[track_caller]
    pub(in crate::tensor) fn unary(&self, op: UnaryOp, dtype: DType) -> Self {
        self.derive(Op::Unary(op), &[self], self.shape(), dtype)
    }

    /// Both operands of `op`, with one shape and one type.
    #[track_caller]
    pub(in crate::tensor) fn pair(
        &self,
        operator: &str,
        op: BinaryOp,
        other: impl Operand,
    ) -> (Self, Self) {
        let other = other.into_tensor(self);
        let dtype = self.dtype().promote(other.dtype()).promote(match op {
            BinaryOp::Div | BinaryOp::Pow => DType::F32,
            BinaryOp::Add | BinaryOp::Sub | BinaryOp::Fmod | BinaryOp::Shl | BinaryOp::Shr => {
                DType::I32
            }
            _ => DType::Bool,
        });
        if self.shape() == other.shape() {
            return (
                self.cast(dtype),
                if other.dtype() == dtype { other } else { other.cast(dtype) },
            );
        }
        let shape = joint_shape(operator, self.shape(), other.shape());
        (self.cast(dtype).broadcast_to(&shape), other.cast(dtype).broadcast_to(&shape))
    }

    /// Applies `op` to a [`pair`](Self::pair).
    #[track_caller]
    pub(in crate::tensor) fn combine(&self, op: BinaryOp, other: &Self) -> Self {
        let dtype = if op.is_comparison() { DType::Bool } else { self.dtype() };
        self.derive(Op::Binary(op), &[self, other], self.shape(), dtype)
    }
}

#[track_caller]
pub(in crate::tensor) fn joint_shape(operator: &str, a: &[usize], b: &[usize]) -> Vec<usize> {
    match shape::broadcast(a, b) {
        Some(shape) => shape,
        None => panic!("{operator}: shapes {a:?} and {b:?} do not broadcast"),
    }
}
