// The memory and arguments of every kernel. `src/device/gpu` fills the holes and the arguments.

constexpr int WORKGROUP = 256;

constexpr int FIRST_GROUP = 0;
constexpr int ACCUMULATE = 1;

// A kernel's only parameter. `memory0` holds the result.
struct Operands {
/*{BINDINGS}*/
    int arguments[/*{ARGUMENTS}*/];

    INLINE int argument(int n) const { return arguments[n]; }

    INLINE void store(int address, unsigned word) const { /*{STORE}*/; }

    // A launch with more blocks than a grid may have is made of several.
    INLINE int workgroup() const { return argument(FIRST_GROUP) + blockIdx.x; }
};

// Asking for only two blocks at once keeps the assembler from spilling registers to fit more.
#ifndef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(WORKGROUP, 2) run
#endif
