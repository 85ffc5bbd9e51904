//! A model of your own, end to end: a vision transformer is planned, trained under a budget,
//! evaluated, saved and loaded. It learns which quarter of a noisy image is the bright one.
//!
//! A copy in a crate of your own also needs `tempfile`.

use tightrope::io::Safetensors;
use tightrope::nn::{Conv2d, Dropout, Init, LayerNorm, Linear, Module, MultiheadAttention};
use tightrope::optim::{AdamW, Schedule};
use tightrope::{Attention, Bytes, Conv, Device, DeviceKind, Param, Result, Tensor, module};

const SIDE: usize = 8;
const PATCH: usize = 4;
const WIDTH: usize = 16;
const STEPS: u64 = 60;
const BUDGET: Bytes = Bytes::kib(256);

module! {
    struct Block {
        attention_norm: LayerNorm,
        attention: MultiheadAttention,
        mlp_norm: LayerNorm,
        up: Linear,
        down: Linear,
        dropout: Dropout,
    }
}

impl Block {
    fn new(device: &Device) -> Self {
        Self {
            attention_norm: LayerNorm::new(device, WIDTH),
            attention: MultiheadAttention::new(device, WIDTH, 2),
            mlp_norm: LayerNorm::new(device, WIDTH),
            up: Linear::new(device, WIDTH, 2 * WIDTH),
            down: Linear::new(device, 2 * WIDTH, WIDTH),
            dropout: Dropout::new(0.05),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let normed = self.attention_norm.forward(x);
        let x = x + self.attention.forward(&normed, &normed, Attention::new());
        let hidden = self.up.forward(&self.mlp_norm.forward(&x)).gelu();
        x + self.dropout.forward(&self.down.forward(&hidden))
    }
}

module! {
    struct VisionTransformer {
        patches: Conv2d,
        class: Param,
        positions: Param,
        blocks: Vec<Block>,
        norm: LayerNorm,
        head: Linear,
    }
}

impl VisionTransformer {
    fn new(device: &Device) -> Self {
        Self {
            patches: Conv2d::new(device, 1, WIDTH, PATCH, Conv::new().stride(PATCH)),
            class: Init::Constant(0.0).param(device, [WIDTH]),
            positions: Init::Normal(0.5).param(device, [1 + (SIDE / PATCH).pow(2), WIDTH]),
            blocks: (0..2).map(|_| Block::new(device)).collect(),
            norm: LayerNorm::new(device, WIDTH),
            head: Linear::new(device, WIDTH, 4),
        }
    }

    /// Maps images `[batch, 1, SIDE, SIDE]` to logits `[batch, 4]`.
    fn forward(&self, images: &Tensor) -> Tensor {
        let patches = self.patches.forward(images).flatten(2, 3).t();
        let class = self.class.tensor().expand([images.size(0), 1, WIDTH]);
        let mut x = Tensor::cat([&class, &patches], 1) + &self.positions;
        for block in &self.blocks {
            x = block.forward(&x);
        }
        self.head.forward(&self.norm.forward(&x.select(1, 0)))
    }
}

/// Fresh images, and the bright quarter of each.
fn batch(device: &Device, count: usize) -> (Tensor, Tensor) {
    let labels = Tensor::randint(device, 0..4, [count]);
    let quarters = labels.one_hot(4).reshape([count, 2, 1, 2, 1]);
    let clean = quarters.expand([count, 2, SIDE / 2, 2, SIDE / 2]).reshape([count, 1, SIDE, SIDE]);
    (&clean + Tensor::randn(device, clean.shape()) * 0.5, labels)
}

fn accuracy(logits: &Tensor, labels: &Tensor) -> Tensor {
    logits.argmax(1).eq(labels).mean(0)
}

fn main() -> Result<()> {
    // A budget as tiny as this model is less than wgpu's staging buffers, so it names the CPU.
    let device = Device::builder().kind(DeviceKind::Cpu).budget(BUDGET).open()?;
    device.set_seed(1);
    let model = VisionTransformer::new(&device);
    let mut optimizer = AdamW::new(&model).lr(1e-2).schedule(Schedule::cosine(STEPS).warmup(5));

    let (images, labels) = batch(&device, 32);
    println!("{} parameters on {device}", model.num_params());
    println!("{}", optimizer.plan(|| model.forward(&images).cross_entropy(&labels))?);

    for step in 0..STEPS {
        let (images, labels) = batch(&device, 32);
        let [loss, right] = optimizer.step(|| {
            let logits = model.forward(&images);
            [logits.cross_entropy(&labels), accuracy(&logits, &labels)]
        })?;
        if step % 10 == 0 {
            let [loss, right]: [f32; 2] = [loss.item()?, right.item()?];
            println!("step {step:2}  loss {loss:.4}  accuracy {right:.2}");
        }
    }

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    Safetensors::save_module(&path, &model)?;
    let loaded = VisionTransformer::new(&device);
    Safetensors::open(&path)?.load_into(&loaded)?;

    let (images, labels) = batch(&device, 256);
    for (name, model) in [("trained", &model), ("loaded", &loaded)] {
        model.eval();
        let right: f32 = accuracy(&model.forward(&images), &labels).item()?;
        println!("the {name} model classifies {:.1}% of new images rightly", 100.0 * right);
        assert!(right > 0.95);
    }
    println!("{}", device.memory());
    assert!(device.memory().peak_bytes <= BUDGET.get());
    Ok(())
}
