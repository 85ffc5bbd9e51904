//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// The 16-bit floats are for storage. Views, gathers and padding keep them, and arithmetic on them
/// is done in `f32` and gives `f32`. That costs no memory, because the conversion is fused.
///
/// ```
/// use tightrope::{DType, Device, Tensor};
///
/// let x = Tensor::ones(&Device::cpu(), [2, 3]).cast(DType::BF16);
/// assert_eq!([x.t().dtype(), x.exp().dtype()], [DType::BF16, DType::F32]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `true` or `false`, stored as the 32-bit integer 1 or 0.
    Bool,
    /// A 32-bit integer. Arithmetic wraps.
    I32,
    /// A 32-bit float.
    F32,
    /// A 16-bit float with the range of `f32`, and 8 bits of precision.
    BF16,
    /// A 16-bit float with 11 bits of precision, up to 65,504.
    F16,
}

impl DType {
    /// The memory that one element takes.
    pub fn bytes(self) -> u64 {
        if self.is_narrow() { 2 } else { 4 }
    }

    /// Whether it is a float of any width.
    pub fn is_float(self) -> bool {
        self.widened() == Self::F32
    }

    pub(crate) fn is_narrow(self) -> bool {
        matches!(self, Self::BF16 | Self::F16)
    }

    /// Whether the two are the same, or floats of any widths.
    pub(crate) fn mixes_with(self, other: Self) -> bool {
        self.widened() == other.widened()
    }

    /// The type in which arithmetic on it is done.
    pub(crate) fn widened(self) -> Self {
        if self.is_narrow() { Self::F32 } else { self }
    }

    /// The memory that a tensor takes, without padding.
    pub(crate) fn bytes_of(self, shape: &[usize]) -> u64 {
        shape.iter().product::<usize>() as u64 * self.bytes()
    }

    /// The type of an operation on both: floats win over integers, and integers over booleans.
    pub(crate) fn promote(self, other: Self) -> Self {
        match (self, other) {
            (Self::Bool, Self::Bool) => Self::Bool,
            _ if self.is_float() || other.is_float() => Self::F32,
            _ => Self::I32,
        }
    }

    /// `number` in this type, as a kernel's register holds it.
    pub(crate) fn word(self, number: f64) -> u32 {
        match self {
            Self::Bool => u32::from(number != 0.0),
            Self::I32 => (number as i32).cast_unsigned(),
            Self::F32 => (number as f32).to_bits(),
            Self::BF16 => bf16::from_f64(number).to_f32().to_bits(),
            Self::F16 => f16::from_f64(number).to_f32().to_bits(),
        }
    }

    /// The register form of one stored element.
    #[inline(always)]
    pub(crate) fn decode(self, element: &[u8]) -> u32 {
        let half = [element[0], element[1]];
        match self {
            Self::BF16 => bf16::from_le_bytes(half).to_f32().to_bits(),
            Self::F16 => f16::from_le_bytes(half).to_f32().to_bits(),
            _ => u32::from_le_bytes([half[0], half[1], element[2], element[3]]),
        }
    }

    /// Stores one element, rounded to the nearest even.
    #[inline(always)]
    pub(crate) fn encode(self, word: u32, element: &mut [u8]) {
        match self {
            Self::BF16 => {
                element.copy_from_slice(&bf16::from_f32(f32::from_bits(word)).to_le_bytes())
            }
            Self::F16 => {
                element.copy_from_slice(&f16::from_f32(f32::from_bits(word)).to_le_bytes())
            }
            _ => element.copy_from_slice(&word.to_le_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::I32 => "i32",
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
        })
    }
}

/// A Rust type that tensors can hold: `f32`, `i32`, `bool`, [`bf16`] or [`struct@f16`]. The last two
/// are those of the `half` crate, version 2.
///
/// ```
/// use tightrope::{Device, Tensor, bf16};
///
/// let x = Tensor::from_vec(&Device::cpu(), vec![bf16::from_f32(1.5)], [1]);
/// assert_eq!(x.gt(1.0).to_vec::<bool>()?, [true]);
/// # Ok::<(), tightrope::Error>(())
/// ```
pub trait Element: sealed::Word + Copy + Send + Sync + 'static {
    /// The matching tensor type.
    const DTYPE: DType;
}

mod sealed {
    /// To and from the form that a kernel's register holds.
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

// `f64` can never join these: `vec![1.0]` infers `f32` only while no other float literal fits.
element!(f32, F32, f32::to_bits, f32::from_bits);
element!(i32, I32, i32::cast_unsigned, u32::cast_signed);
element!(bool, Bool, u32::from, |word| word != 0);
element!(bf16, BF16, |x| f32::from(x).to_bits(), |word| bf16::from_f32(f32::from_bits(word)));
element!(f16, F16, |x| f32::from(x).to_bits(), |word| f16::from_f32(f32::from_bits(word)));
