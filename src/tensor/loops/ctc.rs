//! The loss of connectionist temporal classification.

use super::{Scan, scan};
use crate::graph::DType;
use crate::runtime::Origin;
use crate::tensor::{Reduction, Tensor};

/// Stands for the logarithm of zero. The difference of two infinite ones would be NaN.
const IMPOSSIBLE: f64 = -1e30;

/// The options of [`Tensor::ctc_loss`].
///
/// ```
/// use tightrope::{Ctc, Device, Tensor};
///
/// // Two frames cannot spell a repeated label, which needs a blank between.
/// let device = Device::cpu();
/// let log_probs = Tensor::zeros(&device, [2, 3]).log_softmax(1);
/// let (targets, two) = (Tensor::full(&device, [2], 1), Tensor::scalar(&device, 2));
/// let loss = |options| log_probs.ctc_loss(&targets, &two, &two, options).item::<f32>();
/// assert_eq!([loss(Ctc::new())?, loss(Ctc::new().zero_infinity(true))?], [f32::INFINITY, 0.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Ctc {
    blank: usize,
    reduction: Reduction,
    zero_infinity: bool,
}

impl Ctc {
    /// The mean, with class 0 as the blank.
    pub fn new() -> Self {
        Self::default()
    }

    /// The class that stands for no label.
    pub fn blank(mut self, class: usize) -> Self {
        self.blank = class;
        self
    }

    /// How the losses are combined. For the mean, each is first divided by its target's length.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }

    /// Whether a target that its input cannot spell has a loss of zero instead of infinity. Either
    /// way its gradient is zero.
    pub fn zero_infinity(mut self, zero_infinity: bool) -> Self {
        self.zero_infinity = zero_infinity;
        self
    }
}

