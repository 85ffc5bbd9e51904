//! Trains a small classifier from scratch, to tell three interleaved spirals apart.

use std::f32::consts::TAU;

use tightrope::nn::{Dropout, LayerNorm, Linear, Module};
use tightrope::optim::{AdamW, Group, Schedule};
use tightrope::{DType, Device, Result, Tensor, module};

const CLASSES: usize = 3;
const STEPS: u64 = 400;

module! {
    struct Classifier {
        layers: Vec<(Linear, LayerNorm)>,
        dropout: Dropout,
        head: Linear,
    }
}

impl Classifier {
    fn new(device: &Device, width: usize) -> Self {
        let layer = |inputs| (Linear::new(device, inputs, width), LayerNorm::new(device, width));
        let head = Linear::new(device, width, CLASSES);
        Self { layers: vec![layer(2), layer(width)], dropout: Dropout::new(0.1), head }
    }

    fn forward(&self, points: &Tensor) -> Tensor {
        let mut x = points.clone();
        for (linear, norm) in &self.layers {
            x = norm.forward(&linear.forward(&x)).gelu();
        }
        self.head.forward(&self.dropout.forward(&x))
    }
}

/// Fresh points `[count, 2]`, and the spiral that each lies on.
fn spirals(device: &Device, count: usize) -> (Tensor, Tensor) {
    let labels = Tensor::randint(device, 0..CLASSES as i32, [count]);
    let radius = Tensor::rand(device, [count]) * 0.9 + 0.1;
    let angle = (&radius + &labels / CLASSES as f64) * TAU + Tensor::randn(device, [count]) * 0.2;
    (Tensor::stack([&(&radius * angle.cos()), &(&radius * angle.sin())], 1), labels)
}

fn main() -> Result<()> {
    let device = Device::builder().budget("16MiB".parse()?).open()?;
    let model = Classifier::new(&device, 64);
    let mut optimizer = AdamW::new(&model)
        .lr(1e-2)
        .schedule(Schedule::cosine(STEPS).warmup(20))
        .group(Group::matching(&model, |_, param| param.tensor().rank() == 1).weight_decay(0.0));

    for step in 1..=STEPS {
        let (points, labels) = spirals(&device, 128);
        let loss = optimizer.step(|| model.forward(&points).cross_entropy(&labels))?;
        if step % 100 == 0 {
            println!("step {step}  loss {:.4}", loss.item::<f32>()?);
        }
    }

    model.eval();
    let (points, labels) = spirals(&device, 2000);
    let correct = model.forward(&points).argmax(1).eq(&labels).cast(DType::F32);
    let accuracy: f32 = correct.mean(..).item()?;
    println!("{:.1}% of new points are classified rightly", 100.0 * accuracy);
    assert!(accuracy > 0.95);
    Ok(())
}
