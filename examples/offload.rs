//! Offload moves the value behind every handle, once, and never raises the peak.

use tightrope::{Bytes, Device, Offload, Result, Tensor, grad};

fn main() -> Result<()> {
    let builder = Device::builder().budget(Bytes::mib(16)).offload(Offload::Host);
    let device = match std::env::args().nth(1) {
        Some(kind) => builder.kind(kind.parse()?).open()?,
        None => builder.open()?,
    };
    // Each is twice the budget, and the program holds on to both.
    let a = Tensor::full(&device, [8192, 1024], 2.0).eval()?;
    let b = Tensor::full(&device, [8192, 1024], 3.0).eval()?;

    let before = device.counters();
    let loss = (&a * &b).mean(..);
    let [da, db] = grad(&loss, [&a, &b])?;
    let [loss, _da, _db] = device.eval([&loss, &da, &db])?;
    println!("loss {}\n\n{}\n\n{}", loss.show()?, device.snapshot(), device.memory());

    assert_eq!(loss.item::<f32>()?, 6.0);
    assert!(device.memory().peak_bytes <= 16 << 20);
    // Only the two gradients were written out. `a` and `b` were there already.
    assert_eq!(device.counters().stored_bytes - before.stored_bytes, 64 << 20);
    Ok(())
}
