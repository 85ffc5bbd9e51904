//! Operators at the edges of their range, and those that the conformance cases do not have.

use tightrope::{Attention, CrossEntropy, DType, Device, Pool, Tensor, grad};

use crate::random_program::Random;
use crate::support::*;

const INF: f32 = f32::INFINITY;

fn gradient(loss: &Tensor, input: &Tensor) -> Vec<f32> {
    values(&grad(&loss.sum(..), [input]).unwrap()[0])
}

#[test]
fn infinities_and_nan_compile_and_read_back() {
    for device in devices() {
        assert_eq!(values(&Tensor::full(&device, [2], -INF)), [-INF; 2]);
        assert!(values(&Tensor::full(&device, [1], f32::NAN))[0].is_nan());
        let x = floats(&device, &[f32::NAN, 1.0, INF], [3]);
        let tests =
            Tensor::stack(&[x.isnan(), x.isinf(), x.isfinite(), x.ne(&x)], 0).cast(DType::I32);
        assert_eq!(tests.to_vec::<i32>().unwrap(), [1, 0, 0, 0, 0, 1, 0, 1, 0, 1, 0, 0]);
        assert!(
            [x.max(0), x.min(0), x.relu(), x.clamp(0.0, 1.0)].iter().all(|y| values(y)[0].is_nan())
        );
        assert_eq!(x.flip(0).argmax(0).item::<i32>().unwrap(), 2);

        // A fused multiply-add would leave a remainder that overflows.
        assert_eq!(values(&(floats(&device, &[-1e12, -1e12], [2]) * 0.3).softmax(0)), [0.5; 2]);
        let masked = floats(&device, &[0.0, -INF, -INF, -INF], [2, 2]);
        assert_eq!(values(&masked.softmax(1))[..2], [1.0, 0.0]);
        assert_eq!(values(&masked.logsumexp(1)), [0.0, -INF]);
        assert_close(
            &values(&floats(&device, &[1e9, 1e9], [2]).log_softmax(0)),
            &[-2f32.ln(); 2],
            1e-6,
        );
    }
}

#[test]
fn saturating_functions_do_not_overflow() {
    for device in devices() {
        assert_eq!(values(&floats(&device, &[44.0, 100.0, -100.0], [3]).tanh()), [1.0, 1.0, -1.0]);
        let x = floats(&device, &[-14.0, 14.0], [2]);
        for y in [x.gelu_tanh(), x.gelu(), (&x * 10.0).silu() / 10.0, (&x * 10.0).softplus() / 10.0]
        {
            assert_close(&values(&y), &[0.0, 14.0], 1e-7);
            assert_close(&gradient(&y, &x), &[0.0, 1.0], 1e-7);
        }
    }
}

#[test]
fn gradients_at_the_edges_are_pytorchs() {
    let device = Device::cpu();
    let (ones, zero) = (floats(&device, &[1.0; 3], [3]), floats(&device, &[0.0], [1]));
    assert_eq!(gradient(&ones.std(0, 1.0), &ones), [0.0; 3]);
    assert_eq!(gradient(&grad(&zero.softplus(), [&zero]).unwrap()[0], &zero), [0.25]);
    let huber = zero.huber_loss(&zero.detach(), 1.0);
    assert_eq!(gradient(&grad(&huber, [&zero]).unwrap()[0], &zero), [1.0]);
    for same in [zero.reshape([1]), zero.expand([1]), zero.pad(0, 0, 0), zero.sum_keepdim(0)] {
        assert_eq!(gradient(&(&same * 2.0 + &zero), &same), [2.0]);
    }
    assert_eq!(Tensor::scalar(&device, 16_777_217).ceil().item::<i32>().unwrap(), 16_777_217);
}

