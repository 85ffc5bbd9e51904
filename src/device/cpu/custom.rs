//! Lends a launch's memory to a custom operator's function.

use super::memory::Words;
use crate::graph::kernel::{Kernel, Launch};
use crate::graph::{CpuLaunch, Named};

/// # Safety
/// The launch must have passed the verifier, and nothing else may use its bindings meanwhile.
pub(super) unsafe fn run(kernel: &Kernel, launch: &Launch, bindings: &[Words]) {
    let (Some(definition), Some(sizes)) = (&kernel.custom, &launch.custom) else {
        unreachable!("a custom launch has a definition and shapes");
    };
    let (mut shapes, mut inputs, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
    for (position, (port, shape)) in definition.ports().zip(&sizes.shapes).enumerate() {
        let memory = bindings[kernel.operands[position].binding.expect("a port has a binding")];
        let (start, len) = (launch.accesses[position].offset as usize, shape.iter().product());
        shapes.push((&port.name[..], shape.clone()));
        // SAFETY: the verifier has shown that each result has a binding that overlaps no other.
        unsafe {
            match position < definition.results() {
                true => {
                    outputs.push((&port.name[..], Some((port.dtype, memory.slice_mut(start, len)))))
                }
                false => inputs.push((&port.name[..], (port.dtype, memory.slice(start, len)))),
            }
        }
    }
    let function = definition.cpu.expect("planning refuses an operator without a function");
    function(CpuLaunch { shapes: Named(shapes), inputs: Named(inputs), outputs: Named(outputs) });
}
