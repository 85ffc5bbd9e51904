//! A long run with changing lengths, in which nothing may grow.
//!
//! `TIGHTROPE_SOAK_STEPS=10000` is the full length.
#![cfg(target_os = "linux")]

use std::path::Path;

use tightrope::{DType, Device, DeviceKind, Offload, Tensor};

use crate::support::tiny::{TIGHT, Tiny};
use crate::support::*;

/// Lengths repeat after this many steps, and each round is measured as a whole.
const ROUND: usize = 20;
const WARM_ROUNDS: usize = 3;
/// For the allocator's whims. Over the full length it is about 100 bytes a step.
const RESIDENT_SLACK_KIB: u64 = 1024;

/// The most of each thing that a round had.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Usage {
    ledger_bytes: u64,
    tier_bytes: u64,
    open_files: usize,
    tier_file_bytes: u64,
    threads: u64,
    nodes: u64,
    plans: u64,
    compilations: u64,
}

fn status(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn usage(device: &Device, tier_directory: &Path) -> Usage {
    let files: Vec<_> =
        std::fs::read_dir("/proc/self/fd").unwrap().map(|file| file.unwrap().path()).collect();
    let tier_files = (files.iter())
        .filter(|file| file.read_link().is_ok_and(|path| path.starts_with(tier_directory)));
    let (memory, counters) = (device.memory(), device.counters());
    Usage {
        ledger_bytes: memory.peak_bytes,
        tier_bytes: memory.peak_offloaded_bytes,
        open_files: files.len(),
        tier_file_bytes: tier_files.map(|file| file.metadata().unwrap().len()).sum(),
        threads: status("Threads:"),
        nodes: counters.nodes,
        plans: counters.plans,
        compilations: counters.compilations,
    }
}

fn soak(kind: DeviceKind, tier: Offload) {
    let steps = std::env::var("TIGHTROPE_SOAK_STEPS").map_or(120, |steps| steps.parse().unwrap());
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path().canonicalize().unwrap();
    let device = with_room(kind, tier, TIGHT).offload_directory(&directory).open().unwrap();
    let model = Tiny::new(&device);
    let (mut optimizer, mut losses) = (model.optimizer(), [0.0; 2]);
    let mut round = || {
        device.reset_peak();
        for step in 0..ROUND {
            let length = 4 + step * 7 % 10 * 4;
            let loss = optimizer.step(|| model.loss(length)).unwrap();
            losses = [values(&loss)[0], values(&model.loss(45 - length))[0]];
            assert!(losses.iter().all(|loss| loss.is_finite()));
        }
        let usage = usage(&device, &directory);
        assert!(usage.ledger_bytes <= device.memory().initial_budget_bytes);
        (usage, status("RssAnon:") + status("RssShmem:"))
    };
    let (warm, resident) = (0..WARM_ROUNDS).map(|_| round()).last().unwrap();
    let mut most_resident = resident;
    for done in WARM_ROUNDS..steps / ROUND {
        let (usage, now) = round();
        assert_eq!(usage, warm, "in round {done}");
        most_resident = most_resident.max(now);
    }
    println!(
        "{kind}, {tier:?}, {steps} steps: {warm:?}; resident {resident} to {most_resident} KiB"
    );
    assert!(warm.tier_bytes > TIGHT && (warm.tier_file_bytes > 0 || tier == Offload::Host));
    assert!(most_resident <= resident + RESIDENT_SLACK_KIB, "{resident} to {most_resident} KiB");
    assert!(losses[0] < 0.01, "it has not learned: {losses:?}");
}

#[test]
fn nothing_grows_while_training_and_evaluation_alternate() {
    // Mesa would open its cache files from a thread of its own, at any time.
    in_own_process("export MESA_SHADER_CACHE_DISABLE=true", || {
        for &kind in kinds() {
            soak(kind, if kind == DeviceKind::Cuda { Offload::Host } else { Offload::Disk });
        }
    });
}

/// glibc would keep the evicted pages, and map the large tensor beside them.
#[test]
fn the_cpus_freed_memory_does_not_stay_resident_beside_a_full_budget() {
    const MIB: usize = 1 << 20;
    in_own_process("true", || {
        let device = offloading(DeviceKind::Cpu, Offload::Disk, 48 << 20);
        let filled = |bytes: usize| {
            let fill = |_, bytes: &mut [u8]| {
                bytes.fill(0);
                Ok(())
            };
            Tensor::from_loader(&device, [bytes / 4], DType::F32, fill).eval().unwrap()
        };
        // From now on, it takes blocks of up to this size from its heap.
        drop(filled(8 * MIB));
        device.release_cache();
        let before = status("RssAnon:");
        let _evicted = Vec::from_iter((0..11).map(|_| filled(4 * MIB)));
        let _large = filled(44 * MIB);
        let added_kib = status("RssAnon:").saturating_sub(before);
        println!("{added_kib} KiB are resident");
        assert!(added_kib <= 56 << 10);
    });
}
