//! Products, as single-threaded `gemm` calls on disjoint blocks of the result.

use rayon::prelude::*;

use super::loops::WORK_PER_TASK;
use super::memory::Words;
use crate::graph::kernel::{Kernel, Launch};

/// Blocks start at multiples of this, so that only a matrix's edge has partial SIMD tiles.
const BLOCK_STEP: usize = 64;

/// # Safety
/// The launch must have passed the verifier, and nothing else may use its bindings meanwhile.
pub(super) unsafe fn run(kernel: &Kernel, launch: &Launch, bindings: &[Words]) {
    let (batch, &[m, n, k]) = launch.extents.split_last_chunk().expect("a product has three axes");
    let [m_axis, n_axis, k_axis] = [0, 1, 2].map(|axis| batch.len() + axis);
    let matrices: usize = batch.iter().product();

    // Cut the longer side until every thread has a block.
    let threads = if launch.work > 16 * WORK_PER_TASK { rayon::current_num_threads() } else { 1 };
    let wanted =
        if matrices >= 4 * threads || matrices.is_multiple_of(threads) { 1 } else { threads };
    let mut cuts = [1, 1];
    while cuts[0] * cuts[1] < wanted {
        cuts[usize::from(n / cuts[1] > m / cuts[0])] *= 2;
    }
    let [rows, columns] =
        [m.div_ceil(cuts[0]), n.div_ceil(cuts[1])].map(|side| side.next_multiple_of(BLOCK_STEP));
    let blocks = [m.div_ceil(rows), n.div_ceil(columns)];

    let multiply = |mut task: usize| {
        let mut position = vec![0; launch.extents.len()];
        let counts = batch.iter().chain(&blocks);
        for (position, count) in position[..k_axis].iter_mut().rev().zip(counts.rev()) {
            (task, *position) = (task / count, task % count);
        }
        position[m_axis] *= rows;
        position[n_axis] *= columns;
        let [c, a, b] = [0, 1, 2].map(|operand| {
            let access = &launch.accesses[operand];
            let steps = access.strides.iter().zip(&position);
            let offset: isize = steps.map(|(&stride, &at)| stride as isize * at as isize).sum();
            let memory =
                bindings[kernel.operands[operand].binding.expect("a factor has a binding")];
            memory.as_ptr().cast::<f32>().wrapping_offset(access.offset as isize + offset)
        });
        let stride = |operand: usize, axis: usize| launch.accesses[operand].strides[axis] as isize;
        // SAFETY: the verifier has shown that all three matrices lie inside their bindings, and that
        // the result overlaps neither factor. Tasks write disjoint blocks of it.
        unsafe {
            #[rustfmt::skip]
            gemm::gemm(
                rows.min(m - position[m_axis]), columns.min(n - position[n_axis]), k,
                c, stride(0, n_axis), stride(0, m_axis), launch.accumulate,
                a, stride(1, k_axis), stride(1, m_axis),
                b, stride(2, n_axis), stride(2, k_axis),
                1.0, 1.0, false, false, false, gemm::Parallelism::None,
            );
        }
    };
    let tasks = 0..matrices * blocks[0] * blocks[1];
    if threads == 1 { tasks.for_each(multiply) } else { tasks.into_par_iter().for_each(multiply) }
}
