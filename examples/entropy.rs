//! A one-line reduction makes no full-size temporary, and cached memory is not taken for live.

use tightrope::{Bytes, Device, Result, Tensor};

fn main() -> Result<()> {
    let device = match std::env::args().nth(1) {
        Some(kind) => Device::builder().kind(kind.parse()?).open()?,
        None => Device::builder().open()?,
    };
    let p = Tensor::rand(&device, [4, 64, 256, 256]).softmax(1).eval()?;
    let size = p.numel() as u64 * 4;

    let entropy = -((&p + 1e-9).log() * &p).sum(1);
    println!("{}\n", device.plan([&entropy])?);
    let (entropy, peak) = device.measure(|| entropy.eval());
    println!("the entropy of {} took {} more\n", Bytes::new(size), Bytes::new(peak.added_bytes));
    assert!(peak.added_bytes <= size / 32);

    drop(entropy?);
    let memory = device.memory();
    println!("{memory}");
    assert!(memory.live_bytes == size && memory.cached_bytes > 0);
    device.release_cache();
    assert_eq!(device.memory().reserved_bytes, size + memory.staging_bytes);
    Ok(())
}
