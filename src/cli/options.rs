//! Options that several subcommands share, and parsers that say what is wrong with a number.

use clap::{Args, ValueEnum};
use tightrope::{Bytes, Device, DeviceKind, Result};

#[derive(Args)]
pub struct DeviceOptions {
    /// The most device memory to use, such as 1400MiB [default: what the device has free]
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,

    /// Where to run; auto is CUDA, else a wgpu GPU, else the CPU
    #[arg(long, value_enum, default_value = "auto")]
    device: Choice,

    /// Where values may go that do not fit the budget
    #[arg(long, value_enum, default_value = "none")]
    offload: Offload,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    Auto,
    Cpu,
    Wgpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Offload {
    None,
}

impl DeviceOptions {
    pub fn open(&self) -> Result<Device> {
        let Offload::None = self.offload;
        let builder = match self.device {
            Choice::Auto => Device::builder(),
            Choice::Cpu => Device::builder().kind(DeviceKind::Cpu),
            Choice::Wgpu => Device::builder().kind(DeviceKind::Wgpu),
            Choice::Cuda => Device::builder().kind(DeviceKind::Cuda),
        };
        self.budget.into_iter().fold(builder, |builder, budget| builder.budget(budget)).open()
    }
}

pub fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("it must be a whole number, at least 1")
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.0..f64::from(f32::MAX)).contains(rate));
    rate.ok_or("it must be a finite number, at least 0")
}

pub fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|p| (0.0..1.0).contains(p))
        .ok_or("it must be at least 0 and less than 1")
}
