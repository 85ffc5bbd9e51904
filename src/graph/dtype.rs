//! Element types.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `true` or `false`.
    Bool,
    /// A 32-bit integer. Arithmetic wraps.
    I32,
    /// A 32-bit float.
    F32,
}

impl DType {
    /// The memory that one element takes.
    pub fn bytes(self) -> u64 {
        4
    }

    /// The memory that a tensor takes, without padding.
    pub(crate) fn bytes_of(self, shape: &[usize]) -> u64 {
        shape.iter().product::<usize>() as u64 * self.bytes()
    }

    /// The type of an operation on both: floats win over integers, and integers over booleans.
    pub(crate) fn promote(self, other: Self) -> Self {
        match (self, other) {
            (Self::F32, _) | (_, Self::F32) => Self::F32,
            (Self::I32, _) | (_, Self::I32) => Self::I32,
            (Self::Bool, Self::Bool) => Self::Bool,
        }
    }

    /// The stored form of `number` in this type.
    pub(crate) fn word(self, number: f64) -> u32 {
        match self {
            Self::Bool => u32::from(number != 0.0),
            Self::I32 => (number as i32).cast_unsigned(),
            Self::F32 => (number as f32).to_bits(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::I32 => "i32",
            Self::F32 => "f32",
        })
    }
}

/// A Rust type that tensors can hold: `f32`, `i32` or `bool`.
pub trait Element: sealed::Word + Copy + Send + Sync + 'static {
    /// The matching tensor type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Word {
        fn to_word(self) -> u32;
        fn from_word(word: u32) -> Self;
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident, $to:expr, $from:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Word for $type {
            #[inline(always)]
            fn to_word(self) -> u32 {
                $to(self)
            }

            #[inline(always)]
            fn from_word(word: u32) -> Self {
                $from(word)
            }
        }
    };
}

element!(f32, F32, f32::to_bits, f32::from_bits);
element!(i32, I32, i32::cast_unsigned, u32::cast_signed);
element!(bool, Bool, u32::from, |word| word != 0);
