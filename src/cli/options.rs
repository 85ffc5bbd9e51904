//! Options that several subcommands share, and parsers that say what is wrong with a number.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tightrope::{Bytes, Device, DeviceBuilder, DeviceKind, Offload, Result};

#[derive(Args)]
pub struct DeviceOptions {
    /// The most device memory to use, such as 1400MiB [default: what the device has free]
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,

    /// Where to run; auto is CUDA, else a wgpu GPU, else the CPU
    #[arg(long, value_enum, default_value = "auto")]
    device: Choice,

    /// Where values go that do not fit; auto is host memory for a discrete GPU, and else disk
    #[arg(long, value_enum, default_value = "auto")]
    offload: Tier,

    /// The most to offload [default: the free host memory, or all of the disk]
    #[arg(long, value_name = "SIZE")]
    offload_cap: Option<Bytes>,

    /// Where to offload to disk [default: a temporary directory that is not in RAM]
    #[arg(long, value_name = "DIR")]
    offload_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    Auto,
    Cpu,
    Wgpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Tier {
    Auto,
    None,
    Host,
    Disk,
}

impl DeviceOptions {
    pub fn open(&self) -> Result<Device> {
        let builder = match self.device {
            Choice::Auto => Device::builder(),
            Choice::Cpu => Device::builder().kind(DeviceKind::Cpu),
            Choice::Wgpu => Device::builder().kind(DeviceKind::Wgpu),
            Choice::Cuda => Device::builder().kind(DeviceKind::Cuda),
        };
        let builder = builder.offload(match self.offload {
            Tier::Auto => Offload::Auto,
            Tier::None => Offload::None,
            Tier::Host => Offload::Host,
            Tier::Disk => Offload::Disk,
        });
        let builder = self.offload_cap.into_iter().fold(builder, DeviceBuilder::offload_cap);
        let builder = self.offload_dir.iter().fold(builder, DeviceBuilder::offload_directory);
        self.budget.into_iter().fold(builder, DeviceBuilder::budget).open()
    }
}

pub fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("it must be a whole number, at least 1")
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.0..f64::from(f32::MAX)).contains(rate));
    rate.ok_or("it must be a finite number, at least 0")
}

pub fn norm(text: &str) -> Result<f64, &'static str> {
    rate(text).ok().filter(|&norm| norm > 0.0).ok_or("it must be a finite number above 0")
}

pub fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|p| (0.0..1.0).contains(p))
        .ok_or("it must be at least 0 and less than 1")
}
