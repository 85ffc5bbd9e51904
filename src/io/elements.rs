//! Converts between the element types of files and those of tensors.

use half::{bf16, f16};
use safetensors::Dtype;

use crate::DType;

/// Converts little-endian elements, which need not be aligned. `None` if one does not fit.
pub type Convert = fn(&[u8], &mut [u8]) -> Option<()>;

/// The type in which a file holds a tensor's elements.
pub fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I32 => Dtype::I32,
        DType::F32 => Dtype::F32,
        DType::BF16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
    }
}

/// The type that a file's elements get, and their conversion if they need one. 16-bit floats stay
/// as they are unless they are to be `widened`.
pub fn loaded_type(stored: Dtype, widened: bool) -> Option<(DType, Option<Convert>)> {
    let (dtype, convert): (DType, Convert) = match stored {
        Dtype::F32 => return Some((DType::F32, None)),
        Dtype::I32 => return Some((DType::I32, None)),
        Dtype::F16 if !widened => return Some((DType::F16, None)),
        Dtype::BF16 if !widened => return Some((DType::BF16, None)),
        Dtype::F16 => (DType::F32, |a, b| floats(a, b, |x| f16::from_le_bytes(x).to_f32())),
        Dtype::BF16 => (DType::F32, |a, b| floats(a, b, |x| bf16::from_le_bytes(x).to_f32())),
        Dtype::F64 => (DType::F32, |a, b| floats(a, b, |x| f64::from_le_bytes(x) as f32)),
        Dtype::I64 => (DType::I32, |a, b| integers(a, b, i64::from_le_bytes)),
        Dtype::I16 => (DType::I32, |a, b| integers(a, b, |x| i16::from_le_bytes(x).into())),
        Dtype::U16 => (DType::I32, |a, b| integers(a, b, |x| u16::from_le_bytes(x).into())),
        Dtype::U8 => (DType::I32, |a, b| integers(a, b, |[x]| x.into())),
        Dtype::BOOL => (DType::Bool, |a, b| integers(a, b, |[x]| (x != 0).into())),
        _ => return None,
    };
    Some((dtype, Some(convert)))
}

fn floats<const N: usize>(
    from: &[u8],
    to: &mut [u8],
    value: impl Fn([u8; N]) -> f32,
) -> Option<()> {
    for (out, &element) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *out = value(element).to_le_bytes();
    }
    Some(())
}

fn integers<const N: usize>(
    from: &[u8],
    to: &mut [u8],
    value: impl Fn([u8; N]) -> i64,
) -> Option<()> {
    for (out, &element) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *out = i32::try_from(value(element)).ok()?.to_le_bytes();
    }
    Some(())
}
