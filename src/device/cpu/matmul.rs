//! Products, as single-threaded `gemm` calls on disjoint blocks of the result.

use std::cell::RefCell;

use rayon::prelude::*;

use super::loops::WORK_PER_TASK;
use super::memory::Words;
use super::narrow::Narrow;
use crate::graph::DType;
use crate::graph::kernel::{Kernel, Launch, Operand};

/// Blocks start at multiples of this, so that only a matrix's edge has partial SIMD tiles.
const BLOCK_STEP: usize = 64;
/// 16-bit matrices are widened in squares of this side, so a thread needs 3 MiB for them.
const PANEL: usize = 512;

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
        let [c, a, b] = [(0, m_axis, n_axis), (1, m_axis, k_axis), (2, k_axis, n_axis)].map(
            |(operand, down, across)| {
                let (access, Operand { binding, narrow, .. }) =
                    (&launch.accesses[operand], kernel.operands[operand]);
                let steps = access.strides.iter().zip(&position);
                let offset: i64 = steps.map(|(&stride, &at)| i64::from(stride) * at as i64).sum();
                Matrix {
                    memory: bindings[binding.expect("a factor has a binding")],
                    narrow,
                    first: (i64::from(access.offset) + offset) as i32,
                    strides: [access.strides[down], access.strides[across]],
                }
            },
        );
        let sizes = [rows.min(m - position[m_axis]), columns.min(n - position[n_axis]), k];
        // SAFETY: the verifier has shown that all three matrices lie inside their bindings, and that
        // the result overlaps neither factor. Tasks write disjoint blocks of it.
        unsafe {
            match [c, a, b].iter().any(|matrix| matrix.narrow.is_some()) {
                true => multiply_by_panels(sizes, [c, a, b], launch.accumulate),
                false => gemm(sizes, [c, a, b].map(Matrix::wide), launch.accumulate),
            }
        }
    };
    let tasks = 0..matrices * blocks[0] * blocks[1];
    if threads == 1 { tasks.for_each(multiply) } else { tasks.into_par_iter().for_each(multiply) }
}

/// The first element of an `f32` matrix, and its strides down and across.
type Wide = (*mut f32, [isize; 2]);

/// # Safety
/// `c` must be `m × n`, `a` `m × k` and `b` `k × n`, and nothing else may use `c` meanwhile.
#[rustfmt::skip]
unsafe fn gemm([m, n, k]: [usize; 3], [c, a, b]: [Wide; 3], accumulate: bool) {
    // SAFETY: passed on to the caller.
    unsafe {
        gemm::gemm(
            m, n, k,
            c.0, c.1[1], c.1[0], accumulate,
            a.0, a.1[1], a.1[0],
            b.0, b.1[1], b.1[0],
            1.0, 1.0, false, false, false, gemm::Parallelism::None,
        );
    }
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    memory: Words<'a>,
    narrow: Option<DType>,
    first: i32,
    strides: [i32; 2],
}

/// What a [`Matrix::panel`] does with its 16-bit elements.
#[derive(Clone, Copy)]
enum Conversion {
    None,
    Widen,
    Round,
}

impl Matrix<'_> {
    fn wide(self) -> Wide {
        let first = self.memory.as_ptr().cast::<f32>().wrapping_offset(self.first as isize);
        (first, self.strides.map(|stride| stride as isize))
    }

    /// The `f32` form of a block: the block itself, or its stand-in in `panel` if it is 16-bit.
    ///
    /// # Safety
    /// The block must be inside the matrix, and free of races.
    unsafe fn panel(
        self,
        corner: [usize; 2],
        sizes: [usize; 2],
        panel: &mut Vec<u32>,
        conversion: Conversion,
    ) -> Wide {
        let first =
            self.first + corner[0] as i32 * self.strides[0] + corner[1] as i32 * self.strides[1];
        let Some(dtype) = self.narrow else { return Self { first, ..self }.wide() };
        // The panel's lines run the way that the matrix's do.
        let along = usize::from(self.strides[0] != 1 || sizes[0] == 1);
        let narrow = Narrow { memory: self.memory, dtype };
        panel.resize(panel.len().max(sizes[0] * sizes[1]), 0);
        for (line, number) in panel.chunks_mut(sizes[along]).zip(0..sizes[1 - along] as i32) {
            let (start, step) = (first + number * self.strides[1 - along], self.strides[along]);
            // SAFETY: passed on to the caller.
            unsafe {
                match conversion {
                    Conversion::None => break,
                    Conversion::Widen => narrow.load(start, step, line),
                    Conversion::Round => narrow.store(start, step, line),
                }
            }
        }
        let mut strides = [sizes[along] as isize; 2];
        strides[along] = 1;
        (panel.as_mut_ptr().cast(), strides)
    }
}

/// # Safety
/// As for [`gemm`]. A 16-bit result is never accumulated into.
unsafe fn multiply_by_panels([m, n, k]: [usize; 3], [c, a, b]: [Matrix; 3], accumulate: bool) {
    thread_local! {
        static PANELS: RefCell<[Vec<u32>; 3]> = RefCell::default();
    }
    let parts = |len: usize| (0..len).step_by(PANEL).map(move |at| (at, PANEL.min(len - at)));
    let blocks = parts(m).flat_map(|rows| parts(n).map(move |columns| (rows, columns)));
    PANELS.with_borrow_mut(|[c_panel, a_panel, b_panel]| {
        for ((top, rows), (left, columns)) in blocks {
            // SAFETY: the blocks lie inside their matrices, and each panel holds its block.
            unsafe {
                let sums = c.panel([top, left], [rows, columns], c_panel, Conversion::None);
                for (start, depth) in parts(k) {
                    let a = a.panel([top, start], [rows, depth], a_panel, Conversion::Widen);
                    let b = b.panel([start, left], [depth, columns], b_panel, Conversion::Widen);
                    gemm([rows, columns, depth], [sums, a, b], accumulate || start > 0);
                }
                c.panel([top, left], [rows, columns], c_panel, Conversion::Round);
            }
        }
    });
}
