// A 16-bit result. Another thread may be writing the other half of a word, so both use atomics.

@group(0) @binding(0) var<storage, read_write> memory0: array<atomic<u32>>;

fn word0(index: i32) -> u32 { return atomicLoad(&memory0[index]); }

fn store_half(address: i32, bits: u32) {
    let shift = 16u * u32(address & 1);
    let old = half_of(word0(address >> 1u), address);
    atomicXor(&memory0[address >> 1u], (old ^ bits) << shift);
}
