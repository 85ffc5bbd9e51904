//! Checks the tables of costs against this machine: `cargo bench --bench costs [DEVICE...]`.
//!
//! For `cpu` and `wgpu`, or the devices named, it measures the rates that a table holds. Then it prints
//! the rows of `docs/cards.md`, which set each workload's predicted time beside its measured one.

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::Value;
use tightrope::{Device, DeviceKind, Hint, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The arguments of `tightrope bench`. These are quick even on an emulated GPU.
const SMALL: &[&str] = &[
    "entropy-small",
    "gather-mul-sum --budget 48MiB",
    "matmul",
    "tanh-layers",
    "tanh-layers --budget 48MiB --offload none",
];
const LARGE: &[&str] = &[
    "offload-mul --budget 128MiB",
    "jasper",
    "resnet18",
    "gpt2",
    "gpt2 --precision bf16",
    "gpt2 --budget 1200MiB --offload none",
    "gpt2 --budget 256MiB",
    "smollm2 --budget 1800MiB --offload none",
];

/// The median seconds that `work` takes, its launches and its operations. Where a device times its
/// kernels, the seconds are theirs alone.
fn measure(device: &Device, work: impl Fn() -> Tensor) -> Result<[f64; 3]> {
    let plan = device.plan([&work()])?;
    let mut runs = Vec::new();
    for _ in 0..21 {
        let (recording, result, started) = (device.record(), work(), Instant::now());
        drop(result.eval()?);
        let elapsed = started.elapsed().as_secs_f64();
        let times = recording.finish().events.into_iter().filter_map(|event| event.nanoseconds);
        runs.push(times.reduce(u64::saturating_add).map_or(elapsed, |sum| sum as f64 / 1e9));
    }
    runs.sort_by(f64::total_cmp);
    Ok([runs[runs.len() / 2], plan.launches() as f64, plan.flops() as f64])
}

fn print_rates(device: &Device) -> Result<()> {
    println!("{device}");
    let data = |shape: [usize; 2]| Tensor::rand(device, shape).eval();
    let (tiny, square, long) = (data([4, 4])?, data([1024, 1024])?, data([1 << 13, 1 << 12])?);

    let chain = || (0..100).fold(tiny.clone(), |x, _| (&x * 0.5 + &tiny).hint(Hint::Store));
    let [seconds, launches, _] = measure(device, chain)?;
    println!("  launch_seconds             {:.1e}", seconds / launches);

    let [seconds, _, flops] = measure(device, || square.matmul(&square))?;
    println!("  product_flops_per_second   {:.1e}", flops / seconds);

    let [seconds, _, flops] = measure(device, || square.gelu_tanh().silu().square().sum(1))?;
    println!("  pointwise_flops_per_second {:.1e}", flops / seconds);

    let [seconds, ..] = measure(device, || -&long)?;
    println!("  bytes_per_second           {:.1e}", 8.0 * long.numel() as f64 / seconds);
    Ok(())
}

/// The predicted and the measured seconds of a step.
fn step_seconds(kind: DeviceKind, arguments: &str) -> Result<[f64; 2]> {
    let arguments = format!("bench {arguments} --device {kind} --random-weights --steps 3 --json");
    let output = Command::new(env!("CARGO_BIN_EXE_tightrope"))
        .args(arguments.split(' '))
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err(format!("`tightrope {arguments}` ended with {}", output.status).into());
    }
    let record: Value = serde_json::from_slice(&output.stdout)?;
    let number = |field: &str| record[field].as_f64().ok_or(format!("{record} has no `{field}`"));
    Ok([number("predicted_seconds")?, number("median_step_seconds")?])
}

fn main() -> Result<()> {
    // Cargo adds `--bench`.
    let names = std::env::args().skip(1).filter(|word| !word.starts_with("--"));
    let mut kinds = names.map(|name| name.parse()).collect::<tightrope::Result<Vec<_>>>()?;
    if kinds.is_empty() {
        kinds = vec![DeviceKind::Cpu, DeviceKind::Wgpu];
    }

    let mut rows = Vec::new();
    for kind in kinds {
        let device = Device::builder().kind(kind).open()?;
        print_rates(&device)?;
        let large = if device.is_software() { &[] } else { LARGE };
        rows.extend(SMALL.iter().chain(large).map(|arguments| (kind, arguments)));
    }

    println!("\n| device | workload | predicted | measured | ratio |\n|---|---|--:|--:|--:|");
    for (kind, arguments) in rows {
        let [predicted, measured] = step_seconds(kind, arguments)?;
        let ratio = predicted / measured;
        println!("| `{kind}` | `{arguments}` | {predicted:.3} | {measured:.3} | {ratio:.2} |");
    }
    Ok(())
}
