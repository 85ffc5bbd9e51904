//! An LSTM's forward and backward pass on the CPU: `cargo bench --bench recurrent`.
//! `benches/torch_recurrent.py` times the same in PyTorch.

use std::time::Instant;

use tightrope::nn::{Linear, Lstm, Module, RecurrentConfig};
use tightrope::{Device, Result, Step, Tensor};

/// The batch, the steps and the width.
const SIZES: [[usize; 3]; 3] = [[32, 128, 256], [32, 128, 512], [8, 512, 128]];

const ROUNDS: usize = 9;

fn by_hand([from_input, from_state]: &[Linear; 2], x: &Tensor) -> Tensor {
    let zeros = Tensor::zeros(x.device(), [x.size(0), x.size(2)]);
    let (mut h, mut c, mut outputs) = (zeros.clone(), zeros, Vec::new());
    for step in from_input.forward(x).unbind(1) {
        let [input, forget, cell, output] = (step + from_state.forward(&h)).chunk(1);
        c = forget.sigmoid() * c + input.sigmoid() * cell.tanh();
        h = output.sigmoid() * c.tanh();
        outputs.push(h.clone());
    }
    Tensor::stack(&outputs, 1)
}

/// Times the loss and the gradients of the input and of every parameter, graph building included.
fn measure(name: &str, x: &Tensor, model: &dyn Module, forward: impl Fn() -> Tensor) -> Result<()> {
    let params: Vec<Tensor> = model.params().iter().map(|param| param.tensor()).collect();
    let mut seconds = Vec::new();
    for _ in 0..=ROUNDS {
        let started = Instant::now();
        let loss = forward().square().mean(..);
        let gradients = loss.grad(params.iter().chain([x]))?;
        drop(gradients.iter().fold(Step::new(x.device()).output(&loss), Step::output).run()?);
        seconds.push(started.elapsed().as_secs_f64());
    }
    let first = seconds.remove(0);
    seconds.sort_by(f64::total_cmp);
    let [first, median] = [first, seconds[ROUNDS / 2]].map(|seconds| seconds * 1e3);
    println!(
        "{name:<8} {:<15} {median:>7.1} ms, the first {first:>7.1} ms",
        format!("{:?}", x.shape())
    );
    Ok(())
}

fn main() -> Result<()> {
    for size @ [_, _, width] in SIZES {
        let device = Device::cpu();
        let x = Tensor::randn(&device, size).eval()?;
        let lstm = Lstm::new(&device, width, width, RecurrentConfig::new());
        measure("nn::Lstm", &x, &lstm, || lstm.forward(&x).0)?;
        let layers = [(); 2].map(|()| Linear::new(&device, width, 4 * width));
        measure("by hand", &x, &layers, || by_hand(&layers, &x))?;
    }
    Ok(())
}
