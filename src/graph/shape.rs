//! Arithmetic on shapes, and how a value is cut into contiguous pieces.

/// Row-major strides.
pub(crate) fn strides(shape: &[usize]) -> Vec<i64> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as i64;
    }
    strides
}

/// NumPy's broadcast of two shapes, if they have one.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let rank = a.len().max(b.len());
    let at = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |own| shape[own])
    };
    (0..rank)
        .map(|axis| match (at(a, axis), at(b, axis)) {
            (x, 1) | (1, x) => Some(x),
            (x, y) => (x == y).then_some(x),
        })
        .collect()
}

/// `shape` with one axis changed.
pub(crate) fn with_axis(shape: &[usize], axis: usize, length: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = length;
    shape
}

/// The permutation that swaps the last two of `rank` axes.
pub(crate) fn transposition(rank: usize) -> Vec<usize> {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}

/// Boundaries, from zero to the element count, that cut a value into pieces of at most `limit`
/// elements.
///
/// A piece is a power of two of whole rows, on the outermost axis whose rows fit. So the cuts of
/// values that share an axis nest, whatever their widths, and the kernels between them stay large.
pub(crate) fn cuts(shape: &[usize], limit: usize) -> Vec<usize> {
    let len: usize = shape.iter().product();
    if len <= limit {
        return if len == 0 { vec![0] } else { vec![0, len] };
    }
    let mut row = 1;
    let mut span = 1;
    for &length in shape.iter().rev() {
        (row, span) = (span, span * length);
        if span > limit {
            break;
        }
    }
    let piece = row << (limit / row).ilog2();
    let starts = (0..len).step_by(span).flat_map(|base| (base..base + span).step_by(piece));
    starts.chain([len]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_fall_on_whole_rows() {
        assert_eq!(cuts(&[5, 3], 100), [0, 15]);
        assert_eq!(cuts(&[5, 3], 10), [0, 6, 12, 15]);
        assert_eq!(cuts(&[2, 5], 4), [0, 4, 5, 9, 10]);
        assert_eq!(cuts(&[0, 3], 4), [0]);
        assert_eq!(cuts(&[], 4), [0, 1]);
    }
}
