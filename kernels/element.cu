// The fused expression at one point of a loop nest.

constexpr int RESULTS = 2;
constexpr int TERMS = 3;

struct Element {
    unsigned value;
    // Where in `memory0` the value belongs.
    int address;
    // False if the point indexes a piece that another launch binds.
    bool live;
};

struct Launch : Operands {
    INLINE Element element(int result, int term) const;
};

// `result` counts along the parallel axes, and `term` along the serial ones.
INLINE Element Launch::element(int result, int term) const {
    /*{EXPRESSION}*/
    return {value, address, live};
}

constexpr unsigned IDENTITY = /*{IDENTITY}*/;

INLINE unsigned combine(unsigned a, unsigned b) { return /*{COMBINE}*/; }
