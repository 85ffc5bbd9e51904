//! Equal terms all round the same way, so one running `f32` sum of a million is off by 1%.

use tightrope::{Attention, Conv, Device, DeviceKind, Limits, Offload, Tensor, grad};

use crate::support::*;

const MILLION: usize = 1_000_000;
const TERM: f32 = 0.1;

fn terms(device: &Device, shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_fn(device, shape, |_| TERM)
}

fn ones(device: &Device, shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_fn(device, shape, |_| 1.0)
}

fn plain_devices() -> impl Iterator<Item = Device> {
    kinds().iter().map(|&kind| on(kind).open().unwrap())
}

/// For kernels that fill a whole tile of 64 × 64 however few results there are. An emulated GPU gets
/// fewer terms, with which a running sum is still off by six times the tolerance.
fn tiled_terms(device: &Device) -> usize {
    if device.kind() == DeviceKind::Cpu { MILLION } else { 72_000 }
}

#[track_caller]
fn assert_all_near(tensor: &Tensor, want: f64) {
    for got in values(tensor) {
        let error = (f64::from(got) / want - 1.0).abs();
        assert!(error < 1e-4, "{}: {got} instead of {want}", tensor.device());
    }
}

#[track_caller]
fn assert_sums(tensor: &Tensor, count: usize) {
    assert_all_near(tensor, count as f64 * f64::from(TERM));
}

/// The CPU takes the batch for more depth. A GPU has a plain reduction here.
#[test]
fn the_gradient_of_an_expanded_factor() {
    let device = Device::cpu();
    let [a, b] = [2.0, 3.0].map(|x| floats(&device, &[x], [1, 1, 1]));
    let product = a.expand([70_000, 1, 1]).matmul(b.expand([70_000, 1, 1]));
    let [da, db] = grad(&(product.mean(0) * -0.375).sum(..), [&a, &b]).unwrap();
    assert_all_near(&da, -1.125);
    assert_all_near(&db, -0.75);
}

#[test]
fn reductions_along_any_axis() {
    for device in plain_devices() {
        let x = terms(&device, [2 * MILLION]).eval().unwrap();
        assert_sums(&x.reshape([2, MILLION]).sum(1), MILLION);
        assert_sums(&x.reshape([MILLION, 2]).sum(0), MILLION);
        assert_sums(&x.reshape([1000, 2, 1000]).sum([0, 2]), MILLION);
    }
}

#[test]
fn a_reduction_with_too_many_results_to_be_staged() {
    let device = Device::cpu();
    assert_sums(&(terms(&device, [MILLION, 1]) * ones(&device, [64])).sum(0), MILLION);
}

#[test]
fn deep_products_of_any_layout() {
    for device in plain_devices() {
        // cuBLASLt has no tiles to fill.
        let depth = if device.kind() == DeviceKind::Cuda { MILLION } else { tiled_terms(&device) };
        let [a, b] = [terms, ones].map(|make| make(&device, [3 * depth]).eval().unwrap());
        let by_rows = |x: &Tensor| x.reshape([3, depth]);
        let by_columns = |x: &Tensor| x.reshape([depth, 3]).t();
        assert_sums(&by_rows(&a).matmul(by_rows(&b).t()), depth);
        assert_sums(&by_columns(&a).matmul(by_columns(&b).t()), depth);
        assert_sums(&by_rows(&a).select(0, 0).matmul(by_columns(&b).t()), depth);
    }
}

#[test]
fn a_deep_product_without_cublas() {
    for &kind in kinds().iter().filter(|&&kind| kind == DeviceKind::Cuda) {
        let device = on(kind).cublas(false).open().unwrap();
        let depth = tiled_terms(&device);
        assert_sums(&terms(&device, [2, depth]).matmul(ones(&device, [depth, 2])), depth);
    }
}

#[test]
fn products_that_sum_their_batch_or_their_windows() {
    for device in plain_devices() {
        let batch = tiled_terms(&device) / 1000;
        let weight = ones(&device, [1, 2, 2]);
        let y = terms(&device, [batch, 1000, 2]).matmul(&weight);
        assert_sums(&grad(&y.sum(..), [&weight]).unwrap()[0], batch * 1000);
        let y = terms(&device, [batch, 2, 1001]).conv1d(&weight, Conv::new());
        assert_sums(&grad(&y.sum(..), [&weight]).unwrap()[0], batch * 1000);
    }
}

#[test]
fn scatters_to_a_few_positions_of_a_small_or_a_large_result() {
    for device in plain_devices() {
        let source = terms(&device, [2 * MILLION]).eval().unwrap();
        let index = Tensor::from_fn(&device, [2 * MILLION], |at| at as i32 % 2).eval().unwrap();
        for len in [2, MILLION] {
            let sums = Tensor::zeros(&device, [len]).scatter_add(0, &index, &source);
            assert_sums(&sums.narrow(0, 0, 2), MILLION);
        }
    }
}

