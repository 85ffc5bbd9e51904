//! Launches that run as one, against the CPU.

use tightrope::optim::AdamW;
use tightrope::{Device, DeviceKind, Param, Tensor};

use crate::support::*;
use crate::{count, simulator};

fn data(device: &Device, shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_fn(device, shape, |at| (at * 7919 % 1009) as f32 / 1009.0 - 0.5)
}

/// Compares a program with the CPU's, and returns how many kernels it launched.
fn launches(program: impl Fn(&Device) -> Tensor) -> Option<std::ffi::c_long> {
    let (simulator, device) = (simulator()?, on(DeviceKind::Cuda).open().unwrap());
    assert_close(&values(&program(&device)), &values(&program(&Device::cpu())), 1e-5);
    Some(count(&simulator.driver, "simulated_launches"))
}

#[test]
fn a_norm_and_a_softmax_take_one_launch() {
    // Neither the rows nor the columns of the first fill whole quads or blocks.
    for shape in [[515, 131], [8200, 8]] {
        assert!(launches(|device| data(device, shape).layer_norm(1, 1e-5)).is_none_or(|n| n == 1));
    }
    assert!(
        launches(|device| data(device, [4, 130, 128]).tril(0).softmax(2)).is_none_or(|n| n == 1)
    );
}

#[test]
fn an_update_takes_one_launch() {
    let Some(simulator) = simulator() else { return };
    let update = |device: &Device| {
        let (w, x) = (Param::new(data(device, [257, 257])), data(device, [257, 257]));
        let mut optimizer = AdamW::new(&w).lr(0.1);
        let loss = || ((w.tensor() * &x).sum(1).sum(0) + 1e3).square();
        drop(optimizer.step(loss).unwrap());
        let (planned, before) = (
            optimizer.plan(loss).unwrap().launches(),
            count(&simulator.driver, "simulated_launches"),
        );
        drop(optimizer.step(loss).unwrap());
        let launched = count(&simulator.driver, "simulated_launches") - before;
        (values(&w.tensor()), planned - launched as usize)
    };
    let (got, saved) = update(&on(DeviceKind::Cuda).open().unwrap());
    assert_close(&got, &update(&Device::cpu()).0, 1e-5);
    assert_eq!(saved, 2, "both moments and the weight go together");
}

#[test]
fn rows_that_depend_on_other_rows_stay_apart() {
    let programs: [fn(Tensor) -> Tensor; 3] = [
        |x| &x - x.sum_keepdim(1).flip(0),
        |x| x.narrow(0, 1, 512) - x.sum_keepdim(1).narrow(0, 0, 512),
        |x| x.narrow(0, 0, 512).t() * x.narrow(0, 0, 512).sum(1),
    ];
    for program in programs {
        assert!(launches(|device| program(data(device, [513, 128]))).is_none_or(|n| n == 2));
    }
}

#[test]
fn a_reduction_that_is_recomputed_stays_out_of_chains() {
    let Some(simulator) = simulator() else { return };
    let saved = [false, true].map(|is_recomputed| {
        let device = on(DeviceKind::Cuda).open().unwrap();
        let x = data(&device, [512, 128]);
        let forward = || (&x * x.sum_keepdim(1)).hint(tightrope::Hint::Store);
        let y = if is_recomputed { tightrope::checkpoint(forward) } else { forward() };
        // Sums down the columns are in no chain, and keep the backward pass apart.
        let loss = y.sum(0).sum(0).square();
        let [dx] = tightrope::grad(&loss, [&x]).unwrap();
        let total = dx.sum(0);
        let planned = device.plan([&total]).unwrap().launches();
        drop(values(&total));
        planned - count(&simulator.driver, "simulated_launches") as usize
    });
    assert!(saved[1] < saved[0], "{saved:?}");
}
