//! Rust's operators, on tensors and on references to tensors and parameters.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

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

macro_rules! bitwise {
    ($(#[$doc:meta] $trait:ident $method:ident $symbol:literal => $op:ident;)*) => {$(
        bitwise!(@on Tensor, #[$doc] $trait $method $symbol $op);
        bitwise!(@on &Tensor, #[$doc] $trait $method $symbol $op);
    )*};
    (@on $tensor:ty, #[$doc:meta] $trait:ident $method:ident $symbol:literal $op:ident) => {
        #[$doc]
        impl<T: Operand> $trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                self.bitwise($symbol, BinaryOp::$op, other)
            }
        }
    };
}

bitwise! {
    /// On booleans, or on each bit of integers.
    BitAnd bitand "&" => And;
    /// On booleans, or on each bit of integers.
    BitOr bitor "|" => Or;
    /// On booleans, or on each bit of integers.
    BitXor bitxor "^" => Xor;
    /// On integers. A count outside `0..32` gives 0.
    Shl shl "<<" => Shl;
    /// On integers, keeping the sign. A count outside `0..32` gives 0, or -1 for a negative number.
    Shr shr ">>" => Shr;
}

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

        /// On booleans, or on each bit of integers.
        impl Not for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn not(self) -> Tensor {
                self.expect_whole("!", "operand");
                match self.dtype() {
                    DType::Bool => self.eq(self.zeros_like()),
                    _ => self.combine(BinaryOp::Xor, &self.literal(-1.0)),
                }
            }
        }
    )*};
}

prefixes!(Tensor, &Tensor);
