//! Elementary functions without branches or calls, so that loops over them become SIMD.
//!
//! They use no fused multiply-add, so every instruction set gives the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 0.693_359_4;
const LN_2_LOW: f32 = -2.121_944_4e-4;

/// Adding this leaves a float's nearest integer in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// `coefficients[0] + coefficients[1] x + …`
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    let mut next = N - 1;
    while next > 0 {
        next -= 1;
        sum = sum * x + coefficients[next];
    }
    sum
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23).cast_unsigned())
}

/// Results that would be subnormal are zero, as on GPUs. Some processors crawl on them.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LOWEST: f32 = -87.33;
    let clamped = x.clamp(LOWEST, 89.0);
    let shifted = clamped * LOG2_E + ROUNDER;
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed();
    let whole = shifted - ROUNDER;
    let rest = clamped - whole * LN_2_HIGH - whole * LN_2_LOW;
    let taylor = [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    // In two factors, because 2¹²⁸ is not a float.
    let half = exponent >> 1;
    let value = polynomial(rest, taylor) * power_of_two(half) * power_of_two(exponent - half);
    if x < LOWEST { 0.0 } else { value }
}

/// `ln((1 + s) / (1 - s))` for `|s|` up to 0.172.
#[inline(always)]
fn log_of_ratio(s: f32) -> f32 {
    s * polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0])
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let normal = if subnormal { x * (1 << 23) as f32 } else { x };
    // Split into a power of two and a factor between √½ and √2.
    let exponent = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
    let factor = f32::from_bits(normal.to_bits().wrapping_sub((exponent << 23).cast_unsigned()));
    let whole = (exponent - if subnormal { 23 } else { 0 }) as f32;
    let value =
        log_of_ratio((factor - 1.0) / (factor + 1.0)) + whole * LN_2_LOW + whole * LN_2_HIGH;
    let at_the_edges = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if (x > 0.0) & (x < f32::INFINITY) { value } else { at_the_edges }
}

#[inline(always)]
pub(super) fn log1p(x: f32) -> f32 {
    let (near_zero, elsewhere) = (log_of_ratio(x / (2.0 + x)), log(1.0 + x));
    if x.abs() < 0.25 { near_zero } else { elsewhere }
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let taylor = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0];
    let near_zero = x * polynomial(x * x, taylor);
    let elsewhere = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.3 { near_zero } else { elsewhere }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    let taylor = [1.0, -1.0 / 3.0, 1.0 / 10.0, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0];
    let near_zero = FRAC_2_SQRT_PI * x * polynomial(x * x, taylor);
    // Abramowitz and Stegun, formula 7.1.26.
    let t = 1.0 / (1.0 + 0.327_591_1 * x.abs());
    let fit = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];
    let elsewhere = (1.0 - t * polynomial(t, fit) * exp(-x * x)).copysign(x);
    if x.abs() < 0.5 { near_zero } else { elsewhere }
}

/// Two rounds of multiply and xor-shift, with the constants of Wellons' `lowbias32`.
#[inline(always)]
pub(super) fn mix(a: u32, b: u32) -> u32 {
    let mut x = a ^ b;
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// The nearest bfloat16, with ties to even. Unlike `half`'s, it has no branch, so it vectorises.
#[inline(always)]
pub(super) fn to_bf16(x: f32) -> f32 {
    let word = x.to_bits();
    let rounded = word.wrapping_add(0x7fff + ((word >> 16) & 1));
    f32::from_bits(if x.is_nan() { word | 0x40_0000 } else { rounded } & 0xffff_0000)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every 4,099th float, which covers all exponents, both signs and the NaNs.
    fn assert_matches(name: &str, ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
        let edges = [0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY];
        for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(edges) {
            let (got, want) = (ours(x), exact(x.into()) as f32);
            let close = (got - want).abs() <= 6e-7 * want.abs() + 2.0 * f32::MIN_POSITIVE;
            let agrees =
                got == want || (close && want.is_finite()) || (got.is_nan() && want.is_nan());
            assert!(agrees, "{name}({x:e}) is {got:e}, not {want:e}");
        }
    }

    #[test]
    fn functions_are_within_a_few_ulps_everywhere() {
        assert_matches("exp", exp, f64::exp);
        assert_matches("log", log, f64::ln);
        assert_matches("log1p", log1p, f64::ln_1p);
        assert_matches("tanh", tanh, f64::tanh);
        assert_matches("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
    }
}
