use tightrope::{Device, Tensor};

use super::{Backward, Size, Workload};

pub fn build(device: &Device, size: Size) -> Workload {
    let shape @ [_, classes, height, width] = match size {
        Size::Full => [1, 192, 384, 1248],
        Size::Small => [1, 48, 96, 312],
    };
    // Each pixel has a distribution over the classes: a ramp, starting at a class of its own.
    let (pixels, total) = (height * width, classes * (classes + 1) / 2);
    let rank = move |at: usize| (at / pixels + at % pixels) % classes + 1;
    let p = Tensor::from_fn(device, shape, move |at| rank(at) as f32 / total as f32);

    Workload::new(Backward::Gradients(vec![p.clone()]), move |_| {
        let surprise = -(&p + 1e-9).log();
        let entropy = (surprise * &p).sum(1);
        entropy.mean(..)
    })
}