#[test]
fn a_fully_masked_attention_row_is_zero_both_ways() {
    for device in devices() {
        let [q, k, v] = [(); 3].map(|()| Tensor::randn(&device, [2, 2]).eval().unwrap());
        let keep = Tensor::from_vec(&device, vec![false, false, true, true], [2, 2]);
        for mask in [keep.where_cond(0.0, -INF), keep] {
            let y = q.attention(&k, &v, Attention::new().mask(&mask));
            assert_eq!(values(&y)[..2], [0.0; 2]);
            let first_row = y.select(0, 0);
            assert_eq!([&q, &k, &v].map(|input| gradient(&first_row, input)), [[0.0; 4]; 3]);
        }
    }
}

#[test]
fn ignored_targets_do_not_count() {
    for device in devices() {
        let logits = floats(&device, &[0.0; 4], [2, 2]);
        let loss = logits.cross_entropy(&integers(&device, &[0, -100], [2]));
        assert_close(&values(&loss), &[2f32.ln()], 1e-6);
        assert_close(&gradient(&loss, &logits), &[-0.5, 0.5, 0.0, 0.0], 1e-7);
        let none = logits.cross_entropy_with(
            &integers(&device, &[7, 7], [2]),
            CrossEntropy::new().ignore_index(7),
        );
        assert_eq!((values(&none), gradient(&none, &logits)), (vec![0.0], vec![0.0; 4]));
    }
}

/// Every differentiable operator outside the conformance cases and the random programs, and the
/// fast paths, on a transposed input with an uneven upstream gradient.
#[test]
fn every_operator_has_the_right_gradient() {
    let operators: &[fn(&Tensor) -> Tensor] = &[
        |x| x.softplus(),
        |x| (x + 3.0).reciprocal(),
        |x| x.clamp(-0.7, 0.8),
        |x| x.floor() + x.ceil() + x.sign() * x,
        |x| x.std(0, 1.0),
        |x| x.pad_with(0, 1, 2, 5.0),
        |x| Tensor::stack(&x.split(2, 0), 1),
        |x| x.chunk::<3>(1).into_iter().reduce(|a, b| a * b).unwrap(),
        |x| x.select(1, -1),
        |x| x.masked_fill(&x.gt(0.0), 1.0),
        |x| x.mse_loss(&x.flip(0)),
        |x| x.softmax(0),
        |x| x.max_pool1d(Pool::new(2)),
        |x| x.unsqueeze(0).avg_pool3d(Pool::new([1, 3, 2]).stride([1, 2, 1])),
        |x| x.unsqueeze(0).max_pool3d(Pool::new([1, 2, 2])),
        |x| Tensor::einsum("ij,kj,kl->il", [x, x, x]),
        |x| {
            x.device().set_seed(1);
            x.attention(x, x, Attention::new().scale(0.7).dropout(0.4))
        },
    ];
    let device = Device::cpu();
    let (data, direction) = (Random(3).floats(12), Random(4).floats(12));
    for (number, operator) in operators.iter().enumerate() {
        let at = |shift: f32| {
            let x = Tensor::from_vec(
                &device,
                data.iter().zip(&direction).map(|(x, d)| x + shift * d).collect(),
                [3, 4],
            );
            let y = operator(&x.t());
            ((&y * floats(&device, &Random(5).floats(y.numel()), y.shape())).sum(..), x)
        };
        let (loss, x) = at(0.0);
        let exact: f32 = gradient(&loss, &x).iter().zip(&direction).map(|(g, d)| g * d).sum();
        let numeric = (values(&at(1e-3).0)[0] - values(&at(-1e-3).0)[0]) / 2e-3;
        assert!(
            (exact - numeric).abs() < 2e-3 && exact != 0.0,
            "operator {number}: {exact} and {numeric}"
        );
    }
}

#[test]
fn long_sums_keep_their_precision_in_every_arrangement() {
    for device in kinds().iter().map(|&kind| on(kind).open().unwrap()) {
        // The length is prime, so the staged sum has a ragged last part.
        let x = Tensor::from_fn(&device, [3, 400_009], |at| 0.1 + (at / 400_009) as f32);
        let rows = [0.1, 1.1, 2.1];
        assert_close(&values(&x.mean(1)), &rows, 2e-6);
        assert_close(&values(&x.t().eval().unwrap().mean(0)), &rows, 2e-6);
        assert_close(&values(&x.mean(..)), &[1.1], 2e-6);
        assert_eq!(values(&(-&x).max(1)), rows.map(|row| -row));
        assert_eq!(x.gt(1.0).sum(..).item::<i32>().unwrap(), 800_018);
    }
}

