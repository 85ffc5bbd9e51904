//! What PyTorch's cases cannot say of sorting, writes at indices, grouped products and scans: NaN and
//! infinities, duplicates, mistakes, and ceilings on work and memory.

use tightrope::{
    DType, Device, DeviceKind, ErrorKind, IndexPut, Lookup, Offload, Plan, Sort, Tensor, TopK,
    autocast, grad,
};

use crate::mistakes::assert_panics;
use crate::random_program::Random;
use crate::support::*;

const MIB: u64 = 1 << 20;
const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

#[track_caller]
fn whole(tensor: &Tensor) -> Vec<i32> {
    tensor.to_vec().unwrap()
}

/// Inputs that a plan counts as stored, and that take no memory until it runs.
fn stored<const N: usize>(device: &Device, shapes: [&[usize]; N]) -> [Tensor; N] {
    shapes.map(|shape| Tensor::from_fn(device, shape, |_| 1.0))
}

fn stable_order<T: Ord>(keys: &[T], descending: bool) -> Vec<i32> {
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| if descending { keys[b].cmp(&keys[a]) } else { keys[a].cmp(&keys[b]) });
    order.into_iter().map(|position| position as i32).collect()
}

/// Lengths and counts that take each way: counting ranks, picking, a network, and a truncated one.
const WAYS: [[usize; 2]; 4] = [[20, 20], [20, 4], [70, 70], [70, 12]];

#[test]
fn nan_is_greatest_and_equal_elements_keep_their_order() {
    let levels = [(-INF, 0), (-1.5, 1), (-0.0, 2), (0.0, 2), (INF, 3), (NAN, 4)];
    let (device, mut random) = (Device::cpu(), Random(1));
    for [length, k] in WAYS {
        let (data, keys): (Vec<f32>, Vec<i32>) =
            (0..length).map(|_| levels[random.below(levels.len())]).unzip();
        for (dtype, largest) in [(DType::F32, true), (DType::F32, false), (DType::BF16, true)] {
            let x = floats(&device, &data, [length]).cast(dtype);
            let (taken, positions) = x.topk_with(k, 0, TopK::new().largest(largest));
            assert_eq!(whole(&positions), stable_order(&keys, largest)[..k]);
            assert_eq!(taken.dtype(), dtype);
        }
    }
}

#[test]
fn every_device_orders_nan_and_infinities() {
    for device in devices() {
        let x = floats(&device, &[NAN, INF, -INF, 0.0, NAN, -0.0, INF], [7]);
        assert_eq!(whole(&x.argsort(0)), [2, 3, 5, 1, 6, 0, 4]);
        assert_eq!(whole(&x.topk(1, 0).1), [0]);
    }
}

#[test]
fn the_extreme_integers_are_ordered_exactly() {
    let levels = [i32::MIN, i32::MIN + 1, 0, i32::MAX - 1, i32::MAX];
    let (device, mut random) = (Device::cpu(), Random(2));
    for [length, k] in WAYS {
        let data: Vec<i32> = (0..length).map(|_| levels[random.below(levels.len())]).collect();
        for largest in [true, false] {
            let x = integers(&device, &data, [length]);
            let (_, positions) = x.topk_with(k, 0, TopK::new().largest(largest));
            assert_eq!(whole(&positions), stable_order(&data, largest)[..k]);
        }
    }
}

#[test]
fn a_long_axis_is_sorted_in_pieces() {
    let device = shrunken(DeviceKind::Cpu).open().unwrap();
    let mut random = Random(3);
    let data: Vec<i32> = (0..3000).map(|_| random.below(500) as i32).collect();
    let order = integers(&device, &data, [3000]).argsort_with(0, Sort::new().descending(true));
    assert_eq!(whole(&order), stable_order(&data, true));
}

#[test]
fn sorting_a_million_takes_a_few_copies_and_no_quadratic_work() {
    let device = with_budget(DeviceKind::Cpu, 1 << 40);
    let [x] = stored(&device, [&[1_000_000]]);
    let (sorted, order) = x.sort(0);
    let plan = device.plan([&sorted, &order]).unwrap();
    assert!(plan.peak_bytes() <= 26 * MIB && plan.launches() <= 430, "{plan}");
    assert!(plan.predicted_seconds() <= 1.0, "{plan}");
}

#[test]
fn the_greatest_few_of_a_vocabulary_cost_little() {
    let device = with_budget(DeviceKind::Cpu, 1 << 40);
    let [logits] = stored(&device, [&[64, 50_257]]);
    let plan = |k: usize| device.plan([&logits.topk(k, -1).0]).unwrap();
    let [few, many, all] = [4, 50, 50_257].map(plan);
    assert!(few.peak_bytes() <= 4 * logits.numel() as u64 + MIB, "{few}");
    assert!(3.0 * many.predicted_seconds() < all.predicted_seconds(), "{many}\n{all}");
}

