//! Causal attention over 16,384 tokens, forward and backward, in 192 MiB. The scores alone would be
//! 4 GiB.

use tightrope::{Attention, Bytes, Device, Result, Tensor, grad};

fn main() -> Result<()> {
    let device = Device::builder().budget(Bytes::mib(192)).open()?;
    let random = || Tensor::randn(&device, [1, 4, 16_384, 64]).eval();
    let (q, k, v, upstream) = (random()?, random()?, random()?, random()?);

    let y = q.attention(&k, &v, Attention::new().causal(true));
    let [dq, dk, dv] = grad(&(&y * &upstream).sum(..), [&q, &k, &v])?;
    println!("{}", device.plan([&y, &dq, &dk, &dv])?);
    let [y, dq, _dk, _dv] = device.eval([&y, &dq, &dk, &dv])?;
    println!("measured peak {}", Bytes::new(device.memory().peak_bytes));

    // The last query sees every key, so plain tensor code can check its row.
    let last = |x: &Tensor| x.slice(2, -1..);
    let query = last(&q);
    let plain = (query.matmul(k.t()) / 8.0).softmax(-1).matmul(&v);
    let [plain_dq] = grad(&(&plain * last(&upstream)).sum(..), [&query])?;
    let error =
        (last(&y) - plain).abs().maximum((last(&dq) - plain_dq).abs()).max(..).item::<f32>()?;
    println!("the last row differs from plain attention by {error:e}");
    assert!(error < 1e-5);
    Ok(())
}
