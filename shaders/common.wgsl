// The memory and arguments of every kernel. `src/device/gpu` fills the holes and the arguments.

const WORKGROUP = 256;

// The points that a thread takes at a time. A small launch has one, and so more threads.
const QUAD = /*{QUAD}*/;

const FIRST_GROUP = 0;
const ACCUMULATE = 1;
const ZERO = 11;

// Everything is bound `read_write`: one buffer cannot be bound both ways in a dispatch, even in
// disjoint ranges. `memory0` holds the result.
/*{BINDINGS}*/

@group(0) @binding(100) var<uniform> arguments: array<vec4<i32>, /*{ARGUMENTS}*/ / 4>;

fn argument(n: i32) -> i32 {
    return arguments[n >> 2u][n & 3];
}

struct Quad {
    at: array<u32, QUAD>,
}

/*{LOADERS}*/

fn store(address: i32, word: u32) {
    /*{STORE}*/;
}

// A launch with more workgroups than a grid may have is made of several dispatches.
fn workgroup_of(id: vec3<u32>) -> i32 {
    return argument(FIRST_GROUP) + i32(id.x);
}
