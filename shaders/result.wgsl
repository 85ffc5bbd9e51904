// The result is bound as words, because storing part of a vector may rewrite all of it.

@group(0) @binding(0) var<storage, read_write> memory0: array<u32>;

fn word0(address: i32) -> u32 { return memory0[address]; }
fn vector0(first: i32) -> vec4<u32> {
    return vec4(memory0[first], memory0[first + 1], memory0[first + 2], memory0[first + 3]);
}
