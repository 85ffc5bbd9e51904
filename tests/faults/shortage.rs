//! A driver that has less memory than the budget promised.

use super::open;
use super::support::tiny::{TIGHT, Tiny};
use super::support::{assert_close, kinds, values};
use super::wrappers::{Call, Fault};
use crate::{Device, DeviceKind, ErrorKind, Offload, Param, Step, Tensor};

#[test]
fn a_driver_with_less_than_the_budget_gets_a_smaller_plan() {
    let expected = Tiny::trained(&Device::cpu(), [12; 3]);
    for &kind in kinds() {
        let (device, injector) = open(kind, Offload::Host, 1 << 30);
        let budget = device.memory().budget_bytes;
        let staging = budget - (1 << 30);
        let model = Tiny::new(&device);
        let mut optimizer = model.optimizer();

        injector.set_capacity(staging + 512);
        let error = optimizer.step(|| model.loss(12)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("stop other programs"), "{error}");
        assert_eq!(device.memory().budget_bytes, budget);

        injector.set_capacity(staging + 2 * TIGHT);
        let mut step = || {
            optimizer.step(|| model.loss(12)).map(drop).unwrap();
            device.counters().plans
        };
        let plans = step();
        assert_eq!([step(), step()], [plans; 2], "later steps keep the smaller plan");
        assert_close(&model.weights(), &expected, 1e-4);
        let memory = device.memory();
        assert_eq!(memory.initial_budget_bytes, budget);
        assert!((staging + TIGHT..budget).contains(&memory.budget_bytes), "{memory}");
        assert!(memory.peak_bytes <= staging + 2 * TIGHT && memory.offloaded_bytes > 0);
        assert!(memory.to_string().contains("lowered from"));
    }
}

#[test]
fn a_shortage_at_a_launch_is_planned_around_until_the_first_update() {
    let (device, injector) = open(DeviceKind::Cpu, Offload::Host, 1 << 30);
    let w = Param::new(Tensor::from_fn(&device, [4096], |_| 0.0));
    let add = |amount: Tensor| Step::new(&device).update(&w, w.tensor() + amount).run();
    let budget = || device.memory().budget_bytes;

    // The index is checked by a launch of its own, before the update.
    let index = Tensor::from_fn(&device, [1], |_| 1);
    injector.arm(Call::Submit, 0, Fault::OutOfMemory);
    add(Tensor::from_fn(&device, [2], |at| at as f32).index_select(0, &index)).unwrap();
    let lowered = budget();
    assert!(injector.take_fired() && lowered < 1 << 20);
    assert_eq!(values(&w.tensor()), [1.0; 4096]);

    injector.arm(Call::Wait, 0, Fault::OutOfMemory);
    let error = add(Tensor::ones(&device, [])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("from their last save") && budget() < lowered, "{error}");
    assert_eq!(w.snapshot().unwrap_err().kind(), ErrorKind::Poisoned);
}

#[test]
fn a_passing_shortage_does_not_refuse_a_larger_step_later() {
    let (device, injector) = open(DeviceKind::Cpu, Offload::None, 1 << 30);
    let x = Tensor::ones(&device, [256, 8]).eval().unwrap();
    injector.arm(Call::Allocate, 0, Fault::OutOfMemory);
    assert_eq!(x.matmul(x.t()).sum(..).item::<f32>().unwrap(), 256.0 * 256.0 * 8.0);
    let lowered = device.memory().budget_bytes;
    assert!(lowered < 1 << 20);

    let large = Tensor::ones(&device, [1 << 20]);
    assert!(device.plan([&large]).unwrap().peak_bytes() >= 4 << 20);
    assert_eq!(device.memory().budget_bytes, lowered, "a dry run changes nothing");
    injector.arm(Call::Submit, 0, Fault::Error);
    assert_eq!(large.eval().unwrap_err().kind(), ErrorKind::Device);
    assert!(device.memory().reserved_bytes <= device.memory().budget_bytes);
    large.eval().map(drop).unwrap();
    assert!(device.memory().budget_bytes < 5 << 20);
    let too_large = Tensor::ones(&device, [1 << 28]).eval().unwrap_err();
    assert_eq!(too_large.kind(), ErrorKind::OverBudget);
}
