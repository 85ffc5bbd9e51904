// 16-bit floats, two to a word. They are converted by hand, because no header may be included.

constexpr unsigned INFINITY_WORD = 0x7f800000u;

INLINE unsigned half_of(unsigned word, int address) { return word >> 16 * (address & 1) & 0xffffu; }

INLINE unsigned widen_bf16(unsigned bits) { return bits << 16; }

INLINE unsigned narrow_bf16(unsigned word) {
    const unsigned rounded = word + 0x7fffu + (word >> 16 & 1);
    return ((word & 0x7fffffffu) > INFINITY_WORD ? word | 0x400000u : rounded) >> 16;
}

INLINE unsigned widen_f16(unsigned bits) {
    const unsigned size = bits & 0x7fffu;
    const unsigned normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
    const unsigned subnormal = word_f32(static_cast<float>(size) * (1.0f / 16777216.0f));
    return (bits & 0x8000u) << 16 | (size < 0x400u ? subnormal : normal);
}

INLINE unsigned narrow_f16(unsigned word) {
    const unsigned size = word & 0x7fffffffu;
    const bool is_subnormal = size < 0x38800000u;
    const unsigned digits = is_subnormal ? (size & 0x7fffffu) | 0x800000u : size - 0x38000000u;
    const int shift = is_subnormal ? min_i32(126 - (size >> 23), 25) : 13;
    const int rounded = (digits + (1u << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift;
    return (word >> 16 & 0x8000u) | (size > INFINITY_WORD ? 0x7e00 : min_i32(rounded, 0x7c00));
}

INLINE float tobf16_f32(float x) { return as_f32(widen_bf16(narrow_bf16(word_f32(x)))); }
INLINE float tof16_f32(float x) { return as_f32(widen_f16(narrow_f16(word_f32(x)))); }
