//! Several threads on one device, and several devices in one process.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::scope;
use std::time::Duration;

use rayon::prelude::*;
use tightrope::{
    Bytes, DType, Device, DeviceKind, ErrorKind, Limits, Offload, Param, Step, Tensor, grad,
};

use crate::support::tiny::{TIGHT, Tiny};
use crate::support::*;

/// Makes a deadlock a failure. No sound run comes near the limit.
fn without_deadlock(work: impl FnOnce() + Send + 'static) {
    let (alive, ended) = channel::<()>();
    let worker = std::thread::spawn(move || {
        let _alive = alive;
        work();
    });
    let outcome = ended.recv_timeout(Duration::from_secs(900));
    assert_eq!(outcome, Err(RecvTimeoutError::Disconnected), "the threads are deadlocked");
    worker.join().unwrap();
}

/// Calls `meddle` over and over on another thread, for as long as `work` runs.
fn meanwhile<T: Send>(mut meddle: impl FnMut(), work: impl FnOnce() -> T + Send) -> T {
    scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            meddle();
            std::thread::yield_now();
        }
        worker.join().unwrap()
    })
}

#[test]
fn models_that_evict_each_other_train_to_the_same_bits_as_alone() {
    for &kind in kinds() {
        without_deadlock(move || {
            let (device, lengths) = (offloading(kind, Offload::Disk, TIGHT), [12; 8]);
            let alone = Tiny::trained(&device, lengths);
            let watch = || {
                let memory = device.memory();
                assert!(memory.reserved_bytes <= memory.budget_bytes);
                drop(device.snapshot());
                device.release_cache();
            };
            let train = || assert!(Tiny::trained(&device, lengths) == alone, "{device}");
            meanwhile(watch, || scope(|scope| (0..3).for_each(|_| drop(scope.spawn(train)))));
            let memory = device.memory();
            assert!(memory.peak_bytes <= memory.budget_bytes && memory.peak_offloaded_bytes > 0);
        });
    }
}

/// Each step needs the whole budget, so one stray page would refuse it.
#[test]
fn a_value_that_another_thread_is_dropping_or_listing_refuses_no_step() {
    let full = |device: &Device| Tensor::ones(device, [1024]).eval().unwrap();
    let device = offloading(DeviceKind::Cpu, Offload::Host, 4096);
    let (sender, doomed) = channel();
    meanwhile(
        || doomed.try_iter().for_each(drop),
        || (0..3000).for_each(|_| sender.send(full(&device)).unwrap()),
    );

    let device = with_budget(DeviceKind::Cpu, 4096);
    let report = || drop((device.memory(), device.snapshot()));
    meanwhile(report, || (0..3000).for_each(|_| drop(full(&device))));
}

#[test]
fn a_parameter_that_another_thread_updates_is_seen_whole_or_not_at_all() {
    for &kind in kinds() {
        let device = offloading(kind, Offload::Host, TIGHT);
        let (w, mut latest) = (Param::new(Tensor::zeros(&device, [2048])), 0.0);
        let mut check = |seen: Vec<f32>| {
            assert!(seen[0] >= latest && seen.iter().all(|value| *value == seen[0]), "{device}");
            latest = seen[0];
        };
        let look = || {
            check(values(&w.snapshot().unwrap()));
            match w.tensor().to_vec() {
                Ok(seen) => check(seen),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Overwritten, "{error}"),
            }
            // It is poisoned while a step runs, and nobody may hear of that.
            if let Err(error) = device.plan([&w.tensor()]) {
                assert_eq!(error.kind(), ErrorKind::Overwritten, "{error}");
            }
        };
        let add = |_| drop(Step::new(&device).update(&w, w.tensor() + 1.0).run().unwrap());
        meanwhile(look, || (0..100).for_each(add));
        assert_eq!(values(&w.tensor())[0], 100.0);
    }
}

#[test]
fn threads_that_update_one_parameter_lose_no_update() {
    let device = Device::cpu();
    let w = Param::new(Tensor::zeros(&device, []));
    let add = || {
        while let Err(error) = Step::new(&device).update(&w, w.tensor() + 1.0).run() {
            assert_eq!(error.kind(), ErrorKind::Overwritten, "{error}");
        }
    };
    scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..200).for_each(|_| add())))));
    assert_eq!(values(&w.tensor()), [800.0]);
}