#[test]
fn a_product_that_sums_its_batch_equals_the_plain_one() {
    for device in kinds().iter().map(|&kind| on(kind).open().unwrap()) {
        let [a, b] = [[3, 2, 70, 64], [3, 2, 64, 66]]
            .map(|shape| Tensor::randn(&device, shape).eval().unwrap());
        for axes in [vec![0], vec![1], vec![0, 1]] {
            let summed = a.matmul(&b).sum(&axes);
            assert_eq!(device.plan([&summed]).unwrap().flops(), 2 * 6 * 70 * 64 * 66);
            assert_close(&values(&summed), &values(&a.matmul(&b).eval().unwrap().sum(&axes)), 1e-5);
        }
    }
}

#[test]
fn constructors_casts_and_logic_give_what_they_say() {
    for device in devices() {
        let ints = |tensor: Tensor| tensor.cast(DType::I32).to_vec::<i32>().unwrap();
        let range = Tensor::arange(&device, -2..3);
        assert_eq!(ints(&range * 3 - range.abs()), [-8, -4, 0, 2, 4]);
        assert_eq!(values(&(&range / 2)), [-1.0, -0.5, 0.0, 0.5, 1.0]);
        assert_eq!(values(&Tensor::linspace(&device, 1.0, 2.0, 3)), [1.0, 1.5, 2.0]);
        assert_eq!(values(&Tensor::eye(&device, 2)), [1.0, 0.0, 0.0, 1.0]);
        assert_eq!(ints(integers(&device, &[2, 0], [2]).one_hot(3)), [0, 0, 1, 1, 0, 0]);
        let reals = floats(&device, &[-1.9, 2.9, f32::NAN, 1e20, -1e20], [5]);
        assert_eq!(ints(reals), [-1, 2, 0, i32::MAX, i32::MIN]);
        assert_eq!(ints(Tensor::full(&device, [1], i32::MAX) + 1), [i32::MIN]);

        let (a, b) = (range.ge(0), range.abs().eq(1));
        assert_eq!(
            ints(Tensor::cat(&[&a & &b, &a | &b, &a ^ &b, !&a], 0)),
            [0, 0, 0, 1, 0, 0, 1, 1, 1, 1, 0, 1, 1, 0, 1, 1, 1, 0, 0, 0]
        );
        assert_eq!(
            ints(Tensor::stack(
                &[a.any(0), a.all(0), a.slice(0, 2..).all(0), a.slice(0, ..0).any(0)],
                0
            )),
            [1, 0, 1, 0]
        );
        assert_eq!(
            [ints(range.slice(0, -3..=-2)), ints(range.slice_step(0, 1..99, 2))],
            [[0, 1], [-1, 1]]
        );
        assert_eq!(
            [ints(range.cumsum(0)), ints(range.clamp(-1, 1))],
            [[-2, -3, -3, -2, 0], [-1, -1, 0, 1, 1]]
        );
        assert_eq!(ints(range.abs().argmin(0)), [2]);
    }
}

#[test]
fn linspace_has_exact_ends() {
    let device = Device::cpu();
    for count in [2, 42, 48, 1000] {
        let points = values(&Tensor::linspace(&device, 0.3, 0.0, count));
        assert_eq!([points[0], points[count - 1]], [0.3, 0.0], "{count}");
        assert!(points.is_sorted_by(|a, b| a > b), "{count}");
    }
    let few = [0, 1].map(|count| values(&Tensor::linspace(&device, 2.0, 5.0, count)));
    assert_eq!(few, [vec![], vec![2.0]]);
}

