//! Losses.

use crate::graph::{Composite, DType};
use crate::runtime::Origin;
use crate::tensor::Tensor;

/// How the losses of single targets become one.
///
/// ```
/// use tightrope::{CrossEntropy, Device, Reduction, Tensor};
///
/// let device = Device::cpu();
/// let (logits, targets) = (Tensor::randn(&device, [8, 5]), Tensor::randint(&device, 0..5, [8]));
/// let each = logits.cross_entropy_with(&targets, CrossEntropy::new().reduction(Reduction::None));
/// assert_eq!(each.shape(), [8]);
/// ```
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
///
/// ```
/// use tightrope::{CrossEntropy, Device, Tensor};
///
/// let device = Device::cpu();
/// let logits = Tensor::zeros(&device, [3, 4]);
/// let targets = Tensor::from_vec(&device, vec![2, 1, 0], [3]);
/// let options = CrossEntropy::new().ignore_index(0).label_smoothing(0.1);
/// let loss = logits.cross_entropy_with(&targets, options);
/// assert!((loss.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropy {
    ignore_index: i32,
    weight: Option<Tensor>,
    label_smoothing: f64,
    reduction: Reduction,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self { ignore_index: -100, weight: None, label_smoothing: 0.0, reduction: Reduction::Mean }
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

    /// The share of each target's probability that is spread evenly over all classes.
    ///
    /// # Panics
    /// Unless it is between 0 and 1.
    #[track_caller]
    pub fn label_smoothing(mut self, share: f64) -> Self {
        assert!((0.0..=1.0).contains(&share), "label_smoothing: {share} is not from 0 to 1");
        self.label_smoothing = share;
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
    ///
    /// ```
    /// use tightrope::{Device, Tensor};
    ///
    /// // A sequence model's classes come last, so flatten the batch and the length.
    /// let device = Device::cpu();
    /// let logits = Tensor::zeros(&device, [2, 7, 50]);
    /// let targets = Tensor::randint(&device, 0..50, [2, 7]);
    /// let loss = logits.flatten(0, 1).cross_entropy(&targets.flatten(0, 1));
    /// assert!((loss.item::<f32>()? - 50f32.ln()).abs() < 1e-5);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(&self, targets: &Self) -> Self {
        self.cross_entropy_with(targets, CrossEntropy::new())
    }

    /// [`cross_entropy`](Self::cross_entropy) with options.
    #[track_caller]
    pub fn cross_entropy_with(&self, targets: &Self, options: CrossEntropy) -> Self {
        self.likelihood_loss("cross_entropy", true, targets, options)
    }

    /// [`cross_entropy`](Self::cross_entropy) of log-probabilities instead of logits.
    #[track_caller]
    pub fn nll_loss(&self, targets: &Self) -> Self {
        self.likelihood_loss("nll_loss", false, targets, CrossEntropy::new())
    }

    /// The mean of the squared differences from `targets`.
    #[track_caller]
    pub fn mse_loss(&self, targets: &Self) -> Self {
        (self.against("mse_loss", targets) - targets).square().mean(..)
    }

    /// The mean of the absolute differences from `targets`.
    #[track_caller]
    pub fn l1_loss(&self, targets: &Self) -> Self {
        (self.against("l1_loss", targets) - targets).abs().mean(..)
    }

    /// The mean of a loss that is half the squared difference up to `delta`, and linear beyond it.
    #[track_caller]
    pub fn huber_loss(&self, targets: &Self, delta: f64) -> Self {
        assert!(delta > 0.0, "huber_loss: delta must be above zero, not {delta}");
        // Through `abs`, the second derivative would be lost at zero.
        let difference = self.against("huber_loss", targets) - targets;
        let (near, distance) = (difference.square() * 0.5, difference.abs());
        distance.lt(delta).where_cond(near, (&distance - 0.5 * delta) * delta).mean(..)
    }

    /// The mean cross-entropy of each logit's sigmoid against the probability in `targets`.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(&self, targets: &Self) -> Self {
        let logits = self.against("binary_cross_entropy_with_logits", targets);
        (logits.softplus() - logits * targets).mean(..)
    }

    /// The Kullback-Leibler divergence of these log-probabilities from the probabilities in
    /// `targets`, summed and divided by the length of axis 0, as PyTorch's `batchmean` is.
    #[track_caller]
    pub fn kl_div(&self, targets: &Self) -> Self {
        let impossible = targets.eq(targets.zeros_like());
        let ratio = targets.masked_fill(&impossible, 1.0).log() - self.against("kl_div", targets);
        (ratio.masked_fill(&impossible, 0.0) * targets).sum(..)
            / self.at_least_vector().size(0) as f64
    }

    /// The tensor in `f32`, once it is known to have the shape of `targets`.
    #[track_caller]
    fn against(&self, operator: &str, targets: &Self) -> Self {
        let same = self.shape() == targets.shape();
        assert!(same, "{operator}: shapes {:?} and {:?} differ", self.shape(), targets.shape());
        self.cast(DType::F32)
    }

    #[track_caller]
    fn likelihood_loss(
        &self,
        operator: &str,
        are_logits: bool,
        targets: &Self,
        options: CrossEntropy,
    ) -> Self {
        let CrossEntropy { ignore_index, weight, label_smoothing, reduction } = options;
        let axis = self.axis(operator, isize::from(self.rank() > 1));
        let mut expected = self.shape().to_vec();
        let classes = expected.remove(axis);
        if let Some(weight) = &weight {
            let fits = weight.shape() == [classes];
            assert!(
                fits,
                "{operator}: weights {:?} do not fit logits {:?}",
                weight.shape(),
                self.shape()
            );
        }
        let is_soft = targets.dtype().is_float() && targets.shape() == self.shape();
        if !is_soft {
            targets.expect_dtype(operator, "targets", DType::I32);
            assert!(
                targets.shape() == expected,
                "{operator}: logits {:?} have their classes on axis {axis}, so the targets must be \
                 {expected:?}, not {:?}; flatten the leading axes of a sequence model's logits",
                self.shape(),
                targets.shape(),
            );
        }
        let counts = targets.ne(ignore_index);
        if classes == 0 && !is_soft {
            let message = format!("{operator}: a target names a class, but there are none");
            let losses = self.sum(axis).ensure(&!&counts, &message);
            return reduction.apply(&losses, &losses);
        }

        Origin::caller().pin(|| {
            let logs =
                if are_logits { self.log_softmax(axis as isize) } else { self.cast(DType::F32) };
            let weighted = match &weight {
                Some(weight) => &logs * weight.reshape(self.positions_along(axis).shape()),
                None => logs.clone(),
            };
            let smooth = |losses: Self| match label_smoothing {
                0.0 => losses,
                share => losses * (1.0 - share) - weighted.mean(axis) * share,
            };
            if is_soft {
                let losses = smooth(-(&weighted * targets).sum(axis));
                return reduction.apply(&losses, &losses.ones_like());
            }
            let (class, along) = (counts.where_cond(targets, targets.zeros_like()), axis as isize);
            let mut losses = -logs.gather(along, &class.unsqueeze(along)).squeeze(along);
            if are_logits {
                [losses] =
                    Self::composite(Composite::CrossEntropy { axis }, &[self, &class], [&losses]);
            }
            let mut weights = counts.cast(DType::F32);
            if let Some(weight) = &weight {
                weights = weights * weight.unsqueeze(1).embedding(&class).squeeze(-1);
                losses = losses * &weights;
            }
            let losses = smooth(losses);
            reduction.apply(&counts.where_cond(&losses, losses.zeros_like()), &weights)
        })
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
