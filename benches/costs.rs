//! Measures the planner's table of costs on the CPU: `cargo bench --bench costs`.

use tightrope::{Device, Hint, Result, Tensor};

/// The median seconds that the kernels of `work` take, how many they are, and their operations.
fn kernels(device: &Device, work: impl Fn() -> Tensor) -> Result<[f64; 3]> {
    let flops = device.plan([&work()])?.flops() as f64;
    let mut runs = Vec::new();
    for _ in 0..21 {
        let recording = device.record();
        drop(work().eval()?);
        let times = Vec::from_iter(recording.finish().events.iter().filter_map(|e| e.nanoseconds));
        runs.push((times.iter().sum::<u64>(), times.len()));
    }
    runs.sort_unstable();
    let (nanoseconds, launches) = runs[runs.len() / 2];
    Ok([nanoseconds as f64 / 1e9, launches as f64, flops])
}

fn main() -> Result<()> {
    let device = Device::cpu();
    let data = |shape: [usize; 2]| Tensor::rand(&device, shape).eval();
    let (tiny, square, long) = (data([4, 4])?, data([1024, 1024])?, data([1 << 13, 1 << 12])?);

    let chain = || (0..100).fold(tiny.clone(), |x, _| (&x * 0.5 + &tiny).hint(Hint::Store));
    let [seconds, launches, _] = kernels(&device, chain)?;
    println!("launch_seconds             {:.1e}", seconds / launches);

    let [seconds, _, flops] = kernels(&device, || square.matmul(&square))?;
    println!("matmul_flops_per_second    {:.1e}", flops / seconds);

    let [seconds, _, flops] = kernels(&device, || square.gelu_tanh().silu().square().sum(1))?;
    println!("pointwise_flops_per_second {:.1e}", flops / seconds);

    let [seconds, ..] = kernels(&device, || -&long)?;
    println!("bytes_per_second           {:.1e}", 8.0 * long.numel() as f64 / seconds);
    Ok(())
}
