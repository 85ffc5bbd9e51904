//! Reading and writing at several indices that broadcast together, as Python's `x[i, j]` does.

use super::pointwise::joint_shape;
use crate::graph::{DType, shape};
use crate::tensor::{Operand, Tensor};

/// The options of [`Tensor::index_put_with`].
///
/// ```
/// use tightrope::{Device, IndexPut, Tensor};
///
/// let device = Device::cpu();
/// let [truth, guess] = [[0, 1, 1], [1, 1, 1]].map(|x| Tensor::from_vec(&device, x.to_vec(), [3]));
/// let options = IndexPut::new().accumulate(true);
/// let confusion = Tensor::full(&device, [2, 2], 0).index_put_with([&truth, &guess], 1, options);
/// assert_eq!(confusion.to_vec::<i32>()?, [0, 1, 0, 2]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct IndexPut {
    accumulate: bool,
}

impl IndexPut {
    /// Values replace what is there.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether values are added to what is there instead, duplicates in a fixed order.
    pub fn accumulate(mut self, accumulate: bool) -> Self {
        self.accumulate = accumulate;
        self
    }
}

impl Tensor {
    /// Python's `x[i, j]`: the elements at an index for each leading axis, with `None` for `:`.
    ///
    /// The indices broadcast together, and negative ones count from the end. Their shape takes the
    /// place of their axes if those are neighbours, and otherwise comes first.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let x = Tensor::arange(&device, 0..6).reshape([2, 3]);
    /// let [rows, columns] = [[0, 1], [-1, 0]].map(|x| Tensor::from_vec(&device, x.to_vec(), [2]));
    /// assert_eq!(x.index([&rows, &columns]).to_vec::<i32>()?, [2, 3]);
    /// assert_eq!(x.index([None, Some(&columns)]).to_vec::<i32>()?, [2, 0, 5, 3]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn index<'a>(
        &self,
        indices: impl IntoIterator<Item = impl Into<Option<&'a Self>>>,
    ) -> Self {
        let places = Places::new("index", self, &given(indices));
        places.table.index_select(places.axis as isize, &places.index).reshape(places.picked)
    }

    /// Python's `x[i, j] = values`, as a new tensor. The values broadcast to what
    /// [`index`](Self::index) would give. Of duplicates the last wins.
    ///
    /// The only index may be a mask of booleans instead, if each place gets the same values.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let (x, diagonal) = (Tensor::full(&device, [2, 2], 0), Tensor::arange(&device, 0..2));
    /// let y = x.index_put([&diagonal, &diagonal], &diagonal + 5);
    /// assert_eq!(y.to_vec::<i32>()?, [5, 0, 0, 6]);
    /// assert_eq!(y.index_put([&y.eq(0)], -1).to_vec::<i32>()?, [5, -1, -1, 6]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn index_put<'a>(
        &self,
        indices: impl IntoIterator<Item = impl Into<Option<&'a Self>>>,
        values: impl Operand,
    ) -> Self {
        self.index_put_with(indices, values, IndexPut::new())
    }

    /// [`index_put`](Self::index_put), with options.
    #[track_caller]
    pub fn index_put_with<'a>(
        &self,
        indices: impl IntoIterator<Item = impl Into<Option<&'a Self>>>,
        values: impl Operand,
        options: IndexPut,
    ) -> Self {
        let (indices, values) = (given(indices), self.written("index_put", values));
        if let [(axis, mask)] = indices[..]
            && mask.dtype() == DType::Bool
        {
            return self.put_at_mask(axis, mask, &values, options.accumulate);
        }
        let Places { table, axis, index, order, picked } = Places::new("index_put", self, &indices);
        let slices = fitted(&values, &picked).broadcast_to(&picked);
        let slices = slices.reshape(shape::with_axis(table.shape(), axis, index.numel()));
        let written = if options.accumulate {
            table.index_add(axis as isize, &index, &slices)
        } else if values.numel() == 1 {
            // All writers agree, so there is no need to find the last.
            let is_written = index.bincount(table.shape()[axis]).gt(0);
            table.replaced_where(&is_written.spread_along(axis, table.shape()), &values.squeeze(..))
        } else {
            table.index_copy(axis as isize, &index, &slices)
        };
        let unmerged: Vec<usize> = order.iter().map(|&axis| self.shape()[axis]).collect();
        written.reshape(unmerged).permute(shape::inverse(&order))
    }

    #[track_caller]
    fn put_at_mask(&self, axis: usize, mask: &Self, values: &Self, accumulate: bool) -> Self {
        let (own, end) = (self.shape(), axis + mask.rank());
        assert!(
            own.get(axis..end) == Some(mask.shape()),
            "index_put: mask {:?} does not fit {own:?} from axis {axis}",
            mask.shape()
        );
        // How many places there are depends on data, so the values cannot differ among them.
        let values = fitted(values, &[&own[..axis], &[1], &own[end..]].concat());
        let (before, after) = (&values.shape()[..axis], &values.shape()[axis + 1..]);
        let values = values.reshape([before, &vec![1; mask.rank()], after].concat());
        let mask = mask.reshape([mask.shape(), &vec![1; after.len()]].concat());
        self.replaced_where(&mask, &if accumulate { self + values } else { values })
    }
}

