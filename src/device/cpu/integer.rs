//! The operations on integers that Rust leaves partial, with a result for all operands.

#[inline(always)]
pub(super) fn div(dividend: i32, divisor: i32) -> i32 {
    if divisor == 0 { 0 } else { dividend.wrapping_div(divisor) }
}

#[inline(always)]
pub(super) fn pow(base: i32, exponent: i32) -> i32 {
    let is_fraction = exponent < 0 && base.unsigned_abs() != 1;
    if is_fraction { 0 } else { base.wrapping_pow(exponent.unsigned_abs()) }
}
