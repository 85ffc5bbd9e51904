//! Losses.

use super::Tensor;
use crate::graph::DType;

/// How the losses of single targets become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, over the targets that count.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They stay apart.
    None,
}

/// The options of [`Tensor::cross_entropy_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropy {
    ignore_index: i32,
    weight: Option<Tensor>,
    reduction: Reduction,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self { ignore_index: -100, weight: None, reduction: Reduction::Mean }
    }
}

impl CrossEntropy {
    /// The mean over all targets but those that are -100.
    pub fn new() -> Self {
        Self::default()
    }

    /// The target that counts for nothing.
    pub fn ignore_index(mut self, index: i32) -> Self {
        self.ignore_index = index;
        self
    }

    /// A weight for each class. The mean is then weighted too.
    pub fn weight(mut self, weight: &Tensor) -> Self {
        self.weight = Some(weight.clone());
        self
    }

    /// How the losses are combined.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }
}

impl Tensor {
    /// The mean cross-entropy of these logits against targets: integer classes, or floats of
    /// the logits' shape that give each class's probability.
    ///
    /// As in PyTorch, the classes are on axis 1, and targets of -100 are ignored. Unlike PyTorch,
    /// which gives NaN, the loss is 0 if every target is ignored.
    #[track_caller]
    pub fn cross_entropy(&self, targets: &Self) -> Self {
        self.cross_entropy_with(targets, CrossEntropy::new())
    }

    /// [`cross_entropy`](Self::cross_entropy) with options.
    #[track_caller]
    pub fn cross_entropy_with(&self, targets: &Self, options: CrossEntropy) -> Self {
        let axis = self.axis("cross_entropy", isize::from(self.rank() > 1));
        let mut expected = self.shape().to_vec();
        let classes = expected.remove(axis);
        if let Some(weight) = &options.weight {
            let fits = weight.shape() == [classes];
            assert!(
                fits,
                "cross_entropy: weights {:?} do not fit logits {:?}",
                weight.shape(),
                self.shape()
            );
        }
        if targets.dtype() == DType::F32 && targets.shape() == self.shape() {
            let mut terms = self.log_softmax(axis as isize) * targets;
            if let Some(weight) = options.weight {
                terms = terms * weight.reshape(self.positions_along(axis).shape());
            }
            let losses = -terms.sum(axis);
            return options.reduction.apply(&losses, &losses.ones_like());
        }
        targets.expect_dtype("cross_entropy", "targets", DType::I32);
        assert!(
            targets.shape() == expected,
            "cross_entropy: logits {:?} have their classes on axis {axis}, so the targets must be \
             {expected:?}, not {:?}; flatten the leading axes of a sequence model's logits",
            self.shape(),
            targets.shape(),
        );

        let counts = targets.ne(options.ignore_index);
        if classes == 0 {
            let losses = self
                .sum(axis)
                .ensure(&!&counts, "cross_entropy: a target names a class, but there are none");
            return options.reduction.apply(&losses, &losses);
        }
        let class = counts.where_cond(targets, targets.zeros_like());
        let axis = axis as isize;
        let mut losses = -self.log_softmax(axis).gather(axis, &class.unsqueeze(axis)).squeeze(axis);
        let mut weights = counts.cast(DType::F32);
        if let Some(weight) = options.weight {
            weights = weights * weight.unsqueeze(1).embedding(&class).squeeze(-1);
            losses = losses * &weights;
        }
        options.reduction.apply(&counts.where_cond(&losses, losses.zeros_like()), &weights)
    }

    /// The mean of the squared differences from `targets`.
    #[track_caller]
    pub fn mse_loss(&self, targets: &Self) -> Self {
        let same = self.shape() == targets.shape();
        assert!(same, "mse_loss: shapes {:?} and {:?} differ", self.shape(), targets.shape());
        (self - targets).square().mean(..)
    }
}

impl Reduction {
    /// `losses` are already multiplied by their `weights`.
    #[track_caller]
    fn apply(self, losses: &Tensor, weights: &Tensor) -> Tensor {
        match self {
            Self::None => losses.clone(),
            Self::Sum => losses.sum(..),
            Self::Mean => {
                let total = weights.sum(..);
                losses.sum(..) / total.eq(total.zeros_like()).where_cond(total.ones_like(), &total)
            }
        }
    }
}
