// A result is bound as words, because storing part of a vector may rewrite all of it.

@group(0) @binding(#) var<storage, read_write> memory#: array<u32>;

fn word#(address: i32) -> u32 { return memory#[address]; }
fn vector#(first: i32) -> vec4<u32> {
    return vec4(memory#[first], memory#[first + 1], memory#[first + 2], memory#[first + 3]);
}