#[test]
fn integers_scalars_and_empty_axes_are_no_exceptions() {
    let device = Device::cpu();
    let large = integers(&device, &[-(1 << 24) - 1, -(1 << 24) - 3], [2]);
    let pooled = large.max_pool1d(Pool::new(2).padding(1));
    assert_eq!(pooled.to_vec::<i32>().unwrap(), large.to_vec::<i32>().unwrap());
    assert_close(&values(&large.rms_norm(0, 0.0)), &[-1.0, -1.0], 1e-6);

    let half = Tensor::scalar(&device, 0.5);
    assert_close(&values(&half.kl_div(&half)), &[-0.596_573_6], 1e-6);
    let empty = Tensor::zeros(&device, [0, 3]);
    assert_eq!(Tensor::cat(&empty.split(2, 0), 0).shape(), [0, 3]);
    assert_eq!(empty.slice(1, 1..usize::MAX).shape(), [0, 2]);
}

#[test]
fn random_tensors_depend_on_the_seed_alone() {
    let draw = |device: &Device, seed: u64| {
        device.set_seed(seed);
        [Tensor::rand(device, [40, 25]), Tensor::rand(device, [40, 25]).t()].map(|x| values(&x))
    };
    let expected = draw(&Device::cpu(), 9);
    assert_ne!(expected, draw(&Device::cpu(), 10));
    for device in devices() {
        assert_eq!(draw(&device, 9), expected);
    }
}

#[test]
fn random_tensors_have_their_distributions() {
    let (device, count) = (Device::cpu(), 1 << 18);
    let near = |x: Tensor, expected: f32| {
        assert!((values(&x.mean(..))[0] - expected).abs() < 0.01, "{}", x.mean(..).show().unwrap())
    };
    let [a, b] = [(); 2].map(|()| Tensor::randn(&device, [count]));
    near(a.clone(), 0.0);
    near(a.square(), 1.0);
    near(a.abs().lt(1.0), 0.6827);
    near(&a * &b, 0.0);
    near(a.slice(0, 1..) * a.slice(0, ..-1), 0.0);
    let dice = Tensor::randint(&device, 1..7, [count]);
    (0..=7).for_each(|face| {
        near(dice.eq(face), if (1..=6).contains(&face) { 1.0 / 6.0 } else { 0.0 })
    });
    let dropped = Tensor::ones(&device, [count]).dropout(0.25);
    near(dropped.eq(0.0), 0.25);
    near(dropped, 1.0);
}

#[test]
fn dropout_has_one_mask_in_both_passes() {
    for device in devices() {
        let ones = Tensor::from_fn(&device, [64, 64], |_| 1.0);
        let y = ones.t().dropout(0.5);
        assert_eq!(gradient(&y, &ones), values(&y.t()));
    }
}

#[test]
fn printing_is_aligned_abridged_and_never_runs_anything() {
    let device = Device::cpu();
    let x = floats(&device, &[1.0, -2.5, 30.0, INF], [2, 1, 2]);
    assert_eq!(format!("{x:.1}"), "[[[ 1.0, -2.5]],\n\n [[30.0,  inf]]]");
    let doubled = x.select(0, 0) * 1e-9;
    assert_eq!(doubled.to_string(), "Tensor(f32[1, 2] on cpu, not evaluated)");
    assert_eq!(device.counters().plans, 0);
    assert_eq!(doubled.show().unwrap(), "[[ 1.0000e-9, -2.5000e-9]]");
    assert_eq!(doubled.to_string(), doubled.show().unwrap());

    let long = Tensor::arange(&device, 0..600_000).reshape([2, -1]).show().unwrap();
    assert_eq!(
        long,
        "[[     0,      1,      2, ..., 299997, 299998, 299999],\n [300000, 300001, 300002, ..., 599997, 599998, 599999]]"
    );
    assert_eq!(
        [Tensor::scalar(&device, true), Tensor::ones(&device, [0, 3])].map(|x| x.show().unwrap()),
        ["true", "[]"]
    );
}