#[test]
fn the_last_duplicate_wins_and_alone_gets_the_gradient() {
    for device in devices() {
        let (x, source) =
            (Tensor::zeros(&device, [4]), floats(&device, &[1., 2., NAN, 4., 5.], [5]));
        let index = integers(&device, &[3, 0, 3, 3, 0], [5]);
        let writes = [
            x.scatter(0, &index, &source),
            x.index_copy(0, &index, &source),
            x.index_put([&(&index - 4)], &source),
        ];
        for y in writes {
            let [dx, dsource] = grad(&y.sum(0), [&x, &source]).unwrap();
            assert_eq!(values(&y), [5.0, 0.0, 0.0, 4.0]);
            assert_eq!(values(&dx), [0.0, 1.0, 1.0, 0.0]);
            assert_eq!(values(&dsource), [0.0, 0.0, 0.0, 1.0, 1.0]);
        }
    }
}

#[test]
fn operators_that_only_move_elements_keep_their_type() {
    let device = Device::cpu();
    let index = integers(&device, &[1], [1]);
    for dtype in [DType::BF16, DType::F16, DType::I32, DType::Bool] {
        let x = floats(&device, &[1.0, 0.0, 0.0], [3]).cast(dtype);
        let first = x.narrow(0, 0, 1);
        let results = [
            (x.scatter(0, &index, 1), [1.0, 1.0, 0.0]),
            (x.index_copy(0, &index, &first), [1.0, 1.0, 0.0]),
            (x.index_put([&x.eq(0)], 1.0), [1.0, 1.0, 1.0]),
            (x.roll(1, 0), [0.0, 1.0, 0.0]),
            (x.sort(0).0, [0.0, 0.0, 1.0]),
            (x.cummax(0).0, [1.0, 1.0, 1.0]),
        ];
        for (y, want) in results {
            assert_eq!((y.dtype(), values(&y.cast(DType::F32))), (dtype, want.to_vec()));
        }
    }
}

#[test]
fn an_index_out_of_range_is_an_error() {
    let device = Device::cpu();
    let (x, row) = (Tensor::zeros(&device, [3, 3]), Tensor::ones(&device, [1, 3]));
    let [zero, negative, low, high] = [0, -1, -4, 3].map(|n| integers(&device, &[n], [1]));
    let mistakes = [
        (x.index_add(0, &high, &row), "3"),
        (x.index_copy(0, &negative, &row), "-1"),
        (x.scatter(0, &high.unsqueeze(0), &row), "3"),
        (x.scatter(1, &negative.unsqueeze(0), 1.0), "-1"),
        (high.bincount(3), "3"),
        (negative.bincount(3), "-1"),
        // Merged with the first index, this would name the next row.
        (x.index([&zero, &high]), "3"),
        (x.index([&low]), "-4"),
        (x.index_put([&zero, &high], 1.0), "3"),
        (x.index_put_with([&negative, &low], 1.0, IndexPut::new().accumulate(true)), "-4"),
    ];
    for (y, index) in mistakes {
        let error = y.eval().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::IndexOutOfRange);
        assert!(error.to_string().contains(&format!("index {index} ")), "{error}");
    }
}

#[test]
fn bad_offsets_are_an_error() {
    let device = Device::cpu();
    let (rows, weights) = (Tensor::ones(&device, [4, 2]), Tensor::ones(&device, [2, 2, 2]));
    for offsets in [[3, 2], [-1, 4], [2, 5]] {
        let y = rows.grouped_mm(&weights, &integers(&device, &offsets, [2]));
        let [gradient] = grad(&y.sum(..), [&weights]).unwrap();
        for result in [y, gradient] {
            assert_eq!(result.eval().unwrap_err().kind(), ErrorKind::ConditionFailed);
        }
    }
}

