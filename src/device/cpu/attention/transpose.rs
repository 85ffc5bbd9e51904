//! Turning rows into lanes, and back.

/// Makes each row of `from` a column of `to`. Both are dense, and `from` has rows of `width`.
pub(super) fn transpose(from: &[f32], width: usize, to: &mut [f32]) {
    assert_eq!(from.len(), to.len());
    let height = from.len().checked_div(width).unwrap_or(0);
    let [done_rows, done_columns] = patches(from, [height, width], to);
    for row in 0..height {
        for column in if row < done_rows { done_columns } else { 0 }..width {
            to[column * height + row] = from[row * width + column];
        }
    }
}

/// Transposes what fills whole registers, and returns how many rows and columns that covers.
#[cfg(target_arch = "x86_64")]
fn patches(from: &[f32], shape: [usize; 2], to: &mut [f32]) -> [usize; 2] {
    if !is_x86_feature_detected!("avx") {
        return [0; 2];
    }
    // SAFETY: the processor has AVX.
    unsafe { patches_with_avx(from, shape, to) }
}

#[cfg(not(target_arch = "x86_64"))]
fn patches(_: &[f32], _: [usize; 2], _: &mut [f32]) -> [usize; 2] {
    [0; 2]
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn patches_with_avx(from: &[f32], [height, width]: [usize; 2], to: &mut [f32]) -> [usize; 2] {
    use std::arch::x86_64::{__m128, _mm256_set_m128, _mm256_unpackhi_ps, _mm256_unpacklo_ps};

    const HEIGHT: usize = 8;
    const WIDTH: usize = 4;
    let covered = [height / HEIGHT * HEIGHT, width / WIDTH * WIDTH];
    for top in (0..covered[0]).step_by(HEIGHT) {
        for left in (0..covered[1]).step_by(WIDTH) {
            let quad = |row: usize| -> __m128 {
                bytemuck::pod_read_unaligned(bytemuck::cast_slice(
                    &from[(top + row) * width + left..][..WIDTH],
                ))
            };
            // Each half of a register turns four rows of its own, in two rounds of zipping.
            let pair = |row: usize| _mm256_set_m128(quad(row + HEIGHT / 2), quad(row));
            let zip = |a, b| [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)];
            let (even, odd) = (zip(pair(0), pair(2)), zip(pair(1), pair(3)));
            let columns: [[f32; HEIGHT]; WIDTH] =
                bytemuck::cast([zip(even[0], odd[0]), zip(even[1], odd[1])]);
            for (n, column) in columns.iter().enumerate() {
                to[(left + n) * height + top..][..HEIGHT].copy_from_slice(column);
            }
        }
    }
    covered
}
