//! How much is in use, who holds it between steps, and whether it grows.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tightrope::nn::Linear;
use tightrope::optim::AdamW;
use tightrope::{Device, DeviceKind, Memory, Offload, Param, Role, Tensor, grad};

use crate::support::{kinds, offloading, on, with_budget};

#[track_caller]
fn adding_up(device: &Device) -> Memory {
    let memory = device.memory();
    let Memory { live_bytes, padding_bytes, cached_bytes, staging_bytes, .. } = memory;
    assert_eq!(live_bytes + padding_bytes + cached_bytes + staging_bytes, memory.reserved_bytes);
    // Between steps every byte belongs to a value. One that did not would count as scratch.
    assert_eq!(memory.live_bytes_of(Role::Scratch), 0, "{memory}");
    memory
}

fn training_step(device: &Device) -> impl FnMut() -> Tensor {
    let (model, device) = (Linear::new(device, 10, 3), device.clone());
    let mut optimizer = AdamW::new(&model);
    move || {
        let x = Tensor::from_fn(&device, [7, 10], |at| at as f32 / 70.0);
        optimizer.step(|| model.forward(&x).square().mean(..)).unwrap()
    }
}

#[test]
fn memory_is_told_apart_by_role_and_the_cache_can_be_released() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let mut step = training_step(&device);
        let loss = step();
        let x = Tensor::from_vec(&device, vec![1.0; 5], [5]);
        let _gradient = grad(&x.square().sum(0), [&x]).unwrap()[0].eval().unwrap();
        drop(step());

        let memory = adding_up(&device);
        let by_role: Vec<u64> = Role::ALL.iter().map(|&role| memory.live_bytes_of(role)).collect();
        assert_eq!(by_role, [33 * 4, 5 * 4, 66 * 4, 4, 0, 5 * 4], "{memory}");
        assert_eq!(memory.live_bytes + memory.padding_bytes, 9 * 256);
        assert!(memory.cached_bytes > 0);
        let table = memory.to_string();
        assert!(
            table.lines().any(|row| row.contains("optimizer") && row.contains("264 B")),
            "{table}"
        );

        device.release_cache();
        assert_eq!(adding_up(&device).reserved_bytes, memory.reserved_bytes - memory.cached_bytes);
        assert_eq!(device.memory().peak_bytes, memory.peak_bytes);
        device.reset_peak();
        assert_eq!(device.memory().peak_bytes, device.memory().reserved_bytes);
        drop(loss);
    }
}

#[test]
fn the_tier_is_counted_by_role_too() {
    let device = offloading(DeviceKind::Cpu, Offload::Host, 64 << 10);
    let w = Param::new(Tensor::randn(&device, [256, 256]));
    w.tensor().sum(..).item::<f32>().unwrap();
    assert_eq!(adding_up(&device).offloaded_bytes_of(Role::Weight), 256 << 10);
    assert!(device.snapshot().values()[0].is_offloaded);
    drop(w);
    device.release_cache();
    let memory = device.memory();
    assert_eq!((memory.offloaded_bytes, memory.peak_offloaded_bytes), (0, 256 << 10));
}

#[test]
fn a_scope_reports_its_own_peak_after_it_has_ended() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let product = |n: usize| {
            let x = Tensor::from_fn(&device, [n, n], |_| 1.0);
            let total = x.matmul(&x).sum(..);
            let planned = device.plan([&total]).unwrap().peak_bytes();
            total.item::<f32>().unwrap();
            planned
        };
        let (((large, small), inner), outer) = device.measure(|| {
            let large = product(64);
            let (small, inner) = device.measure(|| product(16));
            ((large, small), inner)
        });
        assert_eq!((outer.bytes, inner.bytes), (large, small));
        assert_eq!(inner.added_bytes, 2 * 16 * 16 * 4 + 256);
        assert_eq!(device.memory().peak_bytes, large);
        // A repeat allocates nothing, and still has a peak.
        assert_eq!(device.measure(|| product(16)).1, inner);
    }
}

#[test]
fn a_snapshot_counts_handles_and_recipes() {
    let device = Device::cpu();
    let (x, line) = (Tensor::randn(&device, [100]).eval().unwrap(), line!());
    let counts = || {
        let snapshot = device.snapshot();
        let found = snapshot.values().iter().find(|value| value.site.line == line);
        found.map(|value| (value.bytes, value.handles, value.recipes))
    };
    let (twin, square, double) = (x.clone(), &x * &x, &x * 2.0);
    assert_eq!(counts(), Some((400, 2, 2)));
    drop((x, twin, square));
    assert_eq!(counts(), Some((400, 0, 1)));
    assert!(device.snapshot().to_string().contains("0 handles, 1 recipe"));
    drop(double);
    assert_eq!(counts(), None);
}

