// Several maps and reductions in one launch. A block takes a few rows through all of them, so each
// row comes from memory once and is then in the block's cache. This is how a norm, a softmax and an
// optimizer's update take one pass.

#define KERNEL INLINE void stage

/*{STAGES}*/

struct Chain {
/*{MEMBERS}*/
};

// A stage may read what any thread of its block wrote before.
#define RUN(number) stage##number::stage(chain.launch##number), __syncthreads()

extern "C" __global__ void __launch_bounds__(256, 2) run(const Chain chain) {
/*{CALLS}*/
}
