//! A few SIMD registers that count as one.

use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

/// `N` registers of floats. Arithmetic is fast only where it is inlined into [`vectorised`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Vector<S: Simd, const N: usize> {
    registers: [S::f32s; N],
    simd: S,
}

/// Applies a method of [`Simd`] to each register.
macro_rules! registerwise {
    ($first:ident.$method:ident($($other:ident),*)) => {{
        let mut result = $first;
        for n in 0..N {
            result.registers[n] = $first.simd.$method($first.registers[n], $($other.registers[n]),*);
        }
        result
    }};
}

impl<S: Simd, const N: usize> Vector<S, N> {
    pub const LANES: usize = N * S::F32_LANES;

    #[inline(always)]
    pub fn splat(simd: S, x: f32) -> Self {
        Self { registers: [simd.splat_f32s(x); N], simd }
    }

    /// `self factor + term`, fused if the processor can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        registerwise!(self.mul_add_e_f32s(factor, term))
    }

    /// Processors differ in what they make of a NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        registerwise!(self.max_f32s(other))
    }

    #[inline(always)]
    pub fn lanes(&self) -> &[f32] {
        bytemuck::cast_slice(&self.registers)
    }

    #[inline(always)]
    pub fn lanes_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.registers)
    }

    /// The lanes of one vector after another. The compiler vectorises a plain loop over them.
    #[inline(always)]
    pub fn flatten(vectors: &mut [Self]) -> &mut [f32] {
        const { assert!(size_of::<Self>() == Self::LANES * size_of::<f32>()) };
        let len = vectors.len() * Self::LANES;
        // SAFETY: by its size, a vector holds nothing but its lanes, and they may have any bits.
        unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), len) }
    }

    /// [`flatten`](Self::flatten), for reading.
    #[inline(always)]
    pub fn all_lanes(vectors: &[Self]) -> &[f32] {
        const { assert!(size_of::<Self>() == Self::LANES * size_of::<f32>()) };
        // SAFETY: by its size, a vector holds nothing but its lanes.
        unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * Self::LANES) }
    }
}

/// Runs `work` with the instructions of `simd`. Given straight to [`Simd::vectorize`], a closure would
/// be called through a shim, which may stay out of line and so go without them.
#[inline(always)]
pub(super) fn vectorised<S: Simd>(simd: S, work: impl FnOnce()) {
    simd.vectorize(work);
}

macro_rules! operators {
    ($($trait:ident::$name:ident => $method:ident),*) => {$(
        impl<S: Simd, const N: usize> $trait for Vector<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: Self) -> Self {
                registerwise!(self.$method(other))
            }
        }
    )*};
}

operators!(Add::add => add_f32s, Sub::sub => sub_f32s, Mul::mul => mul_f32s, Div::div => div_f32s);
