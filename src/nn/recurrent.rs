//! Recurrent layers.

use super::{Dropout, Init, Module, Visitor};
use crate::runtime::Origin;
use crate::tensor::loops::Recurrence;
use crate::{DType, Device, Param, Tensor};

/// The options of an [`Lstm`] or a [`Gru`], with PyTorch's names.
///
/// ```
/// use tightrope::Device;
/// use tightrope::nn::{Gru, Module, RecurrentConfig};
///
/// let config = RecurrentConfig::new().num_layers(2).bidirectional(true).dropout(0.1);
/// let names = Gru::new(&Device::cpu(), 8, 16, config).named_params();
/// assert_eq!(names[15].0, "bias_hh_l1_reverse");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RecurrentConfig {
    num_layers: usize,
    bidirectional: bool,
    bias: bool,
    dropout: f64,
    proj_size: usize,
}

impl Default for RecurrentConfig {
    fn default() -> Self {
        Self { num_layers: 1, bidirectional: false, bias: true, dropout: 0.0, proj_size: 0 }
    }
}

impl RecurrentConfig {
    /// One layer in one direction, with biases.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many layers there are. Each reads the outputs of the one before.
    ///
    /// # Panics
    /// If there are none.
    #[track_caller]
    pub fn num_layers(mut self, count: usize) -> Self {
        assert!(count > 0, "num_layers: there must be a layer");
        self.num_layers = count;
        self
    }

    /// Whether each layer also reads the sequence backward. The outputs are then twice as wide.
    pub fn bidirectional(mut self, bidirectional: bool) -> Self {
        self.bidirectional = bidirectional;
        self
    }

    /// Whether there are biases.
    pub fn bias(mut self, bias: bool) -> Self {
        self.bias = bias;
        self
    }

    /// Dropout on the outputs of each layer but the last, in training.
    ///
    /// # Panics
    /// If `p` is not between 0 and 1.
    #[track_caller]
    pub fn dropout(mut self, p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "dropout: {p} is not a probability");
        self.dropout = p;
        self
    }

    /// The width that an LSTM projects `h` to in each step. Zero means no projection.
    pub fn proj_size(mut self, width: usize) -> Self {
        self.proj_size = width;
        self
    }
}

/// A long short-term memory. The batch comes first, as with PyTorch's `batch_first`.
///
/// ```
/// use tightrope::nn::{Lstm, RecurrentConfig};
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let lstm = Lstm::new(&device, 8, 16, RecurrentConfig::new().num_layers(2));
/// let (y, [h, c]) = lstm.forward(&Tensor::randn(&device, [4, 10, 8]));
/// assert_eq!((y.shape(), h.shape()), (&[4, 10, 16][..], &[2, 4, 16][..]));
///
/// // The same sequences go on.
/// let (y, _) = lstm.forward_with(&Tensor::randn(&device, [4, 1, 8]), Some([&h, &c]), None);
/// assert_eq!(y.shape(), [4, 1, 16]);
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Layers);

impl Module for Lstm {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Lstm {
    /// A layer whose parameters are uniform within `±1 / sqrt(hidden)`.
    #[track_caller]
    pub fn new(device: &Device, inputs: usize, hidden: usize, config: RecurrentConfig) -> Self {
        Self(Layers::new(device, 4, inputs, hidden, &config))
    }

    /// Maps `[.., length, inputs]` to the last layer's outputs, `[.., length, directions × hidden]`,
    /// and the last state `[h, c]`, each `[layers × directions, .., hidden]`. It starts from zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> (Tensor, [Tensor; 2]) {
        self.forward_with(x, None, None)
    }

    /// [`forward`](Self::forward) from a `state`, or over a padded batch whose sequences have these
    /// [`lengths`](crate::Recurrence::lengths).
    #[track_caller]
    pub fn forward_with(
        &self,
        x: &Tensor,
        state: Option<[&Tensor; 2]>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, [Tensor; 2]) {
        self.0.forward("Lstm", x, state, lengths, |x, cell, [h, c], options| {
            x.lstm(&cell.weight_ih, &cell.weight_hh, [h, c], options)
        })
    }
}

/// A gated recurrent unit. The batch comes first, as with PyTorch's `batch_first`.
///
/// ```
/// use tightrope::nn::{Gru, RecurrentConfig};
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let gru = Gru::new(&device, 8, 16, RecurrentConfig::new().bidirectional(true));
/// let (y, h) = gru.forward(&Tensor::randn(&device, [4, 10, 8]));
/// assert_eq!((y.shape(), h.shape()), (&[4, 10, 32][..], &[2, 4, 16][..]));
/// ```
#[derive(Clone, Debug)]
pub struct Gru(Layers);

impl Module for Gru {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Gru {
    /// A layer whose parameters are uniform within `±1 / sqrt(hidden)`.
    ///
    /// # Panics
    /// If `config` has a projection.
    #[track_caller]
    pub fn new(device: &Device, inputs: usize, hidden: usize, config: RecurrentConfig) -> Self {
        assert!(config.proj_size == 0, "Gru: only an LSTM has a projection");
        Self(Layers::new(device, 3, inputs, hidden, &config))
    }

    /// Maps `[.., length, inputs]` to the last layer's outputs, `[.., length, directions × hidden]`,
    /// and the last state, `[layers × directions, .., hidden]`. It starts from zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> (Tensor, Tensor) {
        self.forward_with(x, None, None)
    }

