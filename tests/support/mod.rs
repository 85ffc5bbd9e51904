//! What the test binaries share: the devices, and comparisons.

#![allow(dead_code, reason = "each test binary uses a part")]

pub mod compare;
pub mod simulated_cuda;
pub mod tiny;

use std::io::Write;
use std::sync::OnceLock;

pub use compare::mismatch;
use tightrope::{Bytes, Device, DeviceBuilder, DeviceKind, Limits, Offload, Tensor};

/// Says that something is absent, past the test runner's capture. Under CI that is a failure.
pub fn skip(name: &str, why: impl std::fmt::Display) {
    assert!(std::env::var_os("TIGHTROPE_NO_SKIP").is_none(), "{name} may not be skipped: {why}");
    std::io::stderr().write_all(format!("{name}: skipped ({why})\n").as_bytes()).unwrap();
}

/// Whether `cuda` is the simulated driver. `TIGHTROPE_CUDA=real` tests an NVIDIA GPU instead.
pub fn cuda_is_simulated() -> bool {
    std::env::var("TIGHTROPE_CUDA").map_or(true, |value| value != "real")
}

/// The kinds of device that are here, the CPU first, or the one that `TIGHTROPE_ONLY` names.
pub fn kinds() -> &'static [DeviceKind] {
    static KINDS: OnceLock<Vec<DeviceKind>> = OnceLock::new();
    KINDS.get_or_init(|| {
        let open = |kind| {
            if kind == DeviceKind::Cuda && cuda_is_simulated() {
                simulated_cuda::load().map_err(String::clone)?;
            }
            on(kind).open().map_err(|error| error.to_string())
        };
        let chosen = std::env::var("TIGHTROPE_ONLY").ok().map(|kind| kind.parse().unwrap());
        let kinds = DeviceKind::ALL
            .iter()
            .rev()
            .copied()
            .filter(|&kind| chosen.is_none_or(|only| kind == only));
        kinds
            .filter(|&kind| open(kind).map_err(|why| skip(&kind.to_string(), why)).is_ok())
            .collect()
    })
}

/// A device without an offload tier, so that a tight budget tests the other means.
pub fn on(kind: DeviceKind) -> DeviceBuilder {
    let cache = (!cuda_is_simulated()).then(|| std::env::temp_dir().join("tightrope-test-kernels"));
    Device::builder().kind(kind).offload(Offload::None).kernel_cache(cache)
}

/// A device on which tiny tensors meet every limit, dead memory is NaN, and products are our own.
pub fn shrunken(kind: DeviceKind) -> DeviceBuilder {
    on(kind).limits(Limits::tiny()).cublas(false).scrub_freed_memory(true)
}

pub fn with_budget(kind: DeviceKind, bytes: u64) -> Device {
    on(kind).budget(Bytes::new(bytes)).open().unwrap()
}

/// A device with `room` bytes beside its staging buffers.
pub fn with_room(kind: DeviceKind, tier: Offload, room: u64) -> DeviceBuilder {
    let staging = on(kind).open().unwrap().plan([]).unwrap().peak_bytes();
    on(kind).offload(tier).budget(Bytes::new(staging + room)).scrub_freed_memory(true)
}

pub fn offloading(kind: DeviceKind, tier: Offload, room: u64) -> Device {
    with_room(kind, tier, room).open().unwrap()
}

/// Runs the calling test again in a process of its own, after the shell has run `setup`, and calls
/// `test` there. It is for what a whole process shares, such as its limits and its memory.
pub fn in_own_process(setup: &str, test: impl FnOnce()) {
    print!("{}", printed_by_own_process(setup, test).unwrap_or_default());
}

/// As [`in_own_process`]. The first process gets all that the second has printed.
pub fn printed_by_own_process(setup: &str, test: impl FnOnce()) -> Option<String> {
    const MARK: &str = "TIGHTROPE_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        test();
        return None;
    }
    let output = std::process::Command::new("sh")
        .args(["-c", &format!("{setup}; exec \"$@\""), "sh"])
        .arg(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(MARK, "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
    Some(printed)
}

/// Each kind of device, as it is and shrunken.
pub fn devices() -> impl Iterator<Item = Device> {
    let builders = kinds().iter().flat_map(|&kind| [on(kind), shrunken(kind)]);
    builders
        .map(|builder| builder.open().unwrap())
        .inspect(|device| println!("on {device}, {:?}", device.limits()))
}

pub fn floats(device: &Device, data: &[f32], shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_vec(device, data.to_vec(), shape)
}

pub fn integers(device: &Device, data: &[i32], shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_vec(device, data.to_vec(), shape)
}

#[track_caller]
pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[track_caller]
pub fn assert_close(got: &[f32], want: &[f32], relative: f32) {
    if let Some(difference) = mismatch(got, want, relative, 1e-7) {
        panic!("{difference}");
    }
}