/// Each index with its axis.
fn given<'a>(
    indices: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>,
) -> Vec<(usize, &'a Tensor)> {
    let numbered = indices.into_iter().enumerate();
    numbered.filter_map(|(axis, index)| Some((axis, index.into()?))).collect()
}

/// `values` at the rank of a shape that they broadcast to. Leading axes of length one may be too many.
#[track_caller]
fn fitted(values: &Tensor, shape: &[usize]) -> Tensor {
    let padded = [&vec![1; shape.len()], values.shape()].concat();
    let (extra, own) = padded.split_at(values.rank());
    let fits =
        extra.iter().all(|&n| n == 1) && own.iter().zip(shape).all(|(&n, &to)| n == 1 || n == to);
    assert!(fits, "index_put: values {:?} do not broadcast to {shape:?}", values.shape());
    values.reshape(own)
}

/// Several indices as one, into their axes merged.
struct Places {
    table: Tensor,
    /// The table's merged axis.
    axis: usize,
    /// A vector of positions along it.
    index: Tensor,
    /// The order of the tensor's axes in the table.
    order: Vec<usize>,
    /// The shape of what the indices pick.
    picked: Vec<usize>,
}

impl Places {
    #[track_caller]
    fn new(operator: &str, x: &Tensor, indices: &[(usize, &Tensor)]) -> Self {
        let (Some(&(first, _)), Some(&(last, _))) = (indices.first(), indices.last()) else {
            panic!("{operator}: there is no index for {:?}", x.shape());
        };
        x.axis(operator, last);
        let (mut joint, mut length) = (Vec::new(), 1);
        for &(axis, index) in indices {
            index.expect_dtype(operator, "index", DType::I32);
            joint = joint_shape(operator, &joint, index.shape());
            length *= x.shape()[axis];
        }
        assert!(
            i32::try_from(length).is_ok(),
            "{operator}: the indexed axes of {:?} must have fewer than 2^31 elements together",
            x.shape()
        );

        let mut merged = from_start(indices[0].1, x.shape()[first]);
        for &(axis, index) in &indices[1..] {
            merged = merged * x.shape()[axis] as i32 + from_start(index, x.shape()[axis]);
        }
        let indexed: Vec<usize> = indices.iter().map(|&(axis, _)| axis).collect();
        let axis = if last - first < indices.len() { first } else { 0 };
        let mut order: Vec<usize> = (0..x.rank()).filter(|axis| !indexed.contains(axis)).collect();
        let others: Vec<usize> = order.iter().map(|&axis| x.shape()[axis]).collect();
        order.splice(axis..axis, indexed);
        let around = |middle: &[usize]| [&others[..axis], middle, &others[axis..]].concat();
        let table = x.permute(&order).reshape(around(&[length]));
        Self { table, axis, index: merged.flatten(0, -1), order, picked: around(&joint) }
    }
}

/// An index into an axis of `length`, counted from the start, and checked on its own: once merged with
/// others, one that is out of range would name another place.
#[track_caller]
fn from_start(index: &Tensor, length: usize) -> Tensor {
    let (flat, count) = (index.flatten(0, -1), length as i32);
    let wrapped = (flat.lt(0) & flat.ge(-count)).where_cond(&flat + count, &flat);
    let positions = Tensor::positions(index.device(), &[length]);
    positions.gather_aligned(0, &wrapped, true).reshape(index.shape())
}
