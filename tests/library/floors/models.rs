//! Models of several kinds, each as a user would write it. They give their gradients and their loss.

use tightrope::{Attention, Conv, Device, PadMode, Pool, Tensor, grad};

/// Makes the same weights and data on every device.
pub struct Lab<'a> {
    device: &'a Device,
    weights: Vec<Tensor>,
    made: usize,
}

impl<'a> Lab<'a> {
    pub fn results(device: &'a Device, model: &dyn Fn(&mut Lab) -> Tensor) -> Vec<Tensor> {
        let mut lab = Self { device, weights: Vec::new(), made: 0 };
        let loss = model(&mut lab);
        [loss.grad(&lab.weights).unwrap(), vec![loss]].concat()
    }

    fn noise(&mut self, shape: &[usize], scale: f32) -> Tensor {
        self.made += 1;
        let seed = 31 * self.made;
        Tensor::from_fn(self.device, shape, move |at| {
            ((at * at % 1009 + seed) as f32).sin() * scale
        })
    }

    fn integers(&self, shape: &[usize], step: usize, bound: usize) -> Tensor {
        Tensor::from_fn(self.device, shape, move |at| (at * step % bound) as i32)
    }

    fn weight(&mut self, shape: &[usize], fan_in: usize) -> Tensor {
        let weight = self.noise(shape, (2.0 / fan_in as f32).sqrt());
        self.weights.push(weight.clone());
        weight
    }

    fn linear(&mut self, x: &Tensor, outputs: usize) -> Tensor {
        x.matmul(self.weight(&[x.size(-1), outputs], x.size(-1))) + self.weight(&[outputs], 64)
    }

    fn conv(&mut self, x: &Tensor, outputs: usize, size: usize, stride: usize) -> Tensor {
        let shape = [vec![outputs, x.size(1)], vec![size; x.rank() - 2]].concat();
        let weight = self.weight(&shape, shape[1..].iter().product());
        let options = Conv::new().padding((size - 1) / 2).stride(stride);
        let options = options.bias(&self.weight(&[outputs], 64));
        if x.rank() == 4 { x.conv2d(&weight, options) } else { x.conv3d(&weight, options) }
    }
}

/// Repeats each element twice along every spatial axis.
fn doubled(x: &Tensor) -> Tensor {
    (2..x.rank() as isize).fold(x.clone(), |x, axis| {
        let mut shape = x.shape().to_vec();
        shape.insert(axis as usize + 1, 2);
        x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)
    })
}

/// An encoder and a decoder with skips, whose blocks end in `finish`.
fn hourglass(lab: &mut Lab, x: &Tensor, widths: &[usize], finish: fn(Tensor) -> Tensor) -> Tensor {
    let block =
        |lab: &mut Lab, x: Tensor| (0..2).fold(x, |x, _| finish(lab.conv(&x, widths[0], 3, 1)));
    let skip = block(lab, x.clone());
    if widths.len() == 1 {
        return skip;
    }
    let pool = if x.rank() == 4 { Tensor::max_pool2d } else { Tensor::avg_pool3d };
    let deep = hourglass(lab, &pool(&skip, Pool::new(2)), &widths[1..], finish);
    let narrow = lab.conv(&deep, widths[0], 1, 1);
    block(lab, Tensor::cat([&skip, &doubled(&narrow)], 1))
}

/// The images meet only in the Dice term of the loss.
pub fn unet(lab: &mut Lab, [batch, side]: [usize; 2], widths: &[usize]) -> Tensor {
    let (images, labels) =
        (lab.noise(&[batch, 3, side, side], 1.0), lab.integers(&[batch, side, side], 7, 4));
    let features = hourglass(lab, &images, widths, |x| x.group_norm(2, 1e-5).silu());
    let logits = lab.conv(&features, 4, 1, 1);
    let (p, truth) = (logits.softmax(1), labels.one_hot(4).permute([0, 3, 1, 2]));
    let dice = (&p * &truth).sum([0, 2, 3]) * 2.0 / (&p + &truth).sum([0, 2, 3]);
    logits.cross_entropy(&labels) - dice.mean(..)
}

/// Every layer couples the images.
pub fn batch_normed(lab: &mut Lab, [batch, side]: [usize; 2], widths: &[usize]) -> Tensor {
    let images = lab.noise(&[batch, 3, side, side], 1.0);
    let features = hourglass(lab, &images, widths, |x| x.batch_norm(None, 1e-5).silu());
    lab.conv(&features, 3, 1, 1).mse_loss(&images)
}

