// C = A B for any strides. A workgroup computes a 64 x 64 tile of C from slabs of A and B that
// pass through workgroup memory, and each thread keeps 4 x 4 results in registers.

const M = 2;
const N = 3;
const K = 4;
const C_ROW = 5;
const C_COLUMN = 6;
const A_ROW = 7;
const A_DEPTH = 8;
const B_DEPTH = 9;
const B_COLUMN = 10;

const TILE = 64;
const QUADS = TILE / 4;
const SLAB = 16;

// Four neighbouring rows of A, or columns of B, at each depth. The extra quad staggers the banks.
const PITCH = QUADS + 1;
var<workgroup> a_slab: array<vec4<f32>, SLAB * PITCH>;
var<workgroup> b_slab: array<vec4<f32>, SLAB * PITCH>;

// The addresses at which C, A and B of one product in the batch start.
fn origins(batch: i32) -> vec3<i32> {
    /*{EXPRESSION}*/
    return vec3(address0, address1, address2);
}

// An element of each matrix, as the bits of an f32.
fn c_at(address: i32) -> u32 { return /*{RESULT}*/; }
fn a_at(address: i32) -> u32 { return /*{LEFT}*/; }
fn b_at(address: i32) -> u32 { return /*{RIGHT}*/; }

// The quad and the depth that a thread loads. Neighbours take whichever is contiguous.
fn loader(thread: i32, depth_stride: i32) -> vec2<i32> {
    let place = vec2(thread % QUADS, thread / QUADS);
    return select(place, place.yx, depth_stride == 1);
}

fn store_row(address: i32, row: i32, column: i32, sums: vec4<f32>) {
    for (var j = 0; j < 4; j++) {
        if row < argument(M) && column + j < argument(N) {
            let at = address + row * argument(C_ROW) + (column + j) * argument(C_COLUMN);
            var sum = sums[j];
            if argument(ACCUMULATE) != 0 {
                sum += as_f32(c_at(at));
            }
            store(at, word_f32(sum));
        }
    }
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let thread = i32(index);
    let k = argument(K);
    let across = (argument(N) + TILE - 1) / TILE;
    let down = (argument(M) + TILE - 1) / TILE;
    let group = workgroup_of(id);
    let top = group / across % down * TILE;
    let left = group % across * TILE;
    let origin = origins(group / (across * down));

    // Rows and columns past the edge repeat the last one, and their results are not stored.
    let a_place = loader(thread, argument(A_DEPTH));
    let b_place = loader(thread, argument(B_DEPTH));
    let quad = vec4(0, 1, 2, 3);
    let a_rows = origin.y + min(top + 4 * a_place.x + quad, vec4(argument(M) - 1)) * argument(A_ROW);
    let b_columns =
        origin.z + min(left + 4 * b_place.x + quad, vec4(argument(N) - 1)) * argument(B_COLUMN);

    let row_quad = thread / QUADS;
    let column_quad = thread % QUADS;
    var sums0 = vec4<f32>();
    var sums1 = vec4<f32>();
    var sums2 = vec4<f32>();
    var sums3 = vec4<f32>();
    for (var start = 0; start < k; start += SLAB) {
        var a_words = vec4<u32>();
        if start + a_place.y < k {
            let at = a_rows + (start + a_place.y) * argument(A_DEPTH);
            a_words = vec4(a_at(at.x), a_at(at.y), a_at(at.z), a_at(at.w));
        }
        var b_words = vec4<u32>();
        if start + b_place.y < k {
            let at = b_columns + (start + b_place.y) * argument(B_DEPTH);
            b_words = vec4(b_at(at.x), b_at(at.y), b_at(at.z), b_at(at.w));
        }
        a_slab[a_place.y * PITCH + a_place.x] = bitcast<vec4<f32>>(a_words);
        b_slab[b_place.y * PITCH + b_place.x] = bitcast<vec4<f32>>(b_words);
        workgroupBarrier();

        for (var depth = 0; depth < SLAB; depth++) {
            let a = a_slab[depth * PITCH + row_quad];
            let b = b_slab[depth * PITCH + column_quad];
            sums0 += a.x * b;
            sums1 += a.y * b;
            sums2 += a.z * b;
            sums3 += a.w * b;
        }
        workgroupBarrier();
    }

    let row = top + 4 * row_quad;
    let column = left + 4 * column_quad;
    store_row(origin.x, row, column, sums0);
    store_row(origin.x, row + 1, column, sums1);
    store_row(origin.x, row + 2, column, sums2);
    store_row(origin.x, row + 3, column, sums3);
}
