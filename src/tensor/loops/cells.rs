//! One direction of one layer of an LSTM or a GRU.

use super::{Scan, scan};
use crate::graph::DType;
use crate::runtime::Origin;
use crate::tensor::ops::join::FAN_IN;
use crate::tensor::{Operand, Tensor};

/// From this many rows on, all steps together, a weight is worth a transposed copy.
const ROWS_FOR_A_COPY: usize = 64;

/// A product with this many rows runs at full speed.
const BLOCK_ROWS: usize = 512;

/// The options of [`Tensor::lstm`] and [`Tensor::gru`].
///
/// ```
/// use tightrope::{Device, Recurrence, Tensor};
///
/// let device = Device::cpu();
/// let [weight_ih, weight_hh] = [3, 4].map(|width| Tensor::randn(&device, [12, width]));
/// let (x, h) = (Tensor::randn(&device, [2, 5, 3]), Tensor::zeros(&device, [2, 4]));
/// let lengths = Tensor::from_vec(&device, vec![5, 2], [2]);
/// let (y, _) = x.gru(&weight_ih, &weight_hh, &h, Recurrence::new().lengths(&lengths));
/// assert_eq!(y.select(0, 1).select(0, 2).to_vec::<f32>()?, [0.0; 4]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Recurrence {
    bias: Option<[Tensor; 2]>,
    projection: Option<Tensor>,
    lengths: Option<Tensor>,
    reverse: bool,
}

impl Recurrence {
    /// No biases, and whole sequences from their first step to their last.
    pub fn new() -> Self {
        Self::default()
    }

    /// The biases of the input's product and of the state's, each `[gates × hidden]`.
    pub fn bias(mut self, bias_ih: &Tensor, bias_hh: &Tensor) -> Self {
        self.bias = Some([bias_ih.clone(), bias_hh.clone()]);
        self
    }

    /// A weight `[width, hidden]` that an LSTM's `h` is multiplied by in each step.
    pub fn projection(mut self, weight_hr: &Tensor) -> Self {
        self.projection = Some(weight_hr.clone());
        self
    }

    /// The length of each sequence of a padded batch, as integers. Beyond it the input is ignored,
    /// the state stays and the output is zero. A step fails if one is negative or too long.
    pub fn lengths(mut self, lengths: &Tensor) -> Self {
        self.lengths = Some(lengths.clone());
        self
    }

    /// Whether each sequence is read from its last step to its first.
    pub fn reverse(mut self, reverse: bool) -> Self {
        self.reverse = reverse;
        self
    }
}

impl Tensor {
    /// Runs an LSTM over `[.., length, inputs]` from the state `[h, c]`, each `[.., hidden]`, and
    /// gives every step's `h` and the last state. [`nn::Lstm`](crate::nn::Lstm) is the layer.
    ///
    /// The weights are `[4 × hidden, inputs]` and `[4 × hidden, hidden]`, with PyTorch's order of
    /// gates: input, forget, cell, output.
    #[track_caller]
    pub fn lstm(
        &self,
        weight_ih: impl Operand,
        weight_hh: impl Operand,
        state: [&Self; 2],
        options: Recurrence,
    ) -> (Self, [Self; 2]) {
        let weights = [self.factor("lstm", weight_ih), self.factor("lstm", weight_hh)];
        let layer = Layer::new("lstm", 4, self, weights, state, &options);
        Origin::caller().pin(|| {
            let bias = options.bias.as_ref().map(|[ih, hh]| ih + hh);
            let projection = options.projection.as_ref().map(|weight| layer.transposed(weight));
            // A sigmoid is `(1 + tanh(x / 2)) / 2`, so one kernel makes all four gates, and the
            // backward pass finds them in memory.
            let (batch, hidden) = (layer.x.size(1), state[1].size(-1));
            let is_cell = Self::positions(self.device(), &[4, 1]).eq(2);
            let scales = is_cell.where_cond(1.0, 0.5).expand([4, hidden]).reshape([4 * hidden]);
            let scales = scales.stored().expand([batch, 4 * hidden]);
            let half = scales.narrow(1, 0, hidden).literal(0.5);
            layer.run(bias.as_ref(), |[_, c], from_input, from_state| {
                let gates = ((from_input + from_state) * &scales).tanh().stored();
                let [input, forget, cell, output] = gates.chunk(1);
                let [input, forget, output] = [input, forget, output].map(|x| x * &half + &half);
                let c = forget * c + input * cell;
                let h = output * c.tanh();
                [projection.iter().fold(h, |h, weight| h.matmul(weight).cast(DType::F32)), c]
            })
        })
    }

