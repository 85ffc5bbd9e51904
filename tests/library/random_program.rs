//! Seeded random programs that mix views, broadcasts, gathers, reductions and products.

use tightrope::{
    Attention, Conv, ConvTranspose, Device, GridMode, GridSample, Interpolate, InterpolateMode,
    PadMode, Pool, Recurrence, Scan, ScatterReduce, Tensor, scan,
};

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0).collect()
    }

    fn shuffled<T>(&mut self, mut items: Vec<T>) -> Vec<T> {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
        items
    }
}

pub struct Program<'a> {
    random: Random,
    device: &'a Device,
    /// Each input is moved by this much along a direction of its own.
    shift: f32,
    /// Whether to leave out operators with kinks, at which finite differences are wrong.
    smooth: bool,
    pub inputs: Vec<Tensor>,
    pub directions: Vec<Tensor>,
    pub values: Vec<Tensor>,
}

const MOST_ELEMENTS: usize = 1500;

impl<'a> Program<'a> {
    pub fn new(device: &'a Device, seed: u64, smooth: bool, shift: f32) -> Self {
        let (inputs, directions, values) = Default::default();
        let mut program = Self {
            random: Random(seed ^ 0x5eed),
            device,
            shift,
            smooth,
            inputs,
            directions,
            values,
        };
        let shape: Vec<usize> = (0..2 + program.random.below(2))
            .map(|_| program.random.pick(&[2, 3, 4, 6, 12]))
            .collect();
        let first = program.input(&shape);
        program.values.push(first);
        for _ in 0..4 + program.random.below(14) {
            let back = program.random.pick(&[0, 0, 0, 0, 1, 2]).min(program.values.len() - 1);
            let x = program.values[program.values.len() - 1 - back].clone();
            let y = program.operator(&if x.rank() == 0 { x.reshape([1]) } else { x });
            if y.numel() <= MOST_ELEMENTS && y.rank() <= 5 {
                program.values.push(y);
            }
        }
        if let [input] = &program.values[..] {
            program.values.push(input.tanh());
        }
        program
    }

    /// A weighted sum of the last value and of one from the middle.
    pub fn loss(&self) -> Tensor {
        let weighted = |value: &Tensor| {
            let weights = Random(7).floats(value.numel());
            (value * Tensor::from_vec(self.device, weights, value.shape())).sum(..)
        };
        weighted(self.values.last().unwrap()) + weighted(&self.values[self.values.len() / 2])
    }

    fn input(&mut self, shape: &[usize]) -> Tensor {
        let [start, direction] = [(); 2].map(|()| self.random.floats(shape.iter().product()));
        let data = start.iter().zip(&direction).map(|(x, direction)| x + self.shift * direction);
        self.inputs.push(Tensor::from_vec(self.device, data.collect(), shape));
        self.directions.push(Tensor::from_vec(self.device, direction, shape));
        self.inputs.last().unwrap().clone()
    }

    /// An earlier value of this shape, or a new input that broadcasts to it.
    fn partner(&mut self, shape: &[usize]) -> Tensor {
        let earlier: Vec<Tensor> = self
            .values
            .iter()
            .filter(|value| value.numel() == shape.iter().product::<usize>())
            .cloned()
            .collect();
        if !earlier.is_empty() && self.random.below(2) == 0 {
            return self.random.pick(&earlier).reshape(shape);
        }
        let thin: Vec<usize> =
            shape.iter().map(|&length| self.random.pick(&[1, length, length])).collect();
        self.input(&thin)
    }

    fn indices(&mut self, shape: &[usize], bound: usize) -> Tensor {
        let thin: Vec<usize> =
            shape.iter().map(|&length| self.random.pick(&[1, length, length])).collect();
        let data = (0..thin.iter().product()).map(|_| self.random.below(bound) as i32).collect();
        Tensor::from_vec(self.device, data, thin).expand(shape)
    }

