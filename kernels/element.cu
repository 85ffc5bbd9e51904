// The fused expression at four neighbouring points of a loop nest. The host chooses the axis along
// which they lie, so that most operands take one 16-byte access.

constexpr int RESULTS = 2;
constexpr int TERMS = 3;
constexpr int QUAD = 4;

#define EACH(point) _Pragma("unroll") for (int point = 0; point < QUAD; point++)

struct alignas(16) Quad {
    unsigned at[QUAD];
};

// Bindings are aligned, so the address alone tells whether an access is.
INLINE bool is_vector(int first, int step, int count) { return step == 1 && count == QUAD && (first & 3) == 0; }

// How a quad lies in memory: as words, or as 16-bit floats.
struct Words {
    static INLINE unsigned get(const unsigned* memory, int address) { return memory[address]; }

    static INLINE Quad get_vector(const unsigned* memory, int first) {
        const uint4 words = *reinterpret_cast<const uint4*>(memory + first);
        return {{words.x, words.y, words.z, words.w}};
    }

    static INLINE void set_vector(unsigned* memory, int first, const Quad& quad) {
        *reinterpret_cast<uint4*>(memory + first) = {quad.at[0], quad.at[1], quad.at[2], quad.at[3]};
    }
};

template <unsigned widen(unsigned), unsigned narrow(unsigned)> struct Halves {
    static INLINE unsigned get(const unsigned* memory, int address) {
        return widen(half_of(memory[address >> 1], address));
    }

    static INLINE Quad get_vector(const unsigned* memory, int first) {
        const uint2 words = *reinterpret_cast<const uint2*>(memory + (first >> 1));
        return {{widen(words.x & 0xffffu), widen(words.x >> 16), widen(words.y & 0xffffu), widen(words.y >> 16)}};
    }

    static INLINE void set_vector(unsigned* memory, int first, const Quad& quad) {
        *reinterpret_cast<uint2*>(memory + (first >> 1)) = {
            narrow(quad.at[0]) | narrow(quad.at[1]) << 16, narrow(quad.at[2]) | narrow(quad.at[3]) << 16};
    }
};

// Points past `count` repeat the last one.
template <typename Layout> INLINE Quad load(const unsigned* memory, int first, int step, int count) {
    if (is_vector(first, step, count)) return Layout::get_vector(memory, first);
    Quad quad;
    if (step == 0) {
        const unsigned word = Layout::get(memory, first);
        EACH(point) quad.at[point] = word;
    } else {
        EACH(point) quad.at[point] = Layout::get(memory, advance(first, min_i32(point, count - 1), step));
    }
    return quad;
}

struct Points {
    Quad values;
    // Where in `memory0` each value belongs.
    int address[QUAD];
    // False past the end of the axis, or if the point indexes a piece that another launch binds.
    bool live[QUAD];
    // How many are inside the axis.
    int count;
};

struct Launch : Operands {
    INLINE Points points(int result, int term) const;

    // A division, by the reciprocal and the shift that the host has put at `at`.
    INLINE int quotient_by(int n, int at) const {
        return (__umulhi(n, argument(at)) + n) >> argument(at + 1);
    }
};

// `result` counts along the parallel axes, and `term` along the serial ones.
INLINE Points Launch::points(int result, int term) const {
    /*{LOADS}*/
    Points out;
    out.count = count;
    EACH(point) {
    /*{EXPRESSION}*/
    out.values.at[point] = value;
    out.address[point] = address;
    out.live[point] = live && point < count;
    }
    return out;
}

constexpr unsigned IDENTITY = /*{IDENTITY}*/;

INLINE unsigned combine(unsigned a, unsigned b) { return /*{COMBINE}*/; }
