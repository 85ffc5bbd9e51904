//! The grouped product of a mixture of experts.
//!
//! Each group is padded to whole blocks of rows. However the rows are grouped, a fixed number of blocks
//! holds them, and each block has one matrix. So it is a batched product with gathered factors.

use crate::graph::{DType, Hint};
use crate::runtime::Origin;
use crate::tensor::{Operand, Tensor};

/// Gathering a matrix costs about as much as multiplying this many rows by it.
const ROWS_PER_GATHER: usize = 32;

/// Padding adds at most one row for this many.
const ROWS_PER_PADDING: usize = 4;

impl Tensor {
    /// Multiplies each group of these `[rows, k]` by its own matrix of `weights`, `[groups, k, n]`.
    ///
    /// `offsets` has the row at which each group ends, and the next begins. Rows after the last group
    /// give zeros. Whatever the groups' sizes, the work is at most a quarter more than with one matrix.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let device = Device::cpu();
    /// let tokens = Tensor::from_vec(&device, vec![1.0, 2.0, 3.0], [3, 1]);
    /// let weights = Tensor::from_vec(&device, vec![10.0, 100.0], [2, 1, 1]);
    /// let (experts, order) = Tensor::from_vec(&device, vec![1, 0, 1], [3]).sort(0);
    /// let offsets = experts.bincount(2).cumsum(0);
    /// let outputs = tokens.index_select(0, &order).grouped_mm(&weights, &offsets);
    /// assert_eq!(outputs.to_vec::<f32>()?, [20.0, 100.0, 300.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    ///
    /// Offsets that fall or lie outside the rows are a
    /// [`ConditionFailed`](crate::ErrorKind::ConditionFailed) error when the step runs, before any update.
    #[track_caller]
    pub fn grouped_mm(&self, weights: impl Operand, offsets: &Self) -> Self {
        let weights = self.factor("grouped_mm", weights);
        self.expect_float("grouped_mm", "rows");
        weights.expect_float("grouped_mm", "weights");
        offsets.expect_dtype("grouped_mm", "offsets", DType::I32);
        let shapes = (self.shape(), weights.shape(), offsets.shape());
        let fits = match shapes {
            (&[_, k], &[groups, depth, _], &[ends]) => k == depth && groups == ends && groups > 0,
            _ => false,
        };
        assert!(
            fits,
            "grouped_mm: rows {:?}, weights {:?} and offsets {:?} are not [m, k], [groups, k, n] and \
             [groups], with at least one group",
            shapes.0, shapes.1, shapes.2
        );
        let (rows, depth, width) = (self.size(0), self.size(1), weights.size(2));
        assert!(rows <= 1 << 30, "grouped_mm: {:?} has more than 2^30 rows", self.shape());

        Origin::caller().pin(|| {
            let blocks = Blocks::new(rows, offsets);
            let (count, height) = (blocks.groups.size(0), blocks.height);
            let padded = blocks.slots.take(self).reshape([count, height, depth]);
            let groups = blocks.groups.spread_along(0, &[count, depth, width]);
            let products = padded.matmul(weights.gather_aligned(0, &groups, false).transient());
            blocks.rows.take(&products.reshape([count * height, width]))
        })
    }
}

/// Where the rows go among the slots of the blocks, and back.
struct Blocks {
    height: usize,
    /// The group of each block. Spare blocks name the one after the last, which a gather clamps.
    groups: Tensor,
    slots: Sources,
    rows: Sources,
}

impl Blocks {
    fn new(rows: usize, offsets: &Tensor) -> Self {
        let (device, groups) = (offsets.device(), offsets.size(0));
        let typical = rows / groups;
        // Gathers fall with the height and padding grows with it. Their sum is least at this root.
        let best = (ROWS_PER_GATHER * typical).isqrt().min(typical / ROWS_PER_PADDING);
        let height = 1 << best.max(1).ilog2();
        let count = (rows + groups * (height - 1)) / height;
        let column = |length: usize| Tensor::positions(device, &[length, 1]);

        let starts = offsets.pad(0, 1, 0).narrow(0, 0, groups);
        let is_valid = starts.le(offsets) & offsets.le(rows as i32);
        let message = format!("grouped_mm: the offsets must not fall, and must lie in 0..={rows}");
        let ends = offsets.ensure(&is_valid, &message);
        let sizes = &ends - &starts;
        let needed = (column(rows.div_ceil(height)) * height as i32).lt(&sizes).sum(0);
        let block_ends = needed.cumsum(0);
        // How far each group's rows move down.
        let shifts = (&block_ends - needed) * height as i32 - starts;

        let of = |table: &Tensor, groups: &Tensor| table.gather_aligned(0, groups, false);
        let block_groups = block_ends.le(column(count)).sum(1);
        let slots = Tensor::positions(device, &[count, height]);
        let sources = slots - of(&shifts, &block_groups).unsqueeze(1);
        let is_filled = sources.lt(of(&ends, &block_groups).unsqueeze(1));
        let row_groups = ends.le(column(rows)).sum(1);
        let targets = Tensor::positions(device, &[rows]) + of(&shifts, &row_groups);
        Self {
            height,
            groups: block_groups,
            slots: Sources::new(&sources, &is_filled),
            rows: Sources::new(&targets, &row_groups.lt(groups as i32)),
        }
    }
}

/// For each row of a result, the row that it is taken from, or -1 for zeros.
struct Sources(Tensor);

impl Sources {
    fn new(positions: &Tensor, exists: &Tensor) -> Self {
        Self(exists.where_cond(positions, -1).flatten(0, -1).hint(Hint::Store))
    }

    fn take(&self, matrix: &Tensor) -> Tensor {
        let index = self.0.spread_along(0, &[self.0.size(0), matrix.size(1)]);
        let taken = matrix.gather_aligned(0, &index, false);
        taken.replaced_where(&index.lt(0), &taken.zeros_like())
    }
}
