// What follows a custom operator's source. It comes last, so that errors keep their line numbers.

/*{BINDINGS}*/
// The first workgroup, and then two vectors for each tensor: its offset, its length and its shape.
@group(0) @binding(100) var<uniform> tightrope_arguments: array<vec4<u32>, /*{ARGUMENTS}*/ / 4>;

fn tightrope_argument(port: u32, field: u32) -> u32 {
    return tightrope_arguments[1u + 2u * port + field / 4u][field % 4u];
}

@compute @workgroup_size(256)
fn tightrope_main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    kernel(tightrope_arguments[0].x + id.x, thread);
}

/*{PORTS}*/
