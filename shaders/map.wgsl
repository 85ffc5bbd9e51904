// One thread stores one element.

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let result = workgroup_of(group) * WORKGROUP + i32(thread);
    if result < argument(RESULTS) {
        let point = element(result, 0);
        if point.live {
            store(point.address, point.value);
        }
    }
}
