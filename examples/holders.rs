//! What a dense-residual network keeps for backward, and for whom. A budget then saves half of it.

use tightrope::{Bytes, Conv, Device, Offload, Plan, Result, Role, Step, Tensor, scope};

/// Each block takes the sum of all the outputs before it.
fn gradients(device: &Device) -> Result<Vec<Tensor>> {
    let filters: Vec<Tensor> = (0..6).map(|_| Tensor::randn(device, [32, 32, 3]) * 0.1).collect();
    let mut sum = Tensor::randn(device, [8, 32, 1024]);
    for (n, filter) in filters.iter().enumerate() {
        sum = scope(format_args!("block {n}"), || {
            let mixed = sum.conv1d(filter, Conv::new().padding(1));
            let active = (mixed.batch_norm(None, 1e-5) + &sum).leaky_relu(0.01);
            active + &sum
        });
    }
    sum.square().mean(..).grad(&filters)
}

fn activation_bytes(plan: &Plan) -> u64 {
    plan.trace().requested_bytes_of(Role::Activation).into_iter().max().unwrap_or(0)
}

fn main() -> Result<()> {
    let kind = std::env::args().nth(1).map(|kind| kind.parse()).transpose()?;
    let builder = kind.into_iter().fold(Device::builder(), |builder, kind| builder.kind(kind));
    let device = builder.clone().open()?;
    let ample = device.plan(&gradients(&device)?)?;
    let holders = ample.holders();
    holders.iter().take(4).for_each(|holder| println!("{holder:#}"));
    assert!(holders.iter().any(|holder| holder.needed_by.len() > 1));

    let budget = Bytes::new(ample.peak_bytes() - activation_bytes(&ample) / 2);
    let device = builder.budget(budget).offload(Offload::None).open()?;
    let gradients = gradients(&device)?;
    let tight = device.plan(&gradients)?;
    println!("\n{tight}");
    gradients.iter().fold(Step::new(&device), |step, g| step.output(g)).run()?;
    assert!(tight.recomputed_flops() > 0 && device.memory().peak_bytes == tight.peak_bytes());
    Ok(())
}
