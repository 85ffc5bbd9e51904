// The operations of fused expressions, each named after the type of its operands.
//
// WGSL lets a compiler assume that no value is NaN or infinite, and refuses such constants. So they
// are made from words at run time, and recognised by their bits.

fn as_f32(word: u32) -> f32 { return bitcast<f32>(word); }
fn as_i32(word: u32) -> i32 { return bitcast<i32>(word); }
fn word_f32(x: f32) -> u32 { return bitcast<u32>(x); }
fn word_i32(x: i32) -> u32 { return bitcast<u32>(x); }

const INFINITY_WORD = 0x7f800000u;
const NAN_WORD = 0x7fc00000u;

fn is_nan(x: f32) -> bool { return (word_f32(x) & 0x7fffffffu) > INFINITY_WORD; }
fn ordered(a: f32, b: f32) -> bool { return !is_nan(a) && !is_nan(b); }
fn with_sign_of(magnitude: f32, x: f32) -> f32 {
    return as_f32(word_f32(magnitude) | (word_f32(x) & 0x80000000u));
}

fn quotient(a: i32, b: i32) -> i32 { return i32(u32(a) / u32(b)); }
fn advance(address: i32, steps: i32, stride: i32) -> i32 { return address + steps * stride; }
fn between(x: i32, low: i32, high: i32) -> bool { return low <= x && x <= high; }

fn neg_i32(x: i32) -> i32 { return -x; }
fn abs_i32(x: i32) -> i32 { return abs(x); }
fn tofloat_i32(x: i32) -> f32 { return f32(x); }
fn uniform_i32(x: i32) -> f32 { return f32(word_i32(x) >> 8u) * 0x1p-24f; }
fn add_i32(a: i32, b: i32) -> i32 { return a + b; }
fn sub_i32(a: i32, b: i32) -> i32 { return a - b; }
fn mul_i32(a: i32, b: i32) -> i32 { return a * b; }
fn max_i32(a: i32, b: i32) -> i32 { return max(a, b); }
fn min_i32(a: i32, b: i32) -> i32 { return min(a, b); }
fn eq_i32(a: i32, b: i32) -> i32 { return i32(a == b); }
fn ne_i32(a: i32, b: i32) -> i32 { return i32(a != b); }
fn lt_i32(a: i32, b: i32) -> i32 { return i32(a < b); }
fn le_i32(a: i32, b: i32) -> i32 { return i32(a <= b); }
fn below_i32(a: i32, b: i32) -> i32 { return i32(u32(a) < u32(b)); }
fn select_i32(condition: i32, a: i32, b: i32) -> i32 { return select(b, a, condition != 0); }

// The same hash as on the CPU, so that every device draws the same numbers.
fn mix_i32(a: i32, b: i32) -> i32 {
    var x = word_i32(a ^ b);
    x = (x ^ (x >> 16u)) * 0x7feb352du;
    x = (x ^ (x >> 15u)) * 0x846ca68bu;
    return as_i32(x ^ (x >> 16u));
}

