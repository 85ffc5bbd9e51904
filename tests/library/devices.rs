//! Faults that only a device can have: staging, aliasing, limits and compilation.

use tightrope::optim::AdamW;
use tightrope::{Device, ErrorKind, Limits, Param, Step, Tensor, grad};

use crate::support::*;

#[test]
fn an_upload_is_not_disturbed_by_the_next() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        for len in [100_000, 400_000] {
            let [ones, twos] =
                [1.0, 2.0].map(|value| Tensor::from_vec(&device, vec![value; len], [len]));
            let [ones, twos] = device.eval([&ones, &twos]).unwrap();
            assert!(values(&ones) == vec![1.0; len] && values(&twos) == vec![2.0; len], "{kind}");
        }
    }
}

#[test]
fn uploads_that_nobody_reads_do_not_pile_up() {
    for &kind in kinds() {
        let device = with_budget(kind, 16 << 20);
        for _ in 0..1000 {
            let uploaded = Tensor::from_vec(&device, vec![1.0; 1 << 18], [1 << 18]).eval().unwrap();
            assert_eq!(device.memory().live_bytes, 1 << 20);
            drop(uploaded);
        }
        let memory = device.memory();
        assert_eq!((memory.live_bytes, memory.peak_bytes), (0, memory.staging_bytes + (1 << 20)));
    }
}

#[test]
fn new_lengths_and_rates_compile_nothing() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let w = Param::new(Tensor::randn(&device, [5, 7]));
        let mut optimizer = AdamW::new(&w);
        let mut step = |length: usize| {
            let x = Tensor::from_fn(&device, [length, 5], |at| (at as f32).cos());
            let y = Tensor::from_fn(&device, [length], |at| at as i32 % 7);
            optimizer.set_lr(1.0 / (length + 1000) as f64);
            optimizer.step(|| x.dropout(0.1).matmul(&w).cross_entropy(&y)).map(drop).unwrap();
        };
        (2..=400).step_by(2).for_each(&mut step);
        let compiled = device.counters().compilations;
        (3..=401).step_by(2).for_each(&mut step);
        assert_eq!(device.counters().compilations, compiled, "{kind}");
    }
}

#[test]
fn the_plan_cache_is_bounded() {
    let device = Device::cpu();
    let plan = |length: usize| {
        device.plan([&Tensor::ones(&device, [length])]).unwrap();
        device.counters().plans
    };
    (1..=1000).for_each(|length| assert_eq!(plan(length), length as u64));
    assert_eq!([plan(1000), plan(1)], [1000, 1001]);
}

#[test]
fn every_kind_of_kernel_keeps_to_shrunken_limits() {
    let compute = |device: &Device| {
        let terms: Vec<Tensor> =
            (0..6).map(|_| Tensor::randn(device, [37, 70]).eval().unwrap()).collect();
        let rows = Tensor::randint(device, 0..37, [50]).eval().unwrap();
        let sum = terms[1..].iter().fold(terms[0].clone(), |sum, term| sum * 0.5 + term);
        let product = sum.index_select(0, &rows).matmul(terms[1].t());
        let [scattered] = grad(&product.square().mean(..), [&terms[0]]).unwrap();
        let many_groups = Tensor::randn(device, [250, 130]).sum(1);
        device
            .eval([&product, &scattered, &sum.max(0), &sum.sum(..), &many_groups])
            .unwrap()
            .map(|t| values(&t))
    };
    let expected = compute(&Device::cpu());
    for device in devices() {
        for (got, want) in compute(&device).iter().zip(&expected) {
            assert_close(got, want, 1e-4);
        }
    }
}

#[test]
fn updates_in_place_see_only_old_values() {
    for device in devices() {
        let a = Param::new(floats(&device, &[1.0, 2.0], [2]));
        let m = Param::new(floats(&device, &[1.0, 2.0, 3.0, 4.0], [2, 2]));
        let step =
            Step::new(&device).update(&a, a.tensor() * &a).update(&m, m.tensor() + m.tensor().t());
        step.run().unwrap();
        assert_eq!(
            (values(&a.tensor()), values(&m.tensor())),
            (vec![1.0, 4.0], vec![2.0, 5.0, 5.0, 8.0])
        );

        let b = Param::new(floats(&device, &[5.0, 7.0], [2]));
        let squared = m.tensor().matmul(&m);
        let swap = Step::new(&device).update(&a, b.tensor()).update(&b, a.tensor() * 2.0);
        let outputs = swap
            .update(&m, squared.clone())
            .output(&(squared - &m))
            .output(&a.tensor())
            .run()
            .unwrap();
        assert_eq!(
            [values(&a.tensor()), values(&b.tensor()), values(&outputs[1])],
            [[5.0, 7.0], [2.0, 8.0], [1.0, 4.0]]
        );
        assert_eq!(
            [values(&m.tensor()), values(&outputs[0])],
            [[29.0, 50.0, 50.0, 89.0], [27.0, 45.0, 45.0, 81.0]]
        );
    }
}

#[test]
fn a_long_kernel_spans_several_submissions() {
    for &kind in kinds() {
        let mut limits = Limits::default();
        limits.work = 20_000;
        let device = on(kind).limits(limits).open().unwrap();
        let x = Tensor::from_fn(&device, [200], |at| at as f32);
        let distances = (x.unsqueeze(0) - x.unsqueeze(1)).abs().sum(..);
        assert_eq!(distances.item::<f32>().unwrap(), (200 * 200 * 200 - 200) as f32 / 3.0);
        assert!(device.counters().submissions >= 8, "{kind}: {:?}", device.counters());
    }
}

#[test]
fn a_bad_index_is_an_error_before_any_update() {
    for device in devices() {
        let table = Param::new(Tensor::ones(&device, [100, 8]));
        let mut optimizer = AdamW::new(&table);
        for bad in [100, -1, i32::MAX, -i32::MAX] {
            let index = integers(&device, &[3, bad, 99], [3]);
            let (error, line) =
                (optimizer.step(|| table.tensor().embedding(&index).sum(..)).unwrap_err(), line!());
            assert_eq!(error.kind(), ErrorKind::IndexOutOfRange);
            let message = error.to_string();
            assert!(
                message
                    .starts_with(&format!("index {bad} is out of range for an axis of length 100")),
                "{message}"
            );
            assert!(
                (line - 2..=line).any(|line| message.ends_with(&format!("devices.rs:{line}"))),
                "{message}"
            );
            assert_eq!(values(&table.tensor()), [1.0; 800]);
        }
        let picked = table.tensor().embedding(&integers(&device, &[100], [1]));
        let [gradient_alone] = grad(&picked.sum(..), [&table.tensor()]).unwrap();
        assert_eq!(gradient_alone.eval().unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        let scattered = Tensor::zeros(&device, [4]).scatter_add(
            0,
            &integers(&device, &[0, i32::MIN], [2]),
            &Tensor::ones(&device, [2]),
        );
        assert_eq!(scattered.to_vec::<f32>().unwrap_err().kind(), ErrorKind::IndexOutOfRange);
    }
}
