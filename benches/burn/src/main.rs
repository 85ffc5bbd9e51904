//! `burn-peer WORKLOAD STEPS` runs one of `tightrope bench`'s workloads in burn, on the default wgpu
//! adapter with fusion and autotuning, and prints JSON. Before each timed step it waits for a line,
//! to take turns as `compare.py` expects.

use std::time::Instant;

use burn::tensor::{Device, DeviceKind, Gradients, Tensor, TensorData};

/// Autotuning and fusion settle in these.
const WARM_UP_STEPS: usize = 3;

/// The top 24 bits of SplitMix64's output at `position`, as a number in `[0, 1)`.
fn uniform(seed: u64, position: usize) -> f64 {
    let mut z = (position as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(seed);
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    ((z ^ (z >> 31)) >> 40) as f64 / f64::from(1 << 24)
}

fn from_fn<const D: usize>(
    device: &Device,
    shape: [usize; D],
    at: impl Fn(usize) -> f32,
) -> Tensor<D> {
    let values: Vec<f32> = (0..shape.iter().product()).map(at).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

fn symmetric(device: &Device, shape: [usize; 2], seed: u64, bound: f64) -> Tensor<2> {
    from_fn(device, shape, |at| (uniform(seed, at) * 2.0 * bound - bound) as f32)
}

struct Report {
    losses: Vec<f32>,
    grad_norm: Option<f64>,
    median_step_seconds: f64,
}

fn measure<const D: usize>(
    device: &Device,
    steps: usize,
    leaves: &[Tensor<D>],
    forward: impl Fn() -> Tensor<1>,
) -> Report {
    let step = || -> (f32, Option<Gradients>) {
        let loss = forward();
        let gradients = (!leaves.is_empty()).then(|| loss.backward());
        device.sync().expect("the step runs");
        (loss.into_scalar(), gradients)
    };
    let (loss, gradients) = step();
    let grad_norm = gradients.map(|gradients| {
        let all = leaves.iter().map(|leaf| leaf.grad(&gradients).expect("a leaf has a gradient"));
        all.map(|gradient| f64::from(gradient.square().sum().into_scalar::<f32>()))
            .sum::<f64>()
            .sqrt()
    });
    (0..WARM_UP_STEPS).for_each(|_| _ = step());
    let (mut losses, mut seconds) = (vec![loss], Vec::new());
    for _ in 0..steps {
        println!(r#"{{"ready": true}}"#);
        _ = std::io::stdin().read_line(&mut String::new());
        let started = Instant::now();
        losses.push(step().0);
        seconds.push(started.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    let median_step_seconds = f64::midpoint(seconds[(steps - 1) / 2], seconds[steps / 2]);
    Report { losses, grad_norm, median_step_seconds }
}

fn run(workload: &str, device: &Device, steps: usize) -> Option<Report> {
    let tracked = device.clone().autodiff();
    Some(match workload {
        "matmul" => {
            let [a, b] = [1, 2].map(|seed| symmetric(device, [1024, 1024], seed, 1.0));
            measure::<2>(device, steps, &[], || a.clone().matmul(b.clone()).square().mean())
        }
        "tanh-layers" => {
            let x = symmetric(&tracked, [4096, 256], 1, 1.0);
            let weight = |seed| symmetric(&tracked, [256, 256], seed, 0.125).require_grad();
            let weights: Vec<Tensor<2>> = (100..116).map(weight).collect();
            let layer = |x: Tensor<2>, weight: &Tensor<2>| x.matmul(weight.clone()).tanh();
            measure(device, steps, &weights, || {
                weights.iter().fold(x.clone(), layer).square().mean()
            })
        }
        "entropy-small" => {
            let shape @ [_, classes, height, width] = [1, 192, 96, 1248];
            let pixels = height * width;
            let weight = |at: usize| ((uniform(1, at) * 8.0 - 4.0) as f32).exp();
            let total = |pixel| (0..classes).map(|class| weight(class * pixels + pixel)).sum();
            let totals: Vec<f32> = (0..pixels).map(total).collect();
            let p = from_fn(&tracked, shape, |at| weight(at) / totals[at % pixels]).require_grad();
            let entropy = || (-(p.clone() + 1e-9).log() * p.clone()).sum_dim(1).mean();
            measure(device, steps, std::slice::from_ref(&p), entropy)
        }
        _ => return None,
    })
}

fn main() -> Result<(), &'static str> {
    const USAGE: &str = "usage: burn-peer matmul|tanh-layers|entropy-small STEPS";
    let [_, workload, steps] = &Vec::from_iter(std::env::args())[..] else { return Err(USAGE) };
    let steps = steps.parse().ok().filter(|&steps| steps > 0).ok_or(USAGE)?;
    let device = Device::wgpu(DeviceKind::DefaultDevice);
    let Report { losses, grad_norm, median_step_seconds } =
        run(workload, &device, steps).ok_or(USAGE)?;
    let grad_norm = grad_norm.map_or("null".to_owned(), |norm| norm.to_string());
    let reserved = device.memory_pool_usage().ok_or("burn reports no memory")?.bytes_reserved;
    println!(
        r#"{{"losses": {losses:?}, "grad_norm": {grad_norm}, "median_step_seconds": {median_step_seconds}, "peak_bytes": {reserved}}}"#
    );
    Ok(())
}