/// One volume, with convolutions, pools and upsampling.
pub fn volume(lab: &mut Lab, [depth, side]: [usize; 2], widths: &[usize]) -> Tensor {
    let scan = lab.noise(&[1, 1, depth, side, side], 1.0);
    let features = hourglass(lab, &scan, widths, |x| x.silu());
    lab.conv(&features, 1, 1, 1).mse_loss(&scan)
}

/// Residual convolutions on one photograph.
pub fn denoiser(
    lab: &mut Lab,
    [height, width]: [usize; 2],
    channels: usize,
    blocks: usize,
) -> Tensor {
    let [noisy, clean] = [(); 2].map(|()| lab.noise(&[1, 3, height, width], 1.0));
    let mut x = lab.conv(&noisy, channels, 3, 1);
    for _ in 0..blocks {
        let hidden = lab.conv(&x, channels, 3, 1).silu();
        x = &x + lab.conv(&hidden, channels, 3, 1) * 0.1;
    }
    (&noisy + lab.conv(&x, 3, 3, 1)).mse_loss(&clean)
}

/// Classes for each pixel of one image, with its edges reflected.
pub fn segmenter(
    lab: &mut Lab,
    [height, width]: [usize; 2],
    channels: usize,
    classes: usize,
) -> Tensor {
    let mut x = lab.noise(&[1, 3, height, width], 1.0);
    for _ in 0..3 {
        let weight = lab.weight(&[channels, x.size(1), 3, 3], 9 * x.size(1));
        x = x.conv2d(&weight, Conv::new().padding(1).padding_mode(PadMode::Reflect)).silu();
    }
    lab.conv(&x, classes, 1, 1).cross_entropy(&lab.integers(&[1, height, width], 7, classes))
}

/// Attention whose queries, keys and values are one product, taken apart along a new first axis.
pub fn packed_attention(lab: &mut Lab, [batch, length]: [usize; 2], depth: usize) -> Tensor {
    let mut x = lab.noise(&[batch, length, 8], 1.0);
    for _ in 0..depth {
        let packed =
            lab.linear(&x, 384).reshape([batch, length, 3, 4, 32]).permute([2, 0, 3, 1, 4]);
        let [q, k, v] = [0, 1, 2].map(|n| packed.select(0, n));
        x = q.attention(&k, &v, Attention::new()).transpose(1, 2).flatten(2, 3);
    }
    x.square().mean(..)
}

/// A radiance field: an MLP on the samples of each ray, and volume rendering along it.
pub fn radiance_field(
    lab: &mut Lab,
    [rays, samples]: [usize; 2],
    width: usize,
    depth: usize,
) -> Tensor {
    let [origins, directions] = [(); 2].map(|()| lab.noise(&[rays, 1, 3], 1.0));
    let distances = Tensor::arange(lab.device, 0..samples as i32).unsqueeze(1) / samples as f64;
    let frequencies = lab.noise(&[10], 4.0);
    let angles = ((origins + directions * distances).unsqueeze(-1) * frequencies).flatten(2, 3);
    let encoded = Tensor::cat([&angles.sin(), &angles.cos()], 2);
    let mut x = encoded.clone();
    for layer in 0..depth {
        let input = if layer == depth / 2 { Tensor::cat([&x, &encoded], 2) } else { x };
        x = lab.linear(&input, width).silu();
    }
    let density = lab.linear(&x, 1).softplus() / samples as f64;
    let weights = (&density - density.cumsum(1)).exp() * (1.0 - (-&density).exp());
    let colours = (lab.linear(&x, 3).sigmoid() * weights).sum(1);
    colours.mse_loss(&lab.noise(&[rays, 3], 1.0))
}

/// Two encoders, and a contrastive loss in which every pair of the batch meets.
pub fn two_towers(
    lab: &mut Lab,
    [batch, tokens]: [usize; 2],
    width: usize,
    depth: usize,
) -> Tensor {
    let [left, right] = [tokens, tokens / 2].map(|tokens| {
        let table = lab.weight(&[256, width], 2);
        let mut x = table.embedding(&lab.integers(&[batch, tokens], tokens + 1, 251));
        for _ in 0..depth {
            let hidden = lab.linear(&x.layer_norm(-1, 1e-5), 4 * width).gelu();
            x = &x + lab.linear(&hidden, width);
        }
        x.mean(1).rms_norm(-1, 1e-6) / (width as f64).sqrt()
    });
    let (logits, own) =
        (left.matmul(right.t()) * 10.0, Tensor::arange(lab.device, 0..batch as i32));
    logits.cross_entropy(&own) + logits.t().cross_entropy(&own)
}

