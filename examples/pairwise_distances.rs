//! The logsumexp of all squared distances between two sets of 20,000 points, and its gradients, in
//! 16 MiB. The matrix of distances alone would be 1.5 GiB.

use tightrope::{Bytes, Device, Result, Tensor, grad};

fn main() -> Result<()> {
    let device = Device::builder().budget(Bytes::mib(16)).open()?;
    let x = Tensor::rand(&device, [20_000, 3]).eval()?;
    let y = Tensor::rand(&device, [20_000, 3]).eval()?;

    let distances = (x.unsqueeze(1) - y.unsqueeze(0)).square().sum(2);
    let loss = distances.logsumexp(..);
    let [dx, dy] = grad(&loss, [&x, &y])?;
    println!("{}", device.plan([&loss, &dx, &dy])?);

    let [loss, dx, dy] = device.eval([&loss, &dx, &dy])?;
    println!("loss {}\ndx {}", loss.show()?, dx.show()?);
    println!("measured peak {}", Bytes::new(device.memory().peak_bytes));

    // Moving both sets together changes no distance, so the gradients cancel.
    let drift = (dx.sum(0) + dy.sum(0)).abs().max(0).item::<f32>()?;
    assert!(drift < 1e-4 && dx.abs().sum(..).item::<f32>()? > 0.1);
    Ok(())
}
