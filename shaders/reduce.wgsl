// A power of two of threads, the lanes, share each result. They are neighbours when the terms are
// contiguous, and far apart when the results are, so that loads coalesce either way.

const LANES = 4;
const LANES_ARE_ADJACENT = 5;

var<workgroup> totals: array<u32, WORKGROUP>;

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let thread = i32(index);
    let lanes = argument(LANES);
    let rows = WORKGROUP / lanes;
    let adjacent = argument(LANES_ARE_ADJACENT) != 0;
    let lane = select(thread / rows, thread % lanes, adjacent);
    let result = workgroup_of(group) * rows + select(thread % rows, thread / lanes, adjacent);
    let has_result = result < argument(RESULTS);

    var total = IDENTITY;
    if has_result {
        for (var term = lane; term < argument(TERMS); term += lanes) {
            let point = element(result, term);
            total = combine(total, select(IDENTITY, point.value, point.live));
        }
    }

    for (var distance = lanes / 2; distance > 0; distance /= 2) {
        // The upper half hands over to the lower, whose slots nobody has read yet.
        if lane >= distance && lane < 2 * distance {
            totals[thread] = total;
        }
        workgroupBarrier();
        if lane < distance {
            total = combine(total, totals[thread + distance * select(rows, 1, adjacent)]);
        }
    }

    if has_result && lane == 0 {
        let address = element(result, 0).address;
        if argument(ACCUMULATE) != 0 {
            total = combine(memory0[address], total);
        }
        memory0[address] = total;
    }
}
