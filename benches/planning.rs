//! What planning and keeping origins cost: `cargo bench --bench planning`.

use std::time::Instant;

use tightrope::models::{Gpt2, Gpt2Config};
use tightrope::nn::Linear;
use tightrope::optim::AdamW;
use tightrope::{Bytes, Device, DeviceKind, Offload, Plan, Result, Tensor};

type Planner<'a> = &'a dyn Fn(&Device) -> Result<Plan>;

fn distilgpt2(device: &Device) -> Result<Plan> {
    let model = Gpt2::new(device, Gpt2Config::from_json(r#"{"n_layer": 6}"#)?.with_dropout(0.0))?;
    let [x, y] = [0, 1].map(|token| Tensor::from_vec(device, vec![token; 2048], [4, 512]));
    AdamW::new(&model).plan(|| model.loss(&x, &y))
}

/// A residual network of about `nodes` nodes, those of the backward pass included.
fn deep_network(device: &Device, nodes: u64) -> Result<Plan> {
    let build = |depth: u64| {
        let layers: Vec<Linear> = (0..depth).map(|_| Linear::new(device, 64, 64)).collect();
        let weights: Vec<Tensor> = layers.iter().map(|layer| layer.weight.tensor()).collect();
        let before = device.counters().nodes;
        let x = Tensor::from_fn(device, [1024, 64], |_| 1.0);
        let loss = layers.iter().fold(x, |x, layer| layer.forward(&x).tanh() + x).square().mean(..);
        loss.grad(&weights).map(|gradients| (device.counters().nodes - before, gradients))
    };
    let (per_hundred, _) = build(100)?;
    device.plan(&build((100 * nodes).div_ceil(per_hundred))?.1)
}

fn measure(name: &str, planner: Planner, budget: Bytes, offload: Offload) -> Result<Plan> {
    let device = Device::builder().kind(DeviceKind::Cpu).budget(budget).offload(offload).open()?;
    let started = Instant::now();
    let plan = planner(&device)?;
    let (seconds, peak, flops) =
        (started.elapsed().as_secs_f64(), Bytes::new(plan.peak_bytes()), plan.flops() as f64 / 1e9);
    println!(
        "{name:<14} {budget:>11} {:<5} {seconds:>6.2} s {peak:>11} {flops:>8.1} GFLOP",
        format!("{offload:?}")
    );
    Ok(plan)
}

/// Building a step's graph and finding its cached plan includes all the work of keeping origins.
fn origins() -> Result<()> {
    let device = Device::cpu();
    let model = Gpt2::new(&device, Gpt2Config::from_json(r#"{"n_layer": 6}"#)?.with_dropout(0.0))?;
    let [x, y] = [0, 1].map(|token| Tensor::from_vec(&device, vec![token; 2048], [4, 512]));
    let mut optimizer = AdamW::new(&model);
    drop(optimizer.step(|| model.loss(&x, &y))?);
    let started = Instant::now();
    drop(optimizer.step(|| model.loss(&x, &y))?);
    let (step, started) = (started.elapsed().as_secs_f64(), Instant::now());
    (0..20).try_for_each(|_| optimizer.plan(|| model.loss(&x, &y)).map(drop))?;
    let host = started.elapsed().as_secs_f64() / 20.0;
    println!(
        "distilgpt2's graph, origins and cached plan: {:.1} ms, {:.2}% of a step of {step:.1} s",
        1e3 * host,
        100.0 * host / step
    );
    Ok(())
}

fn main() -> Result<()> {
    origins()?;
    let ample = Bytes::gib(64);
    for (budget, offload) in [
        (ample, Offload::Disk),
        (Bytes::mib(1200), Offload::None),
        (Bytes::mib(256), Offload::Disk),
    ] {
        measure("distilgpt2", &distilgpt2, budget, offload)?;
    }
    for nodes in [20_000, 200_000] {
        let (name, planner) =
            (format!("{nodes} nodes"), |device: &Device| deep_network(device, nodes));
        let natural = measure(&name, &planner, ample, Offload::None)?.peak_bytes();
        for offload in [Offload::None, Offload::Disk] {
            measure(&name, &planner, Bytes::new(natural / 2), offload)?;
        }
    }
    Ok(())
}