/// Tokens come first and the batch second, and each layer mixes the tokens.
pub fn length_first(
    lab: &mut Lab,
    [length, batch]: [usize; 2],
    width: usize,
    depth: usize,
) -> Tensor {
    let mut x = lab.noise(&[length, batch, 4], 1.0);
    for _ in 0..depth {
        let hidden = lab.linear(&x, width).silu();
        x = &hidden - hidden.mean_keepdim(0) * 0.5;
    }
    x.square().mean(..)
}

/// Graph attention, with a norm after each layer.
pub fn message_passing(
    lab: &mut Lab,
    [nodes, edges]: [usize; 2],
    width: usize,
    depth: usize,
) -> Tensor {
    let [from, to] = [1, 7].map(|step| lab.integers(&[edges], step, nodes));
    let mut h = lab.noise(&[nodes, width], 1.0);
    for _ in 0..depth {
        let ends = Tensor::cat([&h.index_select(0, &from), &h.index_select(0, &to)], 1);
        let message = lab.linear(&ends, width).silu();
        let score = lab.linear(&message, 1).squeeze(1).tanh().exp();
        let total = Tensor::zeros(lab.device, [nodes]).scatter_add(0, &to, &score);
        let weighted = message * (&score / total.index_select(0, &to)).unsqueeze(1);
        let sum = h.zeros_like().scatter_add(0, &to.unsqueeze(1).expand([edges, width]), &weighted);
        h = (&h + lab.linear(&sum, width).silu()).layer_norm(-1, 1e-5);
    }
    h.mse_loss(&lab.noise(&[nodes, width], 1.0))
}

/// A joint network, of whose logits a recurrence over the labels takes two for each row.
pub fn transducer(
    lab: &mut Lab,
    [frames, labels]: [usize; 2],
    width: usize,
    words: usize,
) -> Tensor {
    let joint =
        (lab.weight(&[2, frames, 1, width], 2) + lab.weight(&[2, 1, labels, width], 2)).tanh();
    let scores = lab.linear(&joint, words).log_softmax(-1);
    let spoken = lab.integers(&[2, 1, labels, 1], 5, words).expand([2, frames, labels, 1]);
    let (emit, blank) = (scores.gather(3, &spoken).squeeze(3), scores.select(3, 0));
    let waited = blank.cumsum(1) - &blank;
    let future = Tensor::ones(lab.device, [frames, frames]).tril(0).eq(0.0);
    let mut alpha = waited.select(2, 0);
    for u in 1..labels {
        let paths = (&alpha + emit.select(2, u - 1) - waited.select(2, u)).unsqueeze(1);
        alpha = paths.expand([2, frames, frames]).masked_fill(&future, -1e30).logsumexp(-1)
            + waited.select(2, u);
    }
    -(alpha.select(1, -1) + blank.select(2, -1).select(1, -1)).mean(..)
}

/// Cross-entropy after bilinear upsampling by four, written with indices.
pub fn upsampled_loss(lab: &mut Lab, side: usize, classes: usize) -> Tensor {
    let source = |i: usize| ((i as f32 + 0.5) / 4.0 - 0.5).max(0.0);
    let [low, high] = [0, 1].map(|next| {
        Tensor::from_fn(lab.device, [4 * side], move |i| {
            (source(i) as usize + next).min(side - 1) as i32
        })
    });
    let share = Tensor::from_fn(lab.device, [4 * side], move |i| source(i).fract());
    let blend = |x: &Tensor, axis, share: &Tensor| {
        x.index_select(axis, &low) * (1.0 - share) + x.index_select(axis, &high) * share
    };
    let wide = blend(&lab.weight(&[2, classes, side, side], 2), 3, &share);
    blend(&wide, 2, &share.unsqueeze(1)).cross_entropy(&lab.integers(
        &[2, 4 * side, 4 * side],
        7,
        classes,
    ))
}

/// A loss on a critic's gradient, so that the step has second derivatives.
pub fn gradient_penalty(lab: &mut Lab, [batch, side]: [usize; 2], widths: &[usize]) -> Tensor {
    let x = lab.noise(&[batch, 3, side, side], 1.0);
    let layer = |x: Tensor, &width: &usize| lab.conv(&x, width, 4, 2).group_norm(1, 1e-5).silu();
    let [slope] = grad(&widths.iter().fold(x.clone(), layer).sum(..), [&x]).unwrap();
    (slope.square().sum([1, 2, 3]).sqrt() - 1.0).square().mean(..)
}