    /// [`forward`](Self::forward) from a `state`, or over a padded batch whose sequences have these
    /// [`lengths`](crate::Recurrence::lengths).
    #[track_caller]
    pub fn forward_with(
        &self,
        x: &Tensor,
        state: Option<&Tensor>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, Tensor) {
        let state = state.map(|h| [h]);
        let (y, [h]) = self.0.forward("Gru", x, state, lengths, |x, cell, [h], options| {
            let (y, h) = x.gru(&cell.weight_ih, &cell.weight_hh, h, options);
            (y, [h])
        });
        (y, h)
    }
}

/// The parameters of one direction of one layer.
#[derive(Clone, Debug)]
struct Cell {
    weight_ih: Param,
    weight_hh: Param,
    bias: Option<[Param; 2]>,
    weight_hr: Option<Param>,
}

impl Cell {
    fn options(&self) -> Recurrence {
        let biased =
            |options: Recurrence, [ih, hh]: &[Param; 2]| options.bias(&ih.tensor(), &hh.tensor());
        let options = self.bias.iter().fold(Recurrence::new(), biased);
        self.weight_hr.iter().fold(options, |options, weight| options.projection(&weight.tensor()))
    }
}

#[derive(Clone, Debug)]
struct Layers {
    /// By layer, and then by direction.
    cells: Vec<Cell>,
    directions: usize,
    inputs: usize,
    /// Of `h` and of `c`.
    widths: [usize; 2],
    dropout: Dropout,
}

impl Layers {
    #[track_caller]
    fn new(
        device: &Device,
        gates: usize,
        inputs: usize,
        hidden: usize,
        config: &RecurrentConfig,
    ) -> Self {
        let (init, rows) = (Init::for_fan_in(hidden), gates * hidden);
        let directions = 1 + usize::from(config.bidirectional);
        let projected = (config.proj_size > 0).then_some(config.proj_size);
        let width = projected.unwrap_or(hidden);
        let cell = |n: usize| Cell {
            weight_ih: init
                .param(device, [rows, if n < directions { inputs } else { directions * width }]),
            weight_hh: init.param(device, [rows, width]),
            bias: config.bias.then(|| [(); 2].map(|()| init.param(device, [rows]))),
            weight_hr: projected.map(|width| init.param(device, [width, hidden])),
        };
        let cells =
            Origin::caller().pin(|| (0..config.num_layers * directions).map(cell).collect());
        let dropout = Dropout::new(config.dropout);
        Self { cells, directions, inputs, widths: [width, hidden], dropout }
    }

    fn visit(&self, visitor: &mut Visitor) {
        for (n, cell) in self.cells.iter().enumerate() {
            let (layer, suffix) = (n / self.directions, ["", "_reverse"][n % self.directions]);
            let [bias_ih, bias_hh] = [0, 1].map(|n| cell.bias.as_ref().map(|bias| &bias[n]));
            for (name, param) in [
                ("weight_ih", Some(&cell.weight_ih)),
                ("weight_hh", Some(&cell.weight_hh)),
                ("bias_ih", bias_ih),
                ("bias_hh", bias_hh),
                ("weight_hr", cell.weight_hr.as_ref()),
            ] {
                visitor.child(&format!("{name}_l{layer}{suffix}"), &param);
            }
        }
        self.dropout.visit(visitor);
    }

    /// `run` takes a sequence through one cell, from a state of `N` parts.
    #[track_caller]
    fn forward<const N: usize>(
        &self,
        name: &str,
        x: &Tensor,
        state: Option<[&Tensor; N]>,
        lengths: Option<&Tensor>,
        run: impl Fn(&Tensor, &Cell, [&Tensor; N], Recurrence) -> (Tensor, [Tensor; N]),
    ) -> (Tensor, [Tensor; N]) {
        let (shape, inputs) = (x.shape(), self.inputs);
        let fits = x.rank() >= 2 && x.size(-1) == inputs && x.dtype().is_float();
        assert!(fits, "{name}: {x:?} is not floats of shape [.., length, {inputs}]");
        let batch = &shape[..x.rank() - 2];
        let shape_of = |part: usize| [&[self.cells.len()], batch, &[self.widths[part]]].concat();
        for (part, given) in state.into_iter().flatten().enumerate() {
            let wanted = shape_of(part);
            let fits = given.shape() == wanted && given.dtype().is_float();
            assert!(
                fits,
                "{name}: for input {shape:?} the state must be floats {wanted:?}, not {given:?}"
            );
        }
        if let Some(lengths) = lengths {
            let fits = lengths.shape() == batch && lengths.dtype() == DType::I32;
            assert!(
                fits,
                "{name}: for input {shape:?} the lengths must be i32{batch:?}, not {lengths:?}"
            );
        }

        Origin::caller().pin(|| {
            let initial: [Vec<Tensor>; N] = std::array::from_fn(|part| match state {
                Some(state) => state[part].unbind(0),
                None => Tensor::zeros(x.device(), shape_of(part)).unbind(0),
            });
            let (mut x, mut last) = (x.clone(), Vec::new());
            for (layer, cells) in self.cells.chunks(self.directions).enumerate() {
                let input = if layer > 0 { self.dropout.forward(&x) } else { x };
                let mut outputs = Vec::new();
                for (direction, cell) in cells.iter().enumerate() {
                    let options = cell.options().reverse(direction == 1);
                    let options = lengths.into_iter().fold(options, Recurrence::lengths);
                    let state = initial.each_ref().map(|parts| &parts[last.len()]);
                    let (output, state) = run(&input, cell, state, options);
                    outputs.push(output);
                    last.push(state);
                }
                x = Tensor::cat(&outputs, -1);
            }
            (x, std::array::from_fn(|part| Tensor::stack(last.iter().map(|state| &state[part]), 0)))
        })
    }
}