impl Tensor {
    /// The CTC loss of these log-probabilities, `[frames, batch, classes]` as in PyTorch, or
    /// `[frames, classes]` for one sequence.
    ///
    /// `targets` are integers: `[batch, labels]` with any padding, or all targets in a row, which
    /// takes more work. The lengths are integers too, one for each sequence. A step fails if a length
    /// or a label is out of range.
    ///
    /// The gradient is the loss's own. PyTorch adds the probabilities to it, which makes no difference
    /// before a [`log_softmax`](Self::log_softmax).
    ///
    /// ```
    /// use tightrope::{Ctc, Device, Tensor};
    ///
    /// // Three of the four paths through two frames spell the label.
    /// let device = Device::cpu();
    /// let log_probs = Tensor::zeros(&device, [2, 1, 2]).log_softmax(2);
    /// let [frames, labels] = [2, 1].map(|length| Tensor::full(&device, [1], length));
    /// let loss = log_probs.ctc_loss(&Tensor::full(&device, [1, 1], 1), &frames, &labels, Ctc::new());
    /// assert!((loss.item::<f32>()? + 0.75f32.ln()).abs() < 1e-6);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn ctc_loss(
        &self,
        targets: &Self,
        input_lengths: &Self,
        target_lengths: &Self,
        options: Ctc,
    ) -> Self {
        let Ctc { blank, reduction, zero_infinity } = options;
        self.expect_float("ctc_loss", "log-probabilities");
        targets.expect_dtype("ctc_loss", "targets", DType::I32);
        let (shape, given) = (self.shape(), targets.shape());
        let (&[frames, ref batch @ .., classes], 2..=3) = (shape, self.rank()) else {
            panic!("ctc_loss: log-probabilities {shape:?} are not [frames, batch, classes]");
        };
        assert!(blank < classes, "ctc_loss: the blank {blank} is not a class of {shape:?}");
        let (count, is_padded) = (batch.iter().product(), targets.rank() == batch.len() + 1);
        let fits = if is_padded { given.starts_with(batch) } else { targets.rank() == 1 };
        assert!(fits, "ctc_loss: targets {given:?} do not fit log-probabilities {shape:?}");
        let most = targets.size(-1);
        let input_lengths =
            input_lengths.checked_lengths("ctc_loss", "input lengths", batch, frames);
        let lengths = target_lengths.checked_lengths("ctc_loss", "target lengths", batch, most);

        Origin::caller().pin(|| {
            // No input can spell more labels than it has frames.
            let labels = match is_padded {
                true => targets.reshape([count, most]).narrow(1, 0, most.min(frames)),
                false => targets.in_rows(&lengths, most.min(frames)),
            };
            let log_probs = self.cast(DType::F32).reshape([frames, count, classes]);
            let ends = lengths.unsqueeze(1);
            let paths = log_probs.alignments(&labels, &ends, blank as i32, &input_lengths);

            // A path ends on the last label or on the blank after it.
            let beyond = paths.positions_along(1) - ends * 2;
            let likelihood =
                (beyond.eq(0) | beyond.eq(-1)).where_cond(paths, IMPOSSIBLE).logsumexp(1);
            let worst = if zero_infinity { 0.0 } else { f64::INFINITY };
            let losses = (-&likelihood).masked_fill(&likelihood.lt(IMPOSSIBLE / 2.0), worst);
            match reduction {
                Reduction::None => losses.reshape(batch),
                Reduction::Sum => losses.sum(0),
                Reduction::Mean => (losses / lengths.maximum(1)).mean(0),
            }
        })
    }

    /// Cuts a vector into runs of `lengths`, and gives the first `width` elements from each's start.
    fn in_rows(&self, lengths: &Self, width: usize) -> Self {
        let total = self.numel() as i32;
        let message = format!("ctc_loss: the target lengths must add up to {total}");
        let starts = (lengths.cumsum(0) - lengths).ensure(&lengths.sum(0).eq(total), &message);
        let at =
            (starts.unsqueeze(1) + Self::positions(self.device(), &[width])).clamp(0, total - 1);
        self.index_select(0, &at.flatten(0, 1)).reshape(at.shape())
    }

    /// The logarithm of the probability of all paths through the frames that end in each state:
    /// `[batch, 2 × labels + 1]`. The states are the labels, with blanks between and around them.
    fn alignments(&self, labels: &Self, ends: &Self, blank: i32, input_lengths: &Self) -> Self {
        let labels = labels.masked_fill(&labels.positions_along(1).ge(ends), blank);
        let spaced = labels.unsqueeze(2).pad_with(2, 1, 0, blank).flatten(1, 2);
        let classes = spaced.pad_with(1, 0, 1, blank).stored();
        let (frames, count, states) = (self.size(0), classes.size(0), classes.size(1));
        // Along a new first axis: what is two states before each, one before, and there.
        let sources =
            |x: &Self| x.pad(1, 2, 0).expand([3, count, states + 2]).shear(2, 0, 0, 1, states);
        let earlier = sources(&classes);
        let (way, position) = (earlier.positions_along(0), earlier.positions_along(2));
        // A path may skip the blank between two labels that differ.
        let is_open = ((&way + position).ge(2) & (way.ge(1) | earlier.ne(&classes))).stored();
        let closed = Self::zeros(self.device(), is_open.shape()).literal(IMPOSSIBLE);

        let running = input_lengths.running(frames);
        let emitted = self.gather(2, &classes.expand([frames, count, states]));
        let emitted = emitted.masked_fill(&emitted.lt(IMPOSSIBLE), IMPOSSIBLE);
        let inputs = [emitted.stored(), running];
        let start =
            classes.positions_along(1).eq(0).where_cond(0.0, IMPOSSIBLE).expand([count, states]);
        let (paths, []) = scan(start, inputs, Scan::new(), |paths, [emitted, running]| {
            let terms = is_open.where_cond(sources(&paths), &closed);
            let greatest = terms.detach().max(0);
            let next = (terms - &greatest).exp().sum(0).log() + greatest + emitted;
            (running.where_cond(next, paths), [])
        });
        paths
    }
}
