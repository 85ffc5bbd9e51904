// What surrounds a custom operator's source.

template <typename T> struct Port {
    T* data;
    int len;
    const int* size;

    __device__ T& operator[](int at) const { return data[at]; }
};

struct Tensors {
/*{MEMBERS}*/
};

#line 1 "your kernel"
/*{SOURCE}*/
#line 1 "tightrope's entry point"

struct TightropeLaunch {
/*{BINDINGS}*/
    // The first block, and then eight numbers for each tensor: its offset, its length and its shape.
    int arguments[/*{ARGUMENTS}*/];

    template <typename T> __device__ Port<T> port(unsigned* memory, int number) const {
        const int* fields = arguments + 4 + 8 * number;
        return {reinterpret_cast<T*>(memory) + fields[0], fields[1], fields + 2};
    }
};

extern "C" __global__ void __launch_bounds__(256) run(const TightropeLaunch launch) {
    kernel(Tensors{/*{PORTS}*/}, launch.arguments[0] + blockIdx.x, threadIdx.x);
}
