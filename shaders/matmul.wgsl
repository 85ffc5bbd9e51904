// C = A B for any strides. A workgroup computes a tile of C from slabs of A and B that pass through
// workgroup memory, and each thread keeps some blocks of 4 x 4 results in registers.

const M = 2;
const N = 3;
const K = 4;
const C_ROW = 5;
const C_COLUMN = 6;
const A_ROW = 7;
const A_DEPTH = 8;
const B_DEPTH = 9;
const B_COLUMN = 10;

// The threads of a workgroup, and the blocks of a thread. Those lie a whole row or column of threads
// apart, so that neighbours read neighbouring quads.
const THREADS_DOWN = /*{THREADS_DOWN}*/;
const THREADS_ACROSS = /*{THREADS_ACROSS}*/;
const DOWN = /*{DOWN}*/;
const ACROSS = /*{ACROSS}*/;
const THREADS = THREADS_DOWN * THREADS_ACROSS;
const A_QUADS = THREADS_DOWN * DOWN;
const B_QUADS = THREADS_ACROSS * ACROSS;
const SLAB = 16;
// The running sums are set aside after this much depth, so that they never dwarf their terms.
const STRETCH = 1024;

// Four neighbouring rows of A, or columns of B, at each depth.
var<workgroup> a_slab: array<vec4<f32>, SLAB * A_QUADS>;
var<workgroup> b_slab: array<vec4<f32>, SLAB * B_QUADS>;

// The addresses at which C, A and B of one product in the batch start.
fn origins(batch: i32) -> vec3<i32> {
    /*{ORIGINS}*/
    return vec3(address0, address1, address2);
}

// What is stored for a result: itself, or what a map that follows the product makes of it.
fn epilogue(batch: i32, row: i32, column: i32, product: u32) -> u32 {
    /*{EXPRESSION}*/
    return value;
}

// A block of 4 x 4 elements of a factor. Each vector has the quad first, and then the depth.
struct Block {
    // Where it goes in the slab.
    place: vec2<i32>,
    first: i32,
    // Whether it is contiguous along the depth, and so is read the other way round.
    is_turned: bool,
    // The steps and the counts within a line that is read, and from one to the next.
    steps: vec2<i32>,
    counts: vec2<i32>,
}

// A slab's n-th block. Neighbours follow whichever way is contiguous.
fn block_of(n: i32, quads: i32, origin: i32, corner: vec2<i32>, ends: vec2<i32>, strides: vec2<i32>) -> Block {
    let is_turned = strides.y == 1;
    let place = select(vec2(n % quads, n / quads), vec2(n / (SLAB / 4), n % (SLAB / 4)), is_turned);
    let at = corner + 4 * place;
    let counts = min(ends - at, vec2(4));
    let first = origin + dot(at, strides);
    return Block(place, first, is_turned, select(strides, strides.yx, is_turned), select(counts, counts.yx, is_turned));
}

fn line_of(block: Block, line: i32) -> i32 {
    return block.first + min(line, block.counts.y - 1) * block.steps.y;
}

fn floats(quad: Quad) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(quad.at[0], quad.at[1], quad.at[2], quad.at[3]));
}