#[test]
fn a_scatter_of_whole_rows_has_the_same_bits_every_time() {
    let device = Device::cpu();
    let index = Tensor::from_fn(&device, [MILLION], |_| 1);
    let table = ones(&device, [2, 8]);
    let run = || {
        let loss = (table.embedding(&index) * TERM).sum(..);
        grad(&loss, [&table]).unwrap()[0].select(0, 1).eval().unwrap()
    };
    let first = run();
    assert_sums(&first, MILLION);
    assert_eq!(values(&first), values(&run()));
}

#[test]
fn a_scatter_keeps_exact_sums_exact_and_infinities_infinite() {
    for device in devices() {
        let len = 3000;
        let index = Tensor::from_fn(&device, [2 * len], |at| at as i32 % 2);
        let source = Tensor::from_fn(&device, [2 * len], |at| match at {
            1 => f32::INFINITY,
            _ => (at / 2 % 3) as f32,
        });
        let sums = Tensor::zeros(&device, [2 * len]).scatter_add(0, &index, &source);
        assert_eq!(values(&sums)[..3], [len as f32, f32::INFINITY, 0.0]);
    }
}

#[test]
fn attention_over_many_keys() {
    for device in plain_devices() {
        let len = tiled_terms(&device);
        // The scores are equal, and so are the terms of the query's gradient.
        let query = floats(&device, &[0.0], [1, 1, 1]);
        let sign = move |at: usize| if at < len / 2 { 1.0 } else { -1.0 };
        let keys = Tensor::from_fn(&device, [1, len, 1], sign);
        let values = Tensor::from_fn(&device, [1, len, 1], move |at| TERM * (1.0 + sign(at)));
        let output = query.attention(&keys, &values, Attention::new());
        assert_sums(&output, 1);
        assert_sums(&grad(&output.sum(..), [&query]).unwrap()[0], 1);
    }
}

#[test]
fn stretches_of_keys_merge_under_a_rising_and_a_falling_maximum() {
    for device in plain_devices() {
        let len = if device.kind() == DeviceKind::Cpu { 140_000 } else { 9000 };
        let score = move |at: usize| 3.0 * (3.0 * at as f32 / len as f32).sin();
        let value = move |at: usize| at as f32 / len as f32;
        let keys = Tensor::from_fn(&device, [1, len, 1], score);
        let values = Tensor::from_fn(&device, [1, len, 1], value);
        let output = floats(&device, &[1.0], [1, 1, 1]).attention(&keys, &values, Attention::new());
        let weight = |at: usize| f64::from(score(at)).exp();
        let weighted: f64 = (0..len).map(|at| weight(at) * f64::from(value(at))).sum();
        assert_all_near(&output, weighted / (0..len).map(weight).sum::<f64>());
    }
}

#[test]
fn attention_from_many_queries() {
    for device in plain_devices() {
        let len = tiled_terms(&device);
        let [key, value] = [(); 2].map(|()| ones(&device, [1, 1, 1]));
        let output = ones(&device, [1, len, 1]).attention(&key, &value, Attention::new());
        assert_sums(&grad(&(output * TERM).sum(..), [&value]).unwrap()[0], len);
    }
}

#[test]
fn tiles_under_tiny_limits() {
    let device = shrunken(DeviceKind::Cpu).open().unwrap();
    let [x, y] = [terms, ones].map(|make| make(&device, [MILLION]).eval().unwrap());
    assert_sums(&x.sum(0), MILLION);
    assert_sums(&x.matmul(&y), MILLION);
    let index = Tensor::from_fn(&device, [MILLION], |_| 0);
    assert_sums(&Tensor::zeros(&device, [1]).scatter_add(0, &index, &x), MILLION);
}

#[test]
fn launches_that_each_add_less_than_half_of_the_last_place() {
    // The first term stands for the many tiles before. Added plainly, the others would all be lost.
    const FIRST: f32 = (1 << 22) as f32;
    const LEN: usize = 2100;
    let varied = |at: usize| TERM + at as f32 * 1e-6;
    for &kind in kinds() {
        let mut limits = Limits::default();
        limits.work = 1;
        let device = on(kind).limits(limits).open().unwrap();
        let x = Tensor::from_fn(&device, [LEN], move |at| if at == 0 { FIRST } else { varied(at) });
        for sum in [x.sum(0), x.matmul(ones(&device, [LEN]))] {
            assert!(device.plan([&sum]).unwrap().launches() >= LEN);
            let (added, want) = (values(&sum)[0] - FIRST, (1..LEN).map(varied).sum::<f32>());
            assert!((added / want - 1.0).abs() < 0.2, "{kind}: {added} instead of {want}");
        }
    }
}

#[test]
fn tiles_under_a_small_budget() {
    let device = offloading(DeviceKind::Cpu, Offload::None, 3 << 10);
    let positions = Tensor::arange(&device, 0..MILLION as i32).unsqueeze(1).expand([MILLION, 2]);
    let x = positions.ge(0).where_cond(TERM, 0.0);
    let product = x.t().matmul(x.gt(0.0).cast(x.dtype()));
    assert!(device.plan([&product]).unwrap().launches() > 3000);
    assert_sums(&product, MILLION);
}