fn neg_f32(x: f32) -> f32 { return -x; }
fn abs_f32(x: f32) -> f32 { return abs(x); }
fn exp_f32(x: f32) -> f32 { return exp(x); }
fn sqrt_f32(x: f32) -> f32 { return sqrt(x); }
fn rsqrt_f32(x: f32) -> f32 { return inverseSqrt(x); }
fn sin_f32(x: f32) -> f32 { return sin(x); }
fn cos_f32(x: f32) -> f32 { return cos(x); }
fn floor_f32(x: f32) -> f32 { return floor(x); }
fn isnan_f32(x: f32) -> i32 { return i32(is_nan(x)); }
fn add_f32(a: f32, b: f32) -> f32 { return a + b; }
fn sub_f32(a: f32, b: f32) -> f32 { return a - b; }
// `a * b - max(a * b)` has to be exactly zero at the maximum. A zero that the compiler cannot see
// keeps it from fusing the product into the subtraction.
fn mul_f32(a: f32, b: f32) -> f32 { return as_f32(word_f32(a * b) ^ word_i32(argument(ZERO))); }
fn div_f32(a: f32, b: f32) -> f32 { return a / b; }
fn max_f32(a: f32, b: f32) -> f32 { return select(b, a, is_nan(a) || (!is_nan(b) && a > b)); }
fn min_f32(a: f32, b: f32) -> f32 { return select(b, a, is_nan(a) || (!is_nan(b) && a < b)); }
fn eq_f32(a: f32, b: f32) -> i32 { return i32(ordered(a, b) && a == b); }
fn ne_f32(a: f32, b: f32) -> i32 { return 1 - eq_f32(a, b); }
fn lt_f32(a: f32, b: f32) -> i32 { return i32(ordered(a, b) && a < b); }
fn le_f32(a: f32, b: f32) -> i32 { return i32(ordered(a, b) && a <= b); }
fn select_f32(condition: i32, a: f32, b: f32) -> f32 { return select(b, a, condition != 0); }

// The built-in conversion stops at the largest float below 2^31.
fn toint_f32(x: f32) -> i32 {
    return select(select(i32(x), 0x7fffffff, x >= 0x1p31f), 0, is_nan(x));
}

// Near 1, the built-in logarithm promises only an absolute error.
fn log_near_one(excess: f32) -> f32 {
    let s = excess / (2.0 + excess);
    let z = s * s;
    return s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

fn log_f32(x: f32) -> f32 { return select(log(x), log_near_one(x - 1.0), abs(x - 1.0) < 0.25); }
fn log1p_f32(x: f32) -> f32 { return select(log(1.0 + x), log_near_one(x), abs(x) < 0.25); }

// These two never take the exponential of a positive number, which overflows in some built-ins.
fn tanh_f32(x: f32) -> f32 {
    let z = x * x;
    let near_zero =
        x * (1.0 + z * (-1.0 / 3.0 + z * (2.0 / 15.0 + z * (-17.0 / 315.0 + z * (62.0 / 2835.0)))));
    let decay = exp(-2.0 * abs(x));
    // Subtracting last rounds once near 1, where the gradient 1 - tanh^2 magnifies any error.
    let magnitude = 1.0 - 2.0 * decay / (1.0 + decay);
    return select(with_sign_of(magnitude, x), near_zero, abs(x) < 0.3);
}

fn sigmoid_f32(x: f32) -> f32 {
    let decay = exp(-abs(x));
    return select(1.0, decay, x < 0.0) / (1.0 + decay);
}

// A Taylor series near zero, and elsewhere Abramowitz and Stegun's formula 7.1.26.
fn erf_f32(x: f32) -> f32 {
    let z = x * x;
    let series = 1.0 + z * (-1.0 / 3.0 + z * (0.1 + z * (-1.0 / 42.0 + z * (1.0 / 216.0 - z / 1320.0))));
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let fit = 0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.4531521 + t * 1.0614054)));
    return select(with_sign_of(1.0 - t * fit * exp(-z), x), 1.1283792 * x * series, abs(x) < 0.5);
}

// The built-in is undefined unless the base is positive.
fn pow_f32(base: f32, exponent: f32) -> f32 {
    let is_whole = floor(exponent) == exponent;
    if eq_f32(exponent, 0.0) != 0 || eq_f32(base, 1.0) != 0 {
        return 1.0;
    }
    if !ordered(base, exponent) || (base < 0.0 && !is_whole) {
        return as_f32(NAN_WORD);
    }
    var magnitude = exp(exponent * log_f32(abs(base)));
    if base == 0.0 {
        magnitude = as_f32(select(0u, INFINITY_WORD, exponent < 0.0));
    }
    let is_odd = is_whole && floor(0.5 * exponent) != 0.5 * exponent;
    return select(magnitude, with_sign_of(magnitude, base), is_odd);
}
