@group(0) @binding(#) var<storage, read_write> memory#: array<vec4<u32>>;
fn word#(address: i32) -> u32 { return memory#[address >> 2u][address & 3]; }
fn vector#(first: i32) -> vec4<u32> { return memory#[first >> 2u]; }