    /// Runs a GRU over `[.., length, inputs]` from the state `[.., hidden]`, and gives every step's
    /// state and the last. [`nn::Gru`](crate::nn::Gru) is the layer.
    ///
    /// The weights are `[3 × hidden, inputs]` and `[3 × hidden, hidden]`, with PyTorch's order of
    /// gates: reset, update, new.
    #[track_caller]
    pub fn gru(
        &self,
        weight_ih: impl Operand,
        weight_hh: impl Operand,
        state: &Self,
        options: Recurrence,
    ) -> (Self, Self) {
        assert!(options.projection.is_none(), "gru: only an LSTM has a projection");
        let weights = [self.factor("gru", weight_ih), self.factor("gru", weight_hh)];
        let layer = Layer::new("gru", 3, self, weights, [state], &options);
        let [bias_ih, bias_hh] = [0, 1].map(|n| options.bias.as_ref().map(|bias| &bias[n]));
        let hidden = state.size(-1);
        let (outputs, [last]) = Origin::caller().pin(|| {
            // Expanded once, its gradient is summed over the batch once.
            let bias_hh = bias_hh.map(|bias| bias.expand([layer.x.size(1), bias.numel()]));
            layer.run(bias_ih, |[h], from_input, from_state| {
                let from_state = bias_hh.iter().fold(from_state, |sum, bias| sum + bias);
                let [(gates_x, new_x), (gates_h, new_h)] = [from_input, from_state]
                    .map(|x| (x.narrow(1, 0, 2 * hidden), x.narrow(1, 2 * hidden, hidden)));
                let [reset, update] = (gates_x + gates_h).sigmoid().stored().chunk(1);
                let new = (new_x + reset * new_h).tanh().stored();
                [&update * h + (update.ones_like() - &update) * new]
            })
        });
        (outputs, last)
    }
}

/// Operands that fit each other. The state has `N` parts, of which the first is the output.
struct Layer<'a, const N: usize> {
    /// `[length, batch, inputs]`, so that a step is a range of memory.
    x: Tensor,
    /// `[length, batch, 1]`: whether a step is part of its sequence.
    running: Option<Tensor>,
    weights: [Tensor; 2],
    state: [&'a Tensor; N],
    reverse: bool,
}

