//! What a cached step costs the host, and how a step's time grows: `cargo bench --bench steps`.

use std::time::Instant;

use tightrope::nn::Linear;
use tightrope::optim::{AdamW, Optimizer, Rule, Sgd};
use tightrope::{Device, Result, Tensor};

type Step<'a> = Box<dyn FnMut() -> Result<()> + 'a>;

fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}

fn seconds(step: &mut Step) -> Result<f64> {
    let started = Instant::now();
    step()?;
    Ok(started.elapsed().as_secs_f64())
}

/// A step of training on a stack of layers, with the loss read back.
fn training<R: Rule + 'static>(
    device: &Device,
    widths: &[usize],
    batch: usize,
    optimizer: fn(&Vec<Linear>) -> Optimizer<R>,
) -> Result<Step<'static>> {
    let layers: Vec<Linear> =
        widths.windows(2).map(|pair| Linear::new(device, pair[0], pair[1])).collect();
    let x = Tensor::randn(device, [batch, widths[0]]).eval()?;
    let y = Tensor::randint(device, 0..widths[widths.len() - 1] as i32, [batch]).eval()?;
    let mut optimizer = optimizer(&layers);
    Ok(Box::new(move || {
        let (last, hidden) = layers.split_last().expect("there are layers");
        let forward =
            || last.forward(&hidden.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh()));
        optimizer.step(|| forward().cross_entropy(&y))?.item::<f32>().map(drop)
    }))
}

fn entropy(device: &Device, rows: usize) -> Result<Step<'_>> {
    let p = Tensor::rand(device, [1, 192, rows, 1248]).eval()?;
    Ok(Box::new(move || {
        let loss = (-(&p + 1e-9).log() * &p).sum(1).mean(..);
        device.eval([&loss, &loss.grad([&p])?[0]]).map(drop)
    }))
}

/// A step's time, less the times of its kernels in a recorded step just after it.
fn host_time(name: &str, device: &Device, mut step: Step) -> Result<()> {
    let (mut totals, mut hosts) = (Vec::new(), Vec::new());
    for _ in 0..200 {
        let total = median((0..25).map(|_| seconds(&mut step)).collect::<Result<_>>()?);
        let recording = device.record();
        (0..5).try_for_each(|_| step())?;
        let events = recording.finish().events;
        let kernels: u64 = events.iter().filter_map(|event| event.nanoseconds).sum();
        totals.push(total);
        hosts.push(total - kernels as f64 / 5e9);
    }
    let [total, host] = [totals, hosts].map(|seconds| median(seconds) * 1e6);
    println!(
        "3 layers, batch 32, {name:<5} {total:>6.0} µs a step, {host:>4.0} of them outside kernels"
    );
    Ok(())
}

/// The two steps take turns, so that both meet the same noise.
fn growth(name: &str, mut steps: [Step; 2]) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..8 {
        let [small, large] = &mut steps;
        rounds.push([
            median((0..5).map(|_| seconds(small)).collect::<Result<_>>()?),
            seconds(large)?,
        ]);
    }
    let [small, large] =
        [0, 1].map(|size| median(rounds[1..].iter().map(|round| round[size]).collect()));
    println!("{name:<32} {small:.4} s to {large:.4} s: {:.1} times", large / small);
    Ok(())
}

fn main() -> Result<()> {
    let (device, widths) = (Device::cpu(), [64, 64, 64, 10]);
    host_time("SGD", &device, training(&device, &widths, 32, |model| Sgd::new(model))?)?;
    host_time("AdamW", &device, training(&device, &widths, 32, |model| AdamW::new(model))?)?;

    // A device keeps one step's memory for reuse, so each has its own.
    let [one, other] = [(); 2].map(|()| Device::cpu());
    growth("entropy, 96 to 960 rows", [entropy(&one, 96)?, entropy(&other, 960)?])?;
    for (depth, width, batch) in [(16, 256, 1024), (100, 32, 32)] {
        let stack = |depth: usize| {
            training(&Device::cpu(), &vec![width; depth + 1], batch, |model| AdamW::new(model))
        };
        let name = format!("{depth} to {} layers of width {width}", 10 * depth);
        growth(&name, [stack(depth)?, stack(10 * depth)?])?;
    }
    Ok(())
}
