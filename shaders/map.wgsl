// One thread stores one quad.

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let result = workgroup_of(group) * WORKGROUP + i32(thread);
    if result < argument(RESULTS) {
        let p = points(result, 0);
        /*{EACH point OF QUAD}*/ if p.live[point] { store(p.address[point], p.values[point]); }
    }
}
