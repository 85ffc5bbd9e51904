//! BatchNorm, a residual sum and a leaky ReLU, whose input the backward pass rebuilds from their
//! output. A budget gets the same saving exactly, by recomputing; an inverse saves that work too.

use tightrope::nn::{BatchNorm, Conv1d};
use tightrope::{Bytes, Conv, Device, Result, Tensor, grad, invertible};

const SLOPE: f64 = 0.1;

struct Layer {
    conv: Conv1d,
    norm: BatchNorm,
}

impl Layer {
    fn plain(&self, x: &Tensor) -> Tensor {
        (self.norm.forward(&self.conv.forward(x)) + x).leaky_relu(SLOPE)
    }

    fn inverted(&self, x: &Tensor) -> Tensor {
        // The statistics are outputs too: they are tiny, and the inverse needs them.
        let [y, _, _] = invertible(
            [&self.conv.forward(x)],
            |[convolved]| {
                let [mean, variance] = self.norm.statistics(convolved);
                let normalised = self.norm.normalize(convolved, [&mean, &variance]);
                [(normalised + x).leaky_relu(SLOPE), mean, variance]
            },
            |[y, mean, variance]| {
                [self.norm.invert(&(y.leaky_relu(1.0 / SLOPE) - x), [mean, variance])]
            },
        );
        y
    }
}

fn main() -> Result<()> {
    let device = Device::builder().open()?;
    let conv = || Conv1d::new(&device, 32, 32, [1], Conv::new());
    let layers: Vec<Layer> =
        (0..16).map(|_| Layer { conv: conv(), norm: BatchNorm::new(&device, 32) }).collect();
    let x = Tensor::randn(&device, [8, 32, 1024]).eval()?;

    let mut results = Vec::new();
    for (name, forward) in
        [("plain", Layer::plain as fn(&Layer, &Tensor) -> Tensor), ("inverted", Layer::inverted)]
    {
        let y = layers.iter().fold(x.clone(), |x, layer| forward(layer, &x));
        let [gradient] = grad(&y.square().mean(..), [&layers[0].conv.weight.tensor()])?;
        let peak = device.plan([&gradient])?.peak_bytes();
        println!("{name:<8}  peak {}", Bytes::new(peak));
        results.push((peak, gradient.eval()?));
    }
    let [(plain_peak, plain), (peak, rebuilt)] = &results[..] else { unreachable!() };
    let error = ((rebuilt - plain).abs().max(..) / plain.abs().max(..)).item::<f32>()?;
    println!("the gradients differ by {error:e} of the largest");
    assert!(error < 1e-2 && 10 * peak < 7 * plain_peak);
    Ok(())
}