#[test]
fn messages_name_the_operator_and_the_shapes() {
    let device = Device::cpu();
    let x = Tensor::ones(&device, [2, 3]);
    let [two, three] = [2, 3].map(|length| Tensor::arange(&device, 0..length));
    assert_panics("sort: shape [2, 3] has no axis 2", || x.sort(2));
    assert_panics("topk: axis 1 of [2, 3] has no 4 elements", || x.topk(4, -1));
    assert_panics("argsort: axis 0 of [1073741824] is longer", || {
        Tensor::ones(&device, [1 << 30]).argsort(0)
    });
    assert_panics("index_add: source [2, 3] does not fit index [3] along axis 0 of [2, 3]", || {
        x.index_add(0, &three, &x)
    });
    assert_panics("index_copy: the source must be f32, but is i32[2]", || {
        x.index_copy(0, &two, &two)
    });
    assert_panics("scatter: source [1, 3] does not cover index [2, 1]", || {
        x.scatter(1, &two.unsqueeze(1), x.narrow(0, 0, 1))
    });
    assert_panics("index: shapes [2] and [3] do not broadcast", || x.index([&two, &three]));
    assert_panics("index: shape [2, 3] has no axis 2", || x.index([&two, &two, &two]));
    assert_panics("index: there is no index for [2, 3]", || x.index([None]));
    assert_panics("index: the index must be i32, but is bool[2]", || x.index([&two.eq(0)]));
    assert_panics("index_put: values [2, 3] do not broadcast to [2]", || {
        x.index_put([&two, &two], &x)
    });
    assert_panics("index_put: mask [3] does not fit [2, 3] from axis 0", || {
        x.index_put([&three.eq(0)], 0.0)
    });
    assert_panics("bincount: weights [2, 3] do not fit [2]", || two.bincount_with(2, &x));
    assert_panics("embedding: table [2, 3] has no row 2", || {
        x.embedding_with(&two, Lookup::new().padding_idx(2))
    });
    assert_panics("grouped_mm: rows [2, 3], weights [1, 2, 3] and offsets [2] are not", || {
        x.grouped_mm(x.unsqueeze(0), &two)
    });
    assert_panics("repeat: [2] has no count for each axis of [2, 3]", || x.repeat([2]));
}

#[test]
fn a_running_log_sum_passes_over_infinities() {
    for device in devices() {
        let x = floats(&device, &[-INF, -INF, 1e4, -INF, 1e4], [5]);
        let y = x.logcumsumexp(0);
        assert_close(&values(&y), &[-INF, -INF, 1e4, 1e4, 1e4 + 2f32.ln()], 1e-7);
        let [gradient] = grad(&y.sum(0), [&x]).unwrap();
        assert_close(&values(&gradient), &[0.0, 0.0, 2.5, 0.0, 0.5], 1e-5);
        let y = values(&floats(&device, &[0.0, INF, INF, NAN, -INF], [5]).logcumsumexp(0));
        assert!(y[..3] == [0.0, INF, INF] && y[3].is_nan() && y[4].is_nan(), "{y:?}");
    }
}

#[test]
fn a_running_extreme_stays_at_nan() {
    let x = floats(&Device::cpu(), &[1.0, 1.0, NAN, 5.0, NAN, -5.0], [6]);
    for (_, positions) in [x.cummax(0), x.cummin(0)] {
        assert_eq!(whole(&positions), [0, 1, 2, 2, 4, 4]);
    }
}

#[test]
fn a_running_product_has_second_derivatives_at_zeros() {
    let x = floats(&Device::cpu(), &[0.0, 3.0, 0.0], [3]);
    let [first] = grad(&x.cumprod(0).sum(0), [&x]).unwrap();
    let [second] = grad(&first.select(0, 0), [&x]).unwrap();
    assert_eq!([values(&first), values(&second)], [[4.0, 0.0, 0.0], [0.0, 1.0, 3.0]]);
}

#[test]
fn a_long_scan_takes_linear_work_and_memory() {
    let device = with_budget(DeviceKind::Cpu, 1 << 40);
    let [x] = stored(&device, [&[1_000_000]]);
    for y in [x.cumprod(0), x.logcumsumexp(0)] {
        let [gradient] = grad(&y.square().sum(0), [&x]).unwrap();
        let plan = device.plan([&gradient]).unwrap();
        assert!(plan.peak_bytes() <= 32 * MIB && plan.flops() <= 300_000_000, "{plan}");
    }
}

#[test]
fn a_grouped_product_does_one_products_work_and_gathers_its_weights_in_pieces() {
    let (rows, groups, size) = (1024, 4, 2048);
    for &kind in kinds() {
        let device = with_budget(kind, 1 << 40);
        let [x, weights] = stored(&device, [&[rows, size], &[groups, size, size]]);
        let y = x.grouped_mm(&weights, &Tensor::from_fn(&device, [groups], |_| 0));
        let plan = device.plan(&grad(&y.square().sum(..), [&x, &weights]).unwrap()).unwrap();
        let products = 3 * 2 * (rows * size * size) as u64;
        assert!(plan.flops() <= products * 13 / 10, "{kind}: {plan}");
        // The inputs and their gradients take 144 MiB. Gathered whole, the weights would take 256 more.
        assert!(plan.peak_bytes() <= (144 + 208) * MIB, "{kind}: {plan}");
    }
}