// A quad for each depth. Rows and columns past the edge repeat the last, and depths past it are zero.
fn by_depth(block: Block, lines: mat4x4<f32>) -> mat4x4<f32> {
    var quads = lines;
    if block.is_turned {
        quads = transpose(lines);
    }
    let depths = select(block.counts.y, block.counts.x, block.is_turned);
    /*{EACH depth OF QUAD}*/ quads[depth] = select(vec4<f32>(), quads[depth], depth < depths);
    return quads;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let thread = i32(index);
    let m = argument(M);
    let n = argument(N);
    let k = argument(K);
    let tiles_across = (n + 4 * B_QUADS - 1) / (4 * B_QUADS);
    let tiles_down = (m + 4 * A_QUADS - 1) / (4 * A_QUADS);
    let group = workgroup_of(id);
    let top = group / tiles_across % tiles_down * 4 * A_QUADS;
    let left = group % tiles_across * 4 * B_QUADS;
    let batch = group / (tiles_across * tiles_down);
    let origin = origins(batch);

    let row_quad = select(thread / THREADS_ACROSS, 0, THREADS_DOWN == 1);
    let column_quad = thread % THREADS_ACROSS;
    var sums: array<vec4<f32>, DOWN * ACROSS * 4>;
    // Only these are indexed by a variable, which keeps them out of the registers that `sums` needs.
    var results: array<vec4<f32>, DOWN * ACROSS * 4>;
    for (var start = 0; start < k; start += SLAB) {
        for (var number = thread; number < A_QUADS * SLAB / 4; number += THREADS) {
            let block = block_of(number, A_QUADS, origin.y, vec2(top, start), vec2(m, k), vec2(argument(A_ROW), argument(A_DEPTH)));
            var lines = mat4x4<f32>();
            if all(block.counts > vec2(0)) {
                /*{EACH line OF QUAD}*/ lines[line] = floats(load1(line_of(block, line), block.steps.x, block.counts.x));
            }
            let quads = by_depth(block, lines);
            /*{EACH depth OF QUAD}*/ a_slab[(4 * block.place.y + depth) * A_QUADS + block.place.x] = quads[depth];
        }
        // The other half of the threads go first, because they had least to do.
        for (var number = (thread + THREADS / 2) % THREADS; number < B_QUADS * SLAB / 4; number += THREADS) {
            let block = block_of(number, B_QUADS, origin.z, vec2(left, start), vec2(n, k), vec2(argument(B_COLUMN), argument(B_DEPTH)));
            var lines = mat4x4<f32>();
            if all(block.counts > vec2(0)) {
                /*{EACH line OF QUAD}*/ lines[line] = floats(load2(line_of(block, line), block.steps.x, block.counts.x));
            }
            let quads = by_depth(block, lines);
            /*{EACH depth OF QUAD}*/ b_slab[(4 * block.place.y + depth) * B_QUADS + block.place.x] = quads[depth];
        }
        workgroupBarrier();

        for (var depth = 0; depth < SLAB; depth++) {
            var a: array<vec4<f32>, DOWN>;
            var b: array<vec4<f32>, ACROSS>;
            /*{EACH i OF DOWN}*/ a[i] = a_slab[depth * A_QUADS + i * THREADS_DOWN + row_quad];
            /*{EACH j OF ACROSS}*/ b[j] = b_slab[depth * B_QUADS + j * THREADS_ACROSS + column_quad];
            /*{EACH i OF DOWN}*/ /*{EACH j OF ACROSS}*/ /*{EACH row OF QUAD}*/ sums[(i * 4 + row) * ACROSS + j] += a[i][row] * b[j];
        }
        workgroupBarrier();
        if start + SLAB >= k || (start + SLAB) % STRETCH == 0 {
            /*{EACH i OF DOWN}*/ /*{EACH j OF ACROSS}*/ /*{EACH row OF QUAD}*/ const at = (i * 4 + row) * ACROSS + j; results[at] += sums[at]; sums[at] = vec4<f32>();
        }
    }

    for (var number = 0; number < DOWN * ACROSS * 4; number++) {
        let row = top + 4 * (number / (4 * ACROSS) * THREADS_DOWN + row_quad) + number / ACROSS % 4;
        let first = left + 4 * (number % ACROSS * THREADS_ACROSS + column_quad);
        let quad = results[number];
        for (var column = first; row < m && column < min(first + 4, n); column++) {
            let address = origin.x + row * argument(C_ROW) + column * argument(C_COLUMN);
            var sum = quad[column - first];
            if argument(ACCUMULATE) != 0 {
                sum = add_unbiased(as_f32(/*{RESULT}*/), sum, 0);
            }
            store(address, epilogue(batch, row, column, word_f32(sum)));
        }
    }
}
