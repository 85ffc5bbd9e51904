//! Expand, gather, multiply and sum never write the huge product, forward or backward.

use tightrope::{Bytes, Device, Effect, Result, Tensor, grad};

fn main() -> Result<()> {
    let device = match std::env::args().nth(1) {
        Some(kind) => Device::builder().kind(kind.parse()?).open()?,
        None => Device::builder().open()?,
    };
    let full = [64, 512, 1024];
    let table = Tensor::randn(&device, [1, 512, 1024]).eval()?;
    let weights = Tensor::randn(&device, [64, 512, 1]).eval()?;
    let index = Tensor::randint(&device, 0..512, [64, 512, 1]).eval()?;

    let repeated = table.expand(full);
    let picked = repeated.gather(1, &index.expand(full));
    let product = picked * &weights;
    let sums = product.sum(1);
    let [d_table, d_weights] = grad(&sums.square().mean(..), [&table, &weights])?;

    let plan = device.plan([&d_table, &d_weights])?;
    println!("{plan}\n");
    let has = |effect| plan.lines().iter().any(|line| line.effect == effect);
    assert!(has(Effect::View) && has(Effect::Fused));

    let (gradients, peak) = device.measure(|| device.eval([&d_table, &d_weights]));
    let size = product.numel() as u64 * 4;
    println!("the product is {}; the peak was {}", Bytes::new(size), Bytes::new(peak.bytes));
    assert!(peak.bytes == plan.peak_bytes() && peak.bytes < size / 16);
    gradients.map(drop)
}
