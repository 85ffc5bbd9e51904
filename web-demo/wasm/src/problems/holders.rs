use tightrope::nn::{BatchNorm, Conv1d};
use tightrope::optim::Sgd;
use tightrope::{Conv, Device, Tensor, module, scope};

use super::{Backward, Size, Workload, noise};

struct Layer {
    conv: Conv1d,
    norm: BatchNorm,
}
module!(Layer { conv, norm });

impl Layer {
    fn new(device: &Device, channels: usize, width: usize) -> Self {
        let conv = Conv1d::new(device, channels, channels, [width], Conv::new().padding(width / 2));
        Self { conv: conv.without_bias(), norm: BatchNorm::new(device, channels) }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.conv.forward(x);
        self.norm.forward(&x)
    }
}

/// Three layers. Before the last activation, every earlier block's output joins in.
struct Block {
    main: [Layer; 3],
    residual: Vec<Layer>,
}
module!(Block { main, residual });

impl Block {
    fn forward(&self, sources: &[Tensor]) -> Tensor {
        let [first, second, third] = &self.main;
        let x = first.forward(&sources[sources.len() - 1]).leaky_relu(0.01);
        let x = second.forward(&x).leaky_relu(0.01);
        let mut x = third.forward(&x);
        for (layer, source) in self.residual.iter().zip(sources) {
            x = x + scope("residual", || layer.forward(source));
        }
        x.leaky_relu(0.01)
    }
}

pub fn build(device: &Device, size: Size) -> Workload {
    let (depth, shape @ [_, channels, _]) = match size {
        Size::Full => (5, [8, 256, 1024]),
        Size::Small => (3, [4, 16, 1024]),
    };
    let block = |sources| Block {
        main: [11; 3].map(|width| Layer::new(device, channels, width)),
        residual: (0..sources).map(|_| Layer::new(device, channels, 1)).collect(),
    };
    let blocks: Vec<Block> = (1..=depth).map(block).collect();
    let signal = Tensor::from_fn(device, shape, |at| noise(at) * 2.0 - 1.0);

    Workload::new(Backward::Sgd(Sgd::new(&blocks).lr(0.1)), move |_| {
        let mut sources = vec![signal.clone()];
        for (number, block) in blocks.iter().enumerate() {
            sources.push(scope(format!("block {number}"), || block.forward(&sources)));
        }
        sources[depth].square().mean(..)
    })
}