    fn operator(&mut self, x: &Tensor) -> Tensor {
        let axis = self.random.below(x.rank()) as isize;
        let (shape, length) = (x.shape(), x.size(axis));
        let axes: Vec<usize> = (0..x.rank())
            .filter(|&other| other == axis as usize || self.random.below(3) == 0)
            .collect();
        let mut resized = shape.to_vec();
        resized[axis as usize] = 1 + self.random.below(7);
        match self.random.below(if self.smooth { 43 } else { 51 }) {
            0 => x.tanh(),
            1 => (x * 2.0).sin(),
            2 => x + self.partner(shape),
            3 => x * self.partner(shape),
            4 => self.partner(shape) / (x.square() + 1.0),
            5 | 6 => x.permute(self.random.shuffled((0..x.rank()).collect())),
            7 | 8 => {
                let mut lengths = vec![1; 1 + self.random.below(4)];
                let mut rest = x.numel();
                while let Some(factor) = (2..=rest).find(|factor| rest.is_multiple_of(*factor)) {
                    let at = self.random.below(lengths.len());
                    (lengths[at], rest) = (lengths[at] * factor, rest / factor);
                }
                x.reshape(lengths)
            }
            9 => {
                let mut repeated = shape.to_vec();
                repeated.insert(axis as usize, self.random.pick(&[2, 3, 20]));
                x.unsqueeze(axis).expand(repeated)
            }
            10 => {
                x.slice_step(axis, self.random.below(length) as isize.., 1 + self.random.below(3))
            }
            11 => x.flip(axes),
            12 => x.pad(axis, self.random.below(4), self.random.below(3)),
            13 => Tensor::cat([x, &self.partner(&resized).expand(&resized), &x.cos()], axis),
            14 | 15 => x.gather(axis, &self.indices(&resized, length)),
            16 => {
                self.partner(&resized).expand(&resized).scatter_add(
                    axis,
                    &self.indices(shape, resized[axis as usize]),
                    x,
                ) * 0.5
            }
            17 => x.mean(axes),
            18 => x - x.mean_keepdim(axes),
            19 => x.logsumexp_keepdim(axes),
            20 => x.softmax(axis),
            21 => {
                x.matmul(self.input(&[x.size(-1), resized[axis as usize]]))
                    / (x.size(-1) as f64).sqrt()
            }
            22 if x.rank() > 1 => {
                x.matmul(self.partner(shape).expand(shape).t()) / x.size(-1) as f64
            }
            23 => x.cumsum(axis) / (length as f64).sqrt(),
            24 if x.rank() > 1 => {
                x.attention(&self.partner(shape).expand(shape), x, Attention::new().causal(true))
            }
            25 if (2..=3).contains(&x.rank()) => {
                let options = Conv::new()
                    .stride(1 + self.random.below(4))
                    .padding(4)
                    .dilation(1 + self.random.below(4));
                x.conv1d(self.input(&[3, x.size(-2), 3]), options) / (x.size(-2) as f64).sqrt()
            }
            26 => x.avg_pool1d(Pool::new(3).stride(2).padding(1).ceil_mode(true)),
            27 if (3..=5).contains(&x.rank()) => {
                use InterpolateMode::{Area, Cubic, Linear, Nearest};
                let mut size = shape[2..].to_vec();
                size[axis as usize % (x.rank() - 2)] = 1 + self.random.below(30);
                let mode = self.random.pick(&[Nearest, Linear, Cubic, Area]);
                x.interpolate(Interpolate::size(size).mode(mode))
            }
            28 if (2..=3).contains(&x.rank()) => {
                let options = ConvTranspose::new()
                    .stride(1 + self.random.below(3))
                    .padding(self.random.below(2))
                    .dilation(1 + self.random.below(2));
                x.conv_transpose1d(self.input(&[x.size(-2), 2, 3]), options)
                    / (x.size(-2) as f64).sqrt()
            }
            29 => {
                let mode =
                    self.random.pick(&[PadMode::Reflect, PadMode::Replicate, PadMode::Circular]);
                x.pad_mode(axis, self.random.below(length), self.random.below(length), mode)
            }
            30 => x.unfold(axis, 1 + self.random.below(length), 1 + self.random.below(3)),
            31 if x.rank() > 1 => {
                // The grid is constant, because the result has kinks along it.
                let points = self.random.floats(12);
                let grid = Tensor::from_vec(self.device, points, [1, 2, 3, 2]) * 1.3;
                let images =
                    x.reshape([1, x.numel() / x.size(-2) / x.size(-1), x.size(-2), x.size(-1)]);
                let mode = self.random.pick(&[GridMode::Linear, GridMode::Cubic]);
                images.grid_sample(grid, GridSample::new().mode(mode))
            }
            32 => x.adaptive_avg_pool1d(1 + self.random.below(9)),
            33 => x.tanh().cumprod(axis) + x.roll(2, axis).logcumsumexp(axis),
            34 => {
                let index = self.indices(&[length], resized[axis as usize]);
                let base = self.partner(&resized).expand(&resized);
                base.index_copy(axis, &index, x).index_add_with(axis, &index, x, 0.5)
            }
            35 => {
                let source = self.partner(&resized).expand(&resized);
                x.scatter(axis, &self.indices(&resized, length), source)
            }
            36 if x.rank() > 1 => {
                let [i, j] = [0, 1].map(|n| self.indices(&[5], 2 * shape[n]) - shape[n] as i32);
                x.index_put([&i, &j], x.index([&i, &j]).sin())
            }
            37 if x.rank() > 1 => {
                let (rows, depth) = (x.flatten(0, -2), x.size(-1));
                let offsets = self.indices(&[3], rows.size(0) + 1).sort(0).0;
                rows.grouped_mm(self.input(&[3, depth, 4]), &offsets) / (depth as f64).sqrt()
            }
            38 if length <= 24 => {
                let mut parts = self.random.shuffled(x.unbind(axis));
                parts[0] = parts[length / 2].sin();
                Tensor::stack(&parts, axis)
            }
            39 if length <= 24 => {
                let options = Scan::new().axis(axis).reverse(self.random.below(2) == 0);
                let step = |state: Tensor, x: Tensor| ((&state * 0.5 + x).tanh(), state);
                scan(x.select(axis, 0).cos(), x.clone(), options, step).1
            }
            40 if x.rank() > 1 && x.size(-2) <= 12 => {
                let [ih, hh] = [x.size(-1), 3].map(|n| self.input(&[9, n]) / (n as f64).sqrt());
                let state = Tensor::zeros(self.device, [&shape[..x.rank() - 2], &[3]].concat());
                x.gru(ih, hh, &state, Recurrence::new()).0
            }
            41 => {
                let how = self.random.pick(&[ScatterReduce::mean(), ScatterReduce::prod()]);
                let how = how.include_self(self.random.below(2) == 0);
                let index = self.indices(shape, resized[axis as usize]);
                self.partner(&resized).expand(&resized).scatter_reduce(axis, &index, &x.cos(), how)
            }
            42 => {
                let words = self.indices(&resized, 1 << 20);
                let mixed = ((&words << 13) ^ words.floor_divide(-7)).wrapping_pow(3) >> 2;
                x.gather(axis, &mixed.remainder(length as i32))
            }
            43 => x.max(axes),
            44 => x.maximum(self.partner(shape)),
            45 => x.max_pool1d(Pool::new(2).padding(1)),
            46 => x.relu(),
            47 => x.adaptive_max_pool1d(1 + self.random.below(9)),
            48 => x.topk(1 + self.random.below(length), axis).0,
            49 => x.sort(axis).0 + x.cummax(axis).0,
            50 => {
                let how = self.random.pick(&[ScatterReduce::max(), ScatterReduce::min()]);
                let index = self.indices(shape, resized[axis as usize]);
                self.input(&resized).scatter_reduce(axis, &index, x, how)
            }
            _ => x.layer_norm(axes, 0.5),
        }
    }
}
