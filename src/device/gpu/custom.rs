//! The code around a custom operator's source, and its arguments.

use super::template::fill;
use crate::graph::kernel::{CustomLaunch, Launch};
use crate::graph::{Custom, MAX_CUSTOM_RANK};

const HEADER: usize = 4;
/// An offset, a length and a shape, as in `custom.wgsl` and `custom.cu`.
const PER_PORT: usize = 2 + MAX_CUSTOM_RANK;

pub(super) fn arguments(launch: &Launch, sizes: &CustomLaunch) -> Vec<i32> {
    let mut arguments = vec![0; HEADER];
    for (access, shape) in launch.accesses.iter().zip(&sizes.shapes) {
        arguments.extend([access.offset, shape.iter().product::<usize>() as i32]);
        arguments.extend((0..MAX_CUSTOM_RANK).map(|axis| shape.get(axis).map_or(1, |&n| n as i32)));
    }
    arguments
}

/// The holes that both languages have. Each `#` in `declaration` stands for a binding's number.
fn common_holes(bindings: &[usize], declaration: &str) -> Vec<(&'static str, String)> {
    let count = bindings.iter().max().map_or(0, |last| last + 1);
    let declarations = (0..count).map(|n| declaration.replace('#', &n.to_string()) + "\n");
    let arguments = HEADER + PER_PORT * bindings.len();
    vec![("BINDINGS", declarations.collect()), ("ARGUMENTS", arguments.to_string())]
}

/// `bindings` has the binding of each port.
#[cfg(feature = "wgpu")]
pub(in crate::device) fn custom_wgsl(definition: &Custom, bindings: &[usize]) -> String {
    let accessors =
        definition.ports().zip(bindings).enumerate().map(|(number, (port, binding))| {
            let mut template = include_str!("../../../shaders/custom_port.wgsl").to_owned();
            if number < definition.results() {
                template += include_str!("../../../shaders/custom_result.wgsl");
            }
            let (name, dtype) = (port.name.clone(), port.dtype.to_string());
            fill(
                &template,
                &[
                    ("NAME", name),
                    ("TYPE", dtype),
                    ("PORT", number.to_string()),
                    ("BINDING", binding.to_string()),
                ],
            )
        });
    let declaration =
        "@group(0) @binding(#) var<storage, read_write> tightrope_memory#: array<u32>;";
    let mut holes = common_holes(bindings, declaration);
    holes.push(("PORTS", accessors.collect()));
    let glue = fill(include_str!("../../../shaders/custom.wgsl"), &holes);
    format!("{}\n{glue}", definition.wgsl.as_deref().unwrap_or_default())
}

#[cfg(feature = "cuda")]
pub(in crate::device) fn custom_cuda(definition: &Custom, bindings: &[usize]) -> String {
    let (mut members, mut ports) = (String::new(), String::new());
    for (number, (port, binding)) in definition.ports().zip(bindings).enumerate() {
        let constness = if number < definition.results() { "" } else { "const " };
        let element = if port.dtype.is_float() { "float" } else { "int" };
        members += &format!("    Port<{constness}{element}> {};\n", port.name);
        ports += &format!("launch.port<{constness}{element}>(launch.memory{binding}, {number}), ");
    }
    let mut holes = common_holes(bindings, "    unsigned* memory#;");
    // The user's text goes in last, so that nothing in it is taken for a hole.
    let source = definition.cuda.clone().unwrap_or_default();
    holes.extend([("MEMBERS", members), ("PORTS", ports), ("SOURCE", source)]);
    fill(include_str!("../../../kernels/custom.cu"), &holes)
}
