//! Converts between the element types of files and those of tensors.

use safetensors::Dtype;

use crate::DType;

/// Converts little-endian elements, which need not be aligned. `None` if one does not fit.
pub type Decode = fn(&[u8], &mut [u32]) -> Option<()>;

pub fn decoder(stored: Dtype) -> Option<(DType, Decode)> {
    fn each<const N: usize>(
        bytes: &[u8],
        words: &mut [u32],
        word: impl Fn([u8; N]) -> Option<u32>,
    ) -> Option<()> {
        for (out, &element) in words.iter_mut().zip(bytes.as_chunks().0) {
            *out = word(element)?;
        }
        Some(())
    }
    let same: Decode = |b, w| each(b, w, |x| Some(u32::from_le_bytes(x)));
    Some(match stored {
        Dtype::F32 => (DType::F32, same),
        Dtype::F64 => {
            (DType::F32, |b, w| each(b, w, |x| Some((f64::from_le_bytes(x) as f32).to_bits())))
        }
        Dtype::F16 => (DType::F32, |b, w| {
            each(b, w, |x| Some(half::f16::from_le_bytes(x).to_f32().to_bits()))
        }),
        Dtype::BF16 => {
            (DType::F32, |b, w| each(b, w, |x| Some(u32::from(u16::from_le_bytes(x)) << 16)))
        }
        Dtype::I32 => (DType::I32, same),
        Dtype::I64 => (DType::I32, |b, w| {
            each(b, w, |x| Some(i32::try_from(i64::from_le_bytes(x)).ok()?.cast_unsigned()))
        }),
        Dtype::U8 => (DType::I32, |b, w| each(b, w, |[x]| Some(x.into()))),
        Dtype::BOOL => (DType::Bool, |b, w| each(b, w, |[x]| Some((x != 0).into()))),
        _ => return None,
    })
}