#[test]
fn a_vec_that_collects_a_tensor_is_reported_with_its_line_and_a_healthy_loop_is_not() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let (mut step, mut watch) = (training_step(&device), device.watch_leaks());
        let mut last = None;
        for length in [1, 2, 9, 4, 5, 6, 7, 8] {
            last.replace((step(), Tensor::ones(&device, [length]).eval().unwrap()));
            assert_eq!(watch.check(), []);
        }

        let (before, mut history) = (device.snapshot(), Vec::new());
        let line = line!() + 3;
        let reports = (0..5).map(|_| {
            drop(step());
            history.push(Tensor::ones(&device, [64]).eval().unwrap());
            watch.check()
        });
        let reports: Vec<_> = reports.collect();
        assert_eq!(reports.iter().map(Vec::len).collect::<Vec<_>>(), [0, 0, 1, 1, 1]);
        let leak = &reports[4][0];
        assert_eq!((&leak.site.file[..], leak.site.line), (file!(), line));
        assert_eq!((leak.added_bytes, leak.values), (5 * 256, 5));
        assert_eq!(device.snapshot().growth_since(&before), reports[4]);
    }
}

#[test]
fn one_tensor_that_keeps_growing_is_reported_too() {
    let device = Device::cpu();
    let (mut watch, mut history) = (device.watch_leaks(), Tensor::ones(&device, [0]));
    let reports = (0..9).map(|_| {
        history = history.pad(0, 0, 100).eval().unwrap();
        watch.check().len()
    });
    assert_eq!(reports.collect::<Vec<_>>(), [0, 0, 0, 0, 0, 0, 0, 1, 1]);
}

#[test]
fn a_leak_is_reported_if_it_pauses_or_follows_something_larger() {
    let device = Device::cpu();
    let make = |len: usize| Tensor::ones(&device, [len]).eval().unwrap();
    let first_report = |period: usize| {
        let (mut watch, large) = (device.watch_leaks(), make(10_000));
        assert_eq!(watch.check(), []);
        drop(large);
        let mut history = Vec::new();
        (0..100).position(|step| {
            history.extend((step % period == 0).then(|| make(10)));
            !watch.check().is_empty()
        })
    };
    assert_eq!([1, 10].map(first_report), [Some(3), Some(80)]);
}

#[test]
fn the_assertion_catches_values_and_graphs_that_are_kept() {
    let device = Device::cpu();
    let complaint = |work: &mut dyn FnMut()| {
        let outcome = catch_unwind(AssertUnwindSafe(|| device.assert_no_leaks(work)));
        outcome.err().map(|payload| *payload.downcast::<String>().unwrap())
    };
    let (mut step, mut total) = (training_step(&device), Tensor::zeros(&device, []));
    assert_eq!(complaint(&mut || drop(step())), None);
    let message = complaint(&mut || total = &total + step()).unwrap();
    assert!(message.contains(file!()) && message.contains("held only by tensors"), "{message}");
    let (message, line) = (complaint(&mut || total = total.exp()).unwrap(), line!());
    assert!(message.ends_with(&format!(":\n{}:{line} grew by 1 operator", file!())), "{message}");
}

#[test]
fn forward_without_backward_leaks_nothing() {
    let device = Device::cpu();
    let w = Param::new(Tensor::randn(&device, [64, 64]));
    let read = || w.tensor().abs().max(..).item::<f32>().unwrap();
    let state = || (device.memory().reserved_bytes, device.counters().nodes);
    let (first, before) = (read(), state());
    assert!((0..10_000).all(|_| read() == first));
    assert_eq!(state(), before);
}

#[test]
fn a_running_total_of_losses_holds_no_activations() {
    let device = Device::cpu();
    let (mut step, mut total) = (training_step(&device), Tensor::zeros(&device, []));
    for _ in 0..1000 {
        total = total + step();
    }
    let memory = adding_up(&device);
    assert_eq!([Role::Activation, Role::Input].map(|role| memory.live_bytes_of(role)), [4000, 0]);
}

#[test]
fn the_cache_is_part_of_the_peak_when_lengths_are_shuffled() {
    for &kind in kinds() {
        let device = with_budget(kind, 16 << 20);
        // The simulated driver would take minutes for all of them.
        let count = if kind == DeviceKind::Cuda { 8 } else { 512 };
        for length in (0..count).map(|at| at * 197 % 512 + 1) {
            let x = Tensor::from_fn(&device, [length, 1024], |_| 1.0);
            let total = (&x * 2.0).eval().unwrap().sum(..).item::<f32>().unwrap();
            assert_eq!(total, 2048.0 * length as f32);
            let memory = adding_up(&device);
            assert!(memory.reserved_bytes <= memory.peak_bytes && memory.peak_bytes <= 16 << 20);
        }
    }
}
