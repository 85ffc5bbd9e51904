//! Rust's operators, on tensors and on references to tensors and parameters.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Sub};

use crate::graph::{BinaryOp, DType, UnaryOp};
use crate::tensor::{Operand, Param, Tensor};

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        arithmetic!(@on Tensor, $trait $method);
        arithmetic!(@on &Tensor, $trait $method);

        impl<T: Operand> $trait<T> for &Param {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                self.tensor().$method(other)
            }
        }
    )*};
    (@on $tensor:ty, $trait:ident $method:ident) => {
        impl<T: Operand> $trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                let (a, b) = self.pair(stringify!($method), BinaryOp::$trait, other);
                a.combine(BinaryOp::$trait, &b)
            }
        }

        // Only `f32`: with `f64` as well, `(2.0 * x).sum(0)` would not infer its type.
        impl $trait<$tensor> for f32 {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor {
                Tensor::full(other.device(), other.shape(), self).$method(other)
            }
        }
    };
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

macro_rules! logic {
    ($($trait:ident $method:ident $symbol:literal => $op:ident),*) => {$(
        logic!(@on Tensor, $trait $method $symbol $op);
        logic!(@on &Tensor, $trait $method $symbol $op);
    )*};
    (@on $tensor:ty, $trait:ident $method:ident $symbol:literal $op:ident) => {
        /// On booleans.
        impl<T: Operand> $trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                let (a, b) = self.pair($symbol, BinaryOp::$op, other);
                a.expect_dtype($symbol, "operands", DType::Bool);
                a.combine(BinaryOp::$op, &b)
            }
        }
    };
}

logic!(BitAnd bitand "&" => Min, BitOr bitor "|" => Max, BitXor bitxor "^" => Ne);

macro_rules! prefixes {
    ($($tensor:ty),*) => {$(
        impl Neg for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn neg(self) -> Tensor {
                let dtype = self.dtype().promote(DType::I32);
                self.cast(dtype).unary(UnaryOp::Neg, dtype)
            }
        }

        /// On booleans.
        impl Not for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn not(self) -> Tensor {
                self.expect_dtype("!", "operand", DType::Bool);
                self.eq(self.zeros_like())
            }
        }
    )*};
}

prefixes!(Tensor, &Tensor);