#[test]
fn a_parameter_that_is_set_during_a_step_keeps_what_was_set() {
    let device = Device::cpu();
    let w = Param::new(Tensor::zeros(&device, [1]));
    let (same, seven) = (w.clone(), Tensor::full(&device, [1], 7.0));
    // The step calls this once it has taken the old value, which makes the race certain.
    let input = Tensor::from_fn(&device, [1], move |_| {
        same.set(seven.clone());
        1.0
    });
    Step::new(&device).update(&w, w.tensor() + input).run().unwrap();
    assert_eq!(values(&w.tensor()), [7.0]);

    let step = Step::new(&device).update(&w, Tensor::ones(&device, [1]));
    w.set(Tensor::ones(&device, [1]).cast(DType::BF16));
    assert_eq!(step.run().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn threads_read_differentiate_and_drop_one_graph() {
    let device = offloading(DeviceKind::Cpu, Offload::Host, TIGHT);
    for _ in 0..20 {
        let x = Tensor::from_fn(&device, [700], |_| 1.0);
        let chain: Vec<Tensor> =
            std::iter::successors(Some(x.clone()), |y| Some(y * 2.0)).take(6).collect();
        scope(|scope| {
            for (depth, y) in chain.into_iter().enumerate() {
                let (x, expected) = (&x, vec![2f32.powi(depth as i32); 700]);
                scope.spawn(move || {
                    assert!(values(&y) == expected);
                    assert!(values(&grad(&y.sum(0), [x]).unwrap()[0]) == expected);
                });
            }
        });
    }
    device.release_cache();
    let memory = device.memory();
    assert_eq!([memory.reserved_bytes, memory.offloaded_bytes, device.counters().nodes], [0; 3]);
}

/// The kernels and the compilers use rayon too.
#[test]
fn tasks_of_a_rayon_pool_share_a_device() {
    for &kind in kinds() {
        without_deadlock(move || {
            let device = on(kind).open().unwrap();
            let len = if kind == DeviceKind::Cpu { 1 << 18 } else { 300 };
            let task = |n: i32| {
                assert_eq!(values(&(Tensor::ones(&device, [len]) + n))[len - 1], (n + 1) as f32);
            };
            let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
            pool.install(|| (0..32).into_par_iter().for_each(task));
            // Here a thread outside the pool has the device while the whole pool waits for it.
            meanwhile(|| task(0), || (0..32).into_par_iter().for_each(task));
        });
    }
}

#[test]
fn using_a_device_inside_a_callback_is_an_error_and_no_deadlock() {
    without_deadlock(|| {
        let device = offloading(DeviceKind::Cpu, Offload::Disk, TIGHT);
        let one = Tensor::ones(&device, []);
        let in_sink = one.read_bytes(|_| one.item::<f32>().map(drop));
        // The larger one streams, so its loader is called on another thread.
        let in_loaders = [4, 1 << 14].map(|len| {
            let one = one.clone();
            let read = move |_, _: &mut [u8]| one.item::<f32>().map(drop);
            Tensor::from_loader(&device, [len], DType::F32, read).sum(0).eval().map(drop)
        });
        for outcome in in_loaders.into_iter().chain([in_sink]) {
            assert!(outcome.unwrap_err().to_string().contains("cannot be used inside"));
        }
        assert_eq!(values(&one), [1.0]);
    });
}

#[test]
fn devices_train_side_by_side_and_swap_tensors_both_ways() {
    without_deadlock(|| {
        let expected = Tiny::trained(&Device::cpu(), [12; 4]);
        let tiers = [Offload::Host, Offload::Disk];
        let pairs =
            kinds().iter().flat_map(|&kind| tiers.map(|tier| offloading(kind, tier, TIGHT)));
        let devices: Vec<Device> = pairs.collect();
        let work = |own: &Device| {
            let weights = Tiny::trained(own, [12; 4]);
            assert_close(&weights, &expected, 1e-4);
            let mut travelling = floats(own, &weights, [weights.len()]);
            for other in &devices {
                travelling = travelling.to_device(other).unwrap().to_device(own).unwrap();
            }
            assert!(values(&travelling) == weights);
        };
        scope(|scope| devices.iter().for_each(|own| drop(scope.spawn(move || work(own)))));
        for memory in devices.iter().map(Device::memory) {
            assert!(memory.peak_bytes <= memory.budget_bytes);
        }
    });
}

#[test]
fn a_tensor_of_any_size_type_and_paging_moves_with_its_bits() {
    let bytes = |tensor: &Tensor| {
        let mut bytes = Vec::new();
        let keep = |part: &[u8]| {
            bytes.extend_from_slice(part);
            Ok(())
        };
        tensor.read_bytes(keep).unwrap();
        bytes
    };
    let paged = on(DeviceKind::Cpu).limits(Limits::tiny()).open().unwrap();
    for &kind in kinds() {
        let (roomy, tight) = (on(kind).open().unwrap(), offloading(kind, Offload::Disk, TIGHT));
        for (dtype, shape) in [
            (DType::F32, &[70, 99][..]),
            (DType::BF16, &[9, 333]),
            (DType::I32, &[]),
            (DType::F32, &[0, 3]),
        ] {
            let original = Tensor::from_fn(&paged, shape, |at| at as f32 - 9.0).cast(dtype);
            let mut moved = original.clone();
            for device in [&roomy, &tight, &tight, &paged] {
                moved = moved.to_device(device).unwrap();
                assert_eq!((moved.device(), moved.shape(), moved.dtype()), (device, shape, dtype));
                assert!(bytes(&moved) == bytes(&original), "{dtype}{shape:?} to {device}");
            }
        }
    }

    let large = Tensor::from_fn(&Device::cpu(), [700_001], |at| at as i32);
    let tight = offloading(DeviceKind::Cpu, Offload::Disk, 1 << 20);
    assert!(bytes(&large.to_device(&tight).unwrap()) == bytes(&large));
    let small = on(DeviceKind::Cpu).budget(Bytes::kib(8)).open().unwrap();
    assert_eq!(large.to_device(&small).unwrap_err().kind(), ErrorKind::OverBudget);
}
