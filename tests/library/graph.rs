//! Laziness: what runs when, what stays in memory, and what an update does to older tensors.

use tightrope::{Device, ErrorKind, Param, Step, Tensor, grad};

use crate::support::*;

#[test]
fn a_chain_of_300_000_additions_needs_no_deep_stack() {
    let work = || {
        let device = Device::cpu();
        let x = floats(&device, &[1.0], [1]);
        let total = (0..300_000).fold(x.clone(), |total, _| total + &x);
        assert_eq!(total.to_string(), "Tensor(f32[1] on cpu, not evaluated)");
        let [slope] = grad(&total, [&x]).unwrap();
        assert_eq!((values(&total), values(&slope)), (vec![300_001.0], vec![300_001.0]));

        let viewed = (0..50_000).fold(floats(&device, &[1.0, 2.0], [1, 2]), |x, _| x.flip(1));
        assert_eq!(values(&viewed.matmul(viewed.t())), [5.0]);
        drop((x, total, slope, viewed));
        assert_eq!(device.counters().nodes, 0);
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_graph_past_the_limit_names_the_line_that_grew_it() {
    let mut total = Tensor::zeros(&Device::cpu(), []);
    let line = line!() + 2;
    for _ in 0..4_000_001 {
        total = -total;
    }
    let error = total.item::<f32>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert!(error.to_string().contains(&format!("graph.rs:{line};")), "{error}");
}

#[test]
fn a_lazy_reader_never_sees_a_later_update() {
    let device = Device::cpu();
    let w = Param::new(floats(&device, &[1.0, 2.0], [2]));
    w.name_once("w");
    let (doubled, reader_line) = (2.0 * w.tensor(), line!());
    let (old, snapshot, evaluated) =
        (w.tensor(), w.snapshot().unwrap(), (3.0 * w.tensor()).eval().unwrap());
    let read_early = 4.0 * w.tensor();
    values(&read_early);
    let (_, update_line) =
        (Step::new(&device).update(&w, w.tensor() + 10.0).run().unwrap(), line!());

    let error = doubled.to_vec::<f32>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overwritten);
    for part in
        [&format!("graph.rs:{reader_line}"), &format!("graph.rs:{update_line}"), "`w`", "snapshot"]
    {
        assert!(error.to_string().contains(part), "{error}");
    }
    assert_eq!(old.to_vec::<f32>().unwrap_err().kind(), ErrorKind::Overwritten);
    let survivors = [snapshot, evaluated, read_early, w.tensor()].map(|tensor| values(&tensor));
    assert_eq!(survivors, [[1.0, 2.0], [3.0, 6.0], [4.0, 8.0], [11.0, 12.0]]);
}

#[test]
fn a_parameter_never_overwrites_the_tensor_that_it_started_from() {
    let device = Device::cpu();
    let on_host = floats(&device, &[1.0], [1]);
    for initial in [on_host.clone(), on_host.eval().unwrap(), &on_host * 1.0] {
        let w = Param::new(initial.clone());
        Step::new(&device).update(&w, w.tensor() + &initial).run().unwrap();
        assert_eq!((values(&initial), values(&w.tensor())), (vec![1.0], vec![2.0]));
    }
}

#[test]
fn a_copy_of_a_parameter_outlives_updates_of_the_original() {
    let device = Device::cpu();
    let w = Param::new(floats(&device, &[1.0], [1]));
    let (target, average) = (Param::new(w.tensor()), Param::new(w.tensor() * 0.0));
    for _ in 0..2 {
        average.set(average.tensor() * 0.5 + &w);
        Step::new(&device).update(&w, w.tensor() + 1.0).run().unwrap();
    }
    assert_eq!([&w, &target, &average].map(|param| values(&param.tensor())), [[3.0], [1.0], [2.5]]);

    let work = move || {
        (0..3000).for_each(|_| w.set(w.tensor() + 1.0));
        assert_eq!(values(&w.tensor()), [3003.0]);
        (0..100_000).for_each(|_| w.set(w.tensor() + 1.0));
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_loop_that_reads_each_iteration_neither_redoes_nor_keeps_old_ones() {
    let device = Device::cpu();
    let start = Tensor::from_fn(&device, [1024], |_| 1.0);
    let mut x = start.clone();
    let mut costs = Vec::new();
    for _ in 0..20 {
        x = &x * 0.5 + 1.0;
        costs.push(device.plan([&x]).unwrap().flops());
        values(&x);
        assert_eq!(device.memory().live_bytes, 2 * 4096);
    }
    assert_eq!(costs, [2048; 20]);
    // The recipe is still there.
    assert_eq!(values(&grad(&x.sum(0), [&start]).unwrap()[0])[0], 0.5f32.powi(20));
}

#[test]
fn holding_an_unread_intermediate_changes_no_plan() {
    let device = Device::cpu();
    let x = Tensor::from_fn(&device, [4096], |at| at as f32);
    let held = x.exp();
    let [with, without] =
        [held.sum(0), x.exp().sum(0)].map(|sum| device.plan([&sum]).unwrap().peak_bytes());
    assert_eq!([with, without], [4096 * 4 + 256; 2]);
}

#[test]
fn a_gradient_that_does_not_exist_is_an_error() {
    let device = Device::cpu();
    let [x, unrelated] = [1.0, 2.0].map(|value| floats(&device, &[value], [1]));
    for loss in [unrelated.sum(0), x.detach().sum(0), x.gt(0.0).mean(0), x.exp().eval().unwrap()] {
        assert_eq!(grad(&loss, [&x]).unwrap_err().kind(), ErrorKind::NoGradient);
    }
}

#[test]
fn threads_share_a_device() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let shared = Tensor::from_fn(&device, [300], |at| at as f32) * 2.0;
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let shared = &shared;
                scope.spawn(move || {
                    for _ in 0..20 {
                        assert_eq!(values(&(shared + thread))[7], 14.0 + thread as f32);
                        assert_eq!(values(&shared.clone())[7], 14.0);
                    }
                });
            }
        });
    }
}