#[test]
fn a_grouped_product_follows_autocast() {
    let device = Device::cpu();
    let (x, weights) =
        (floats(&device, &[1.0, 2.0], [2, 1]), floats(&device, &[3.0, 5.0], [2, 1, 1]));
    let y = autocast(DType::BF16, || x.grouped_mm(&weights, &integers(&device, &[1, 2], [2])));
    let [gradient] = grad(&y.sum(..), [&weights]).unwrap();
    assert_eq!((y.dtype(), values(&y.cast(DType::F32))), (DType::BF16, vec![3.0, 10.0]));
    assert_eq!(values(&gradient), [1.0, 2.0]);
}

const ACTIVE: usize = 2;

/// The tokens, the router, and the experts' two layers.
fn mixture_inputs(device: &Device, [tokens, experts, width, hidden]: [usize; 4]) -> [Tensor; 4] {
    let shapes = [
        &[tokens, width][..],
        &[width, experts],
        &[experts, width, hidden],
        &[experts, hidden, width],
    ];
    shapes.map(|shape| {
        let seed = shape.iter().fold(0, |seed, &length| 31 * seed + length as u64);
        let mixed = move |n: usize| Random(seed + (n as u64).pow(2)).floats(2)[1] / 4.0;
        Tensor::from_fn(device, shape, mixed)
    })
}

fn mixture([x, router, up, down]: &[Tensor; 4]) -> Tensor {
    let (gates, experts) = x.matmul(router).softmax(-1).topk(ACTIVE, -1);
    let (experts, order) = experts.flatten(0, 1).sort(0);
    let offsets = experts.bincount(up.size(0)).cumsum(0);
    let tokens = Tensor::arange(x.device(), 0..x.size(0) as i32).repeat_interleave(ACTIVE, 0);
    let tokens = tokens.index_select(0, &order);
    let y = x.index_select(0, &tokens).grouped_mm(up, &offsets).silu().grouped_mm(down, &offsets);
    x.index_add(0, &tokens, &(y * gates.flatten(0, 1).index_select(0, &order).unsqueeze(1)))
}

/// The same layer, with every token through every expert.
fn dense_mixture([x, router, up, down]: &[Tensor; 4]) -> Tensor {
    let scores = x.matmul(router).softmax(-1);
    let is_active = scores.unsqueeze(1).gt(scores.unsqueeze(2)).sum(2).lt(ACTIVE as i32);
    let gates = is_active.where_cond(&scores, 0.0).t().unsqueeze(2);
    x + (x.matmul(up).silu().matmul(down) * gates).sum(0)
}

fn gradients(inputs: &[Tensor; 4], layer: fn(&[Tensor; 4]) -> Tensor) -> [Tensor; 4] {
    grad(&layer(inputs).square().sum(..), inputs.each_ref()).unwrap()
}

fn mixture_plan(device: &Device, sizes: [usize; 4]) -> Plan {
    device.plan(&gradients(&mixture_inputs(device, sizes), mixture)).unwrap()
}

#[test]
fn a_mixture_of_experts_in_a_tight_budget_has_the_dense_gradients() {
    let sizes = [96, 4, 16, 64];
    let plain = Device::cpu();
    let want =
        plain.eval(gradients(&mixture_inputs(&plain, sizes), dense_mixture).each_ref()).unwrap();
    for &kind in kinds() {
        let roomy = on(kind).open().unwrap();
        let room = mixture_plan(&roomy, sizes).peak_bytes() - roomy.plan([]).unwrap().peak_bytes();
        let device = offloading(kind, Offload::None, room * 2 / 3);
        let got =
            device.eval(gradients(&mixture_inputs(&device, sizes), mixture).each_ref()).unwrap();
        for (got, want) in got.iter().zip(&want) {
            assert_close(&values(got), &values(want), 1e-4);
        }
    }
}

#[test]
fn a_mixture_of_experts_trades_a_little_work_for_memory() {
    let sizes @ [tokens, _, width, hidden] = [8192, 16, 256, 1024];
    let products = (2 * 3 * 2 * ACTIVE * tokens * width * hidden) as u64;
    // The inputs and their gradients take 80 MiB, and each hidden tensor would take 64.
    for (budget, most_percent) in [(1024, 120), (256, 140), (208, 220)] {
        let plan = mixture_plan(&with_budget(DeviceKind::Cpu, budget * MIB), sizes);
        assert!(plan.flops() <= products * most_percent / 100, "{plan}");
    }
}
