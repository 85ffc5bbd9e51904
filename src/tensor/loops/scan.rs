//! A loop over an axis, with a carried state.

use crate::runtime::Origin;
use crate::tensor::arguments::resolve;
use crate::tensor::ops::join::FAN_IN;
use crate::tensor::{Outputs, Tensor};

/// The options of [`scan`].
///
/// ```
/// use tightrope::{Device, Scan, Tensor, scan};
///
/// // Discounted returns, from the last reward of each row to the first.
/// let device = Device::cpu();
/// let rewards = Tensor::from_vec(&device, vec![1.0, 2.0, 4.0], [1, 3]);
/// let backward = Scan::new().axis(1).reverse(true);
/// let (_, returns) = scan(Tensor::zeros(&device, [1]), rewards, backward, |later, reward| {
///     let total = reward + later * 0.5;
///     (total.clone(), total)
/// });
/// assert_eq!(returns.to_vec::<f32>()?, [3.0, 4.0, 4.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Scan {
    axis: isize,
    reverse: bool,
    length: Option<usize>,
}

impl Scan {
    /// Along axis 0, from the first position to the last.
    pub fn new() -> Self {
        Self::default()
    }

    /// The axis that the inputs are cut along, and that the outputs are stacked along.
    pub fn axis(mut self, axis: isize) -> Self {
        self.axis = axis;
        self
    }

    /// Whether the steps go from the last position to the first. An output still has the position
    /// of the input that it was made from.
    pub fn reverse(mut self, reverse: bool) -> Self {
        self.reverse = reverse;
        self
    }

    /// The number of steps, which only a loop without inputs has to be told.
    pub fn length(mut self, length: usize) -> Self {
        self.length = Some(length);
        self
    }

    #[track_caller]
    fn steps(&self, inputs: &[Tensor]) -> usize {
        let mut length = self.length;
        for input in inputs {
            let own = input.shape()[input.axis("scan", self.axis)];
            let (length, shape, axis) = (*length.get_or_insert(own), input.shape(), self.axis);
            assert!(
                own == length,
                "scan: input {shape:?} does not have {length} steps on axis {axis}"
            );
        }
        length.expect("scan: a loop without inputs needs a length")
    }
}

/// Runs `body(state, slices)` for each position along an axis of `inputs`. It gives the next state
/// and the step's outputs. The result is the last state, and the outputs stacked along that axis.
///
/// The state, the inputs and the outputs are each a tensor, or an array or a vector of any number
/// of them. `body` may use any other tensor or parameter, and each step draws its own random numbers.
/// It should only build tensors: how often it is called may change between versions.
///
/// The work grows with the length, in both passes. Under a budget the planner keeps some of the
/// states, and computes the steps between them again.
///
/// ```
/// use tightrope::{Device, Scan, Tensor, grad, scan};
///
/// let device = Device::cpu();
/// let (x, w) = (Tensor::randn(&device, [20, 4, 8]), Tensor::randn(&device, [8, 8]));
/// let (last, all) = scan(Tensor::zeros(&device, [4, 8]), x, Scan::new(), |h, x| {
///     let h = (h.matmul(&w) + x).tanh();
///     (h.clone(), h)
/// });
/// assert_eq!((last.shape(), all.shape()), (&[4, 8][..], &[20, 4, 8][..]));
/// assert_eq!(grad(&all.sum(..), [&w])?[0].shape(), [8, 8]);
/// # Ok::<(), tightrope::Error>(())
/// ```
///
/// # Panics
/// If the inputs differ in length, or if a step changes the shapes or the types of the state or of
/// the outputs. A float may change its width.
#[track_caller]
pub fn scan<S: Outputs, X: Outputs + Clone, Y: Outputs>(
    initial: S,
    mut inputs: X,
    options: Scan,
    mut body: impl FnMut(S, X) -> (S, Y),
) -> (S, Y) {
    let (origin, length, axis) = (Origin::caller(), options.steps(inputs.tensors()), options.axis);
    let mut state = initial;
    let initial = state.tensors().to_vec();
    let (mut stacks, mut first): (Vec<Stack>, Option<Y>) = (Vec::new(), None);
    for step in 0..length.max(1) {
        let mut slices = inputs.clone();
        for x in slices.tensors() {
            *x = match length {
                0 => x.pad(axis, 0, 1).squeeze(axis),
                _ => x.select(axis, if options.reverse { length - 1 - step } else { step }),
            };
        }
        let mut outputs;
        (state, outputs) = body(state, slices);
        assert_alike("state", &initial, state.tensors());
        // Fused, a step would be computed again by each of the steps after it.
        for tensor in state.tensors() {
            *tensor = tensor.stored();
        }
        if let Some(first) = &mut first {
            assert_alike("outputs", first.tensors(), outputs.tensors());
        }
        stacks.resize(
            outputs.tensors().len(),
            Stack { reverse: options.reverse, ..Stack::default() },
        );
        for (stack, output) in stacks.iter_mut().zip(outputs.tensors()) {
            origin.pin(|| stack.push(output));
        }
        first.get_or_insert(outputs);
    }
    if length == 0 {
        state.tensors().clone_from_slice(&initial);
    }
    let mut outputs = first.expect("the body has run");
    for (output, stack) in outputs.tensors().iter_mut().zip(stacks) {
        let Some(axis) = resolve(axis as i64, output.rank() + 1) else {
            panic!(
                "scan: outputs of shape {:?} cannot be stacked along axis {axis}",
                output.shape()
            );
        };
        let mut order: Vec<usize> = (1..=output.rank()).collect();
        order.insert(axis, 0);
        *output = origin.pin(|| stack.finish().narrow(0, 0, length).permute(order));
    }
    (state, outputs)
}

#[track_caller]
fn assert_alike(role: &str, before: &[Tensor], after: &[Tensor]) {
    let is_alike =
        |(a, b): (&Tensor, &Tensor)| a.shape() == b.shape() && a.dtype().mixes_with(b.dtype());
    let fits = before.len() == after.len() && before.iter().zip(after).all(is_alike);
    assert!(fits, "scan: a step changes the {role} from {before:?} to {after:?}");
}

/// One output of every step, along axis 0, where neighbouring steps share a piece of memory.
#[derive(Clone, Default)]
struct Stack {
    reverse: bool,
    blocks: Vec<Tensor>,
    recent: Vec<Tensor>,
}

impl Stack {
    /// Joins steps as they come, so that none has to be kept or computed again for the sake of it.
    fn push(&mut self, output: &Tensor) {
        self.recent.push(output.unsqueeze(0));
        if self.recent.len() == FAN_IN {
            let block = std::mem::take(&mut self.recent);
            self.blocks.push(self.join(block).stored());
        }
    }

    fn finish(mut self) -> Tensor {
        let (mut blocks, recent) =
            (std::mem::take(&mut self.blocks), std::mem::take(&mut self.recent));
        blocks.extend((!recent.is_empty()).then(|| self.join(recent)));
        if blocks.len() > 1 { self.join(blocks).stored() } else { self.join(blocks) }
    }

    fn join(&self, mut parts: Vec<Tensor>) -> Tensor {
        if self.reverse {
            parts.reverse();
        }
        Tensor::cat(&parts, 0)
    }
}
