//! Padding, joining and triangles. Like views they take no memory, but they choose between sources.

use crate::graph::shape::with_axis;
use crate::graph::{Derivative, Op};
use crate::tensor::{Operand, Tensor};

impl Tensor {
    /// Adds zeros before and after `axis`.
    #[track_caller]
    pub fn pad(&self, axis: isize, before: usize, after: usize) -> Self {
        let axis = self.axis("pad", axis);
        let length = self.shape()[axis].saturating_add(before).saturating_add(after);
        assert!(i32::try_from(length).is_ok(), "pad: a padded axis must be shorter than 2^31");
        self.apply(Op::Pad { axis, before }, &with_axis(self.shape(), axis, length))
    }

    /// Adds `value` before and after `axis`.
    #[track_caller]
    pub fn pad_with(&self, axis: isize, before: usize, after: usize, value: impl Operand) -> Self {
        let padded = self.pad(axis, before, after);
        let position = padded.positions_along(self.axis("pad", axis));
        let end = before + self.size(axis);
        padded.masked_fill(&(position.lt(before as i32) | position.ge(end as i32)), value)
    }

    /// Joins tensors along an axis that they have.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::arange(&Device::cpu(), 0..2);
    /// assert_eq!(Tensor::cat([&x, &(&x + 5)], 0).to_vec::<i32>()?, [0, 1, 5, 6]);
    ///
    /// let parts: Vec<Tensor> = x.split(1, 0);
    /// assert_eq!(Tensor::cat(&parts, 0).shape(), [2]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn cat<'a>(tensors: impl IntoIterator<Item = &'a Self>, axis: isize) -> Self {
        let mut parts: Vec<Self> = tensors.into_iter().cloned().collect();
        assert!(!parts.is_empty(), "cat: there are no tensors");
        // As in PyTorch, an empty vector joins anything.
        if let Some(model) = parts.iter().find(|part| part.rank() > 1) {
            let nothing = with_axis(model.shape(), model.axis("cat", axis), 0);
            for part in parts.iter_mut().filter(|part| part.shape() == [0]) {
                *part = part.reshape(&nothing);
            }
        }
        let position = parts[0].axis("cat", axis);
        let (first, across) = (parts[0].shape(), |shape| with_axis(shape, position, 0));
        for part in &parts {
            let fits = part.rank() == first.len() && across(part.shape()) == across(first);
            assert!(fits, "cat: shapes {first:?} and {:?} differ off axis {axis}", part.shape());
        }
        let dtype = parts[0].dtype();
        let is_uniform = parts.iter().all(|part| part.dtype() == dtype);
        // Joining in pairs keeps the work for each element logarithmic in the number of parts.
        while parts.len() > 1 {
            let mut joined = Vec::new();
            for pair in parts.chunks(2) {
                joined.push(match pair {
                    [a, b] => {
                        let (a_size, b_size) = (a.size(axis), b.size(axis));
                        let (a, b) = (a.pad(axis, 0, b_size), b.pad(axis, a_size, 0));
                        a.positions_along(position).lt(a_size as i32).where_cond(a, b)
                    }
                    _ => pair[0].clone(),
                });
            }
            parts = joined;
        }
        let joined = parts.remove(0);
        if !is_uniform || joined.dtype() == dtype {
            return joined;
        }
        let op = Op::Alias(Derivative::Unrounded);
        joined.derive(op, &[&joined.cast(dtype), &joined], joined.shape(), dtype)
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack<'a>(tensors: impl IntoIterator<Item = &'a Self>, axis: isize) -> Self {
        let mut parts = Vec::new();
        for tensor in tensors {
            parts.push(tensor.unsqueeze(axis));
        }
        Self::cat(&parts, axis)
    }

    /// Zeroes what lies above a diagonal of the last two axes. Diagonal 0 is the main one.
    #[track_caller]
    pub fn tril(&self, diagonal: i32) -> Self {
        self.diagonals("tril").le(diagonal).where_cond(self, self.zeros_like())
    }

    /// Zeroes what lies below a diagonal of the last two axes. Diagonal 0 is the main one.
    #[track_caller]
    pub fn triu(&self, diagonal: i32) -> Self {
        self.diagonals("triu").ge(diagonal).where_cond(self, self.zeros_like())
    }

    /// Each element's column minus its row.
    #[track_caller]
    pub(in crate::tensor) fn diagonals(&self, operator: &str) -> Self {
        let rows = self.positions_along(self.axis(operator, -2));
        self.positions_along(self.rank() - 1) - rows
    }
}
