// One thread owns every address that its row can reach, and adds to them in order. So duplicates
// need no atomics, and their sum has the same bits every time.

fn merge_at(address: i32, value: u32, turn: i32) {
    memory0[address] = merge(memory0[address], value, turn);
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let result = workgroup_of(group) * WORKGROUP + i32(thread);
    if result < argument(RESULTS) {
        for (var term = 0; term < argument(TERMS); term++) {
            let p = points(result, term);
            /*{EACH point OF QUAD}*/ if p.live[point] { merge_at(p.address[point], p.values[point], QUAD * term + point); }
        }
    }
}