impl<'a, const N: usize> Layer<'a, N> {
    #[track_caller]
    fn new(
        operator: &str,
        gates: usize,
        x: &Tensor,
        weights: [Tensor; 2],
        state: [&'a Tensor; N],
        options: &Recurrence,
    ) -> Self {
        x.expect_float(operator, "input");
        let (&[ref batch @ .., length, inputs], &[rows, width]) = (x.shape(), weights[1].shape())
        else {
            let (x, weight) = (x.shape(), weights[1].shape());
            panic!(
                "{operator}: {x:?} must be [.., length, inputs], and weight_hh {weight:?} a matrix"
            );
        };
        let hidden = if options.projection.is_some() { rows / gates } else { width };
        let mut expected = vec![
            ("weight_hh", &weights[1], vec![gates * hidden, width]),
            ("weight_ih", &weights[0], vec![rows, inputs]),
        ];
        expected.extend(options.bias.iter().flatten().map(|bias| ("bias", bias, vec![rows])));
        expected.extend(options.projection.iter().map(|w| ("projection", w, vec![width, hidden])));
        let widths = state.into_iter().zip([width, hidden]);
        expected.extend(widths.map(|(part, width)| ("state", part, [batch, &[width]].concat())));
        for (role, tensor, shape) in expected {
            tensor.expect_float(operator, role);
            let (given, x) = (tensor.shape(), x.shape());
            assert!(
                given == shape,
                "{operator}: for input {x:?} the {role} must be {shape:?}, not {given:?}"
            );
        }

        let mut x = x.reshape([batch.iter().product(), length, inputs]).transpose(0, 1);
        let mut running = None;
        if let Some(lengths) = &options.lengths {
            let mask = lengths.checked_lengths(operator, "lengths", batch, length).running(length);
            // Padding that is not finite would reach the weights' gradients.
            x = mask.where_cond(&x, x.zeros_like());
            running = Some(mask);
        }
        Self { x, running, weights, state, reverse: options.reverse }
    }

    /// A weight as each step's right factor. A product with few rows spends most of its time
    /// transposing one that is not laid out that way.
    fn transposed(&self, weight: &Tensor) -> Tensor {
        let (length, batch) = (self.x.size(0), self.x.size(1));
        let is_worthwhile = length > 1 && batch > 1 && length * batch >= ROWS_FOR_A_COPY;
        if is_worthwhile { weight.t().stored() } else { weight.t() }
    }

    /// `cell` makes the next state from the last, the input's product and the state's product.
    fn run(
        &self,
        bias: Option<&Tensor>,
        cell: impl Fn(&[Tensor; N], Tensor, Tensor) -> [Tensor; N],
    ) -> (Tensor, [Tensor; N]) {
        let (length, batch) = (self.x.size(0), self.x.size(1));
        let (weight_ih, weight_hh) = (self.weights[0].t(), self.transposed(&self.weights[1]));
        let project = |x: &Tensor| bias.into_iter().fold(x.matmul(&weight_ih), |x, bias| x + bias);
        let step = |state: [Tensor; N], inputs: Vec<Tensor>| {
            let mut next = cell(&state, inputs[0].clone(), state[0].matmul(&weight_hh));
            if let Some(running) = inputs.get(1) {
                next = std::array::from_fn(|n| running.where_cond(&next[n], &state[n]));
            }
            let output = next[0].clone();
            (next, output)
        };

        let steps = (BLOCK_ROWS / batch.max(1)).next_power_of_two().max(FAN_IN);
        let mut starts = Vec::from_iter((0..length.max(1)).step_by(steps));
        let mut last = self.state.map(|part| part.reshape([batch, part.size(-1)]).cast(DType::F32));
        let (projected, mut blocks) = (project(&self.x), Vec::new());
        if self.reverse {
            starts.reverse();
        }
        for start in starts {
            let block = |x: &Tensor| x.narrow(0, start, steps.min(length - start));
            // Differentiated block by block, the gates' gradient is never whole.
            let from_input = block(&projected).differentiated_as(&project(&block(&self.x)));
            let inputs = [from_input].into_iter().chain(self.running.as_ref().map(block)).collect();
            let outputs;
            (last, outputs) = scan(last, inputs, Scan::new().reverse(self.reverse), step);
            blocks.push(outputs);
        }
        if self.reverse {
            blocks.reverse();
        }
        let mut outputs = Tensor::cat(&blocks, 0);
        if blocks.len() > 1 {
            outputs = outputs.stored();
        }
        if let Some(running) = &self.running {
            outputs = running.where_cond(&outputs, outputs.zeros_like());
        }
        let mut shape = self.state[0].shape().to_vec();
        shape.insert(shape.len() - 1, length);
        let last = std::array::from_fn(|n| last[n].reshape(self.state[n].shape()));
        (outputs.transpose(0, 1).reshape(shape), last)
    }
}
