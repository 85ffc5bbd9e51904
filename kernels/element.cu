// The fused expression at four neighbouring points of a loop nest. The host chooses the axis along
// which they lie, so that most operands take one 16-byte access.

constexpr int RESULTS = 2;
constexpr int TERMS = 3;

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

// As `combine`, where `a` may hold any number of terms already.
INLINE unsigned merge(unsigned a, unsigned b, int turn) { return /*{MERGE}*/; }
