//! Loops: many slices of one tensor, `scan`, recurrent layers and the CTC loss.

mod ctc;
mod layers;
mod slices;

use std::panic::{AssertUnwindSafe, catch_unwind};

use tightrope::nn::{Lstm, RecurrentConfig};
use tightrope::{
    Ctc, Device, DeviceKind, Offload, Plan, Recurrence, Result, Scan, Step, Tensor, checkpoint,
    grad, scan,
};

use crate::support::*;

fn wave(device: &Device, shape: impl AsRef<[usize]>, phase: f32) -> Tensor {
    Tensor::from_fn(device, shape, move |at| (at as f32 * 0.73 + phase).sin())
}

fn run(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    tensors.iter().fold(Step::new(tensors[0].device()), Step::output).run()
}

/// The values of several tensors from one step, in a row.
#[track_caller]
fn results(tensors: &[Tensor]) -> Vec<f32> {
    run(tensors).unwrap().iter().flat_map(values).collect()
}

fn with_gradients(loss: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    [loss.grad(inputs.iter().copied()).unwrap(), vec![loss.clone()]].concat()
}

fn plan(tensors: &[Tensor]) -> Plan {
    tensors[0].device().plan(tensors).unwrap()
}

/// Time is predicted from the bytes that are moved as well.
#[track_caller]
fn assert_near_linear(name: &str, step: impl Fn(usize) -> Vec<Tensor>) {
    let cost = |length| {
        let plan = plan(&step(length));
        [plan.flops() as f64, plan.launches() as f64, plan.predicted_seconds()]
    };
    let (short, long) = (cost(64), cost(256));
    assert!((0..3).all(|n| long[n] < 6.0 * short[n]), "{name}: from {short:?} to {long:?}");
}

#[test]
fn a_scan_carries_its_state_along_any_axis_in_either_direction() {
    for device in devices() {
        let x = Tensor::arange(&device, 0..38).reshape([2, 19]);
        let start = [Tensor::full(&device, [2], 0), Tensor::scalar(&device, 0)];
        let options = Scan::new().axis(-1).reverse(true);
        let ([sum, count], outputs) = scan(start, [x.clone(), -&x], options, |[sum, n], [a, b]| {
            let sum = sum + a - b;
            ([sum.clone(), &n + 1], vec![sum, n])
        });
        let all = device.eval([&sum, &count, &outputs[0], &outputs[1]]).unwrap();
        let [sum, count, sums, counts] = [0, 1, 2, 3].map(|n| all[n].to_vec::<i32>().unwrap());
        let from = |at: i32| 2 * (at..at / 19 * 19 + 19).sum::<i32>();
        assert_eq!((sum, count), (vec![from(0), from(19)], vec![19]));
        assert_eq!(sums, Vec::from_iter((0..38).map(from)));
        assert_eq!(counts, Vec::from_iter((0..19).rev()));
    }
}

#[test]
fn a_scan_may_have_no_steps_no_inputs_or_no_outputs() {
    let device = Device::cpu();
    let start = floats(&device, &[1.0, 2.0], [2]);
    for length in [0, 1] {
        let x = Tensor::ones(&device, [2, length]);
        let (last, all) = scan(start.clone(), x, Scan::new().axis(1), |s, x| (&s + x, s));
        assert_eq!(values(&last), [1.0 + length as f32, 2.0 + length as f32]);
        assert_eq!((all.shape(), values(&all)), (&[2, length][..], [1.0, 2.0].repeat(length)));
        assert_eq!(values(&grad(&last.sum(0), [&start]).unwrap()[0]), [1.0, 1.0]);
    }
    let (last, []) = scan(start, [], Scan::new().length(3), |s, []| (s * 2.0, []));
    assert_eq!(values(&last), [8.0, 16.0]);
}

#[test]
fn a_scan_has_higher_derivatives() {
    // The last state is the product of the inputs, times w¹².
    let device = Device::cpu();
    let (x, w) = (Tensor::ones(&device, [12]), Tensor::eye(&device, 4));
    let (_, all) = scan(Tensor::ones(&device, [1, 4]), x.clone(), Scan::new(), |s, x| {
        let s = s.matmul(&w) * x;
        (s.clone(), s)
    });
    let (mut by_w, mut by_x) = (all.select(0, -1).sum(..), all.select(0, -1).sum(..));
    for (order, expected) in [12.0, 12.0 * 11.0, 12.0 * 11.0 * 10.0].into_iter().enumerate() {
        by_w = (&grad(&by_w, [&w]).unwrap()[0] * Tensor::eye(&device, 4)).sum(..);
        by_x = grad(&by_x, [&x]).unwrap()[0].sum(..);
        assert_eq!(results(&[by_w.clone(), by_x.clone()]), [4.0 * expected; 2], "order {order}");
    }
}

#[test]
fn each_step_draws_its_own_random_numbers() {
    let x = Tensor::ones(&Device::cpu(), [10, 64]);
    let ([], kept) = scan([], x.clone(), Scan::new(), |[], x| ([], x.dropout(0.5)));
    let masks = values(&kept);
    assert!(masks.chunks(64).skip(1).all(|mask| mask != &masks[..64]));
    assert_eq!(values(&grad(&kept.sum(..), [&x]).unwrap()[0]), masks);
}

/// A recurrence whose states are much larger than its inputs: the loss, and its gradients.
fn long_scan(device: &Device, length: usize) -> Vec<Tensor> {
    let (x, w) = (wave(device, [length, 64, 1], 0.0), wave(device, [16, 16], 1.0));
    let (_, losses) = scan(Tensor::zeros(device, [64, 16]), x, Scan::new(), |h, x| {
        let h = (h.matmul(&w) * 0.1 + x).tanh();
        (h.clone(), h.square().mean(..))
    });
    with_gradients(&losses.sum(0), &[&w])
}

#[test]
fn a_long_scan_fits_a_tight_budget_for_about_one_more_forward_pass() {
    let plain = long_scan(&on(DeviceKind::Cpu).open().unwrap(), 256);
    let (whole, forward) = (plan(&plain), plan(&plain[1..]));
    for &kind in kinds() {
        let device = offloading(kind, Offload::None, whole.peak_bytes() / 4);
        let step = long_scan(&device, 256);
        let tight = plan(&step);
        assert!(
            (1..forward.flops() * 5 / 4).contains(&tight.recomputed_flops()),
            "{kind}: {tight}"
        );
        let (got, peak) = device.measure(|| run(&step).unwrap());
        assert_eq!(peak.bytes, tight.peak_bytes());
        assert_close(&results(&got), &results(&plain), 1e-4);
    }
}

#[test]
fn planning_a_scan_costs_what_its_length_does() {
    let effort = |length: usize, share: u64| {
        let whole = plan(&long_scan(&Device::cpu(), length)).peak_bytes();
        let device = with_budget(DeviceKind::Cpu, whole / share);
        plan(&long_scan(&device, length));
        device.counters().planning_effort
    };
    for share in [1, 3] {
        let (short, long) = (effort(128, share), effort(512, share));
        assert!(long < 8 * short, "from {short} to {long}");
    }
}

#[test]
fn a_checkpoint_around_a_scan_drops_its_states() {
    let device = Device::cpu();
    let w = wave(&device, [64, 64], 0.0);
    let run = |h: &Tensor| {
        scan(h.clone(), [], Scan::new().length(16), |h, []| (h.matmul(&w).tanh(), [])).0
    };
    let peak = |run: &dyn Fn(&Tensor) -> Tensor| {
        let last = (0..8).fold(wave(&device, [256, 64], 1.0), |h, _| run(&h));
        plan(&with_gradients(&last.sum(..), &[&w])).peak_bytes()
    };
    assert!(2 * peak(&|h| checkpoint(|| run(h))) < peak(&run));
}

type Pair = [Tensor; 2];

/// `h = a h + b` for one step and then another, as one such step.
fn compose([a, b]: &Pair, [later_a, later_b]: &Pair) -> Pair {
    [a * later_a, b * later_a + later_b]
}

fn hillis_steele(mut pair: Pair, by_cat: bool) -> Pair {
    let length = pair[0].size(1);
    for shift in (0..length.next_power_of_two().ilog2()).map(|level| 1 << level) {
        let [a, b] = &pair;
        pair = if by_cat {
            let part = |start: usize| [a, b].map(|x| x.narrow(1, start, length - shift));
            let tail = compose(&part(0), &part(shift));
            [0, 1].map(|n| Tensor::cat([&pair[n].narrow(1, 0, shift), &tail[n]], 1))
        } else {
            let earlier = [a.pad_with(1, shift, 0, 1.0), b.pad(1, shift, 0)];
            compose(&earlier.map(|x| x.narrow(1, 0, length)), &pair)
        };
    }
    pair
}

/// For a length that is a power of two.
fn blelloch(pair: Pair) -> Pair {
    if pair[0].size(1) == 1 {
        return pair;
    }
    let [even, odd] = [0, 1].map(|first| pair.each_ref().map(|x| x.slice_step(1, first.., 2)));
    let odd = blelloch(compose(&even, &odd));
    let rest = compose(
        &odd.each_ref().map(|x| x.slice(1, ..-1)),
        &even.each_ref().map(|x| x.slice(1, 1..)),
    );
    [0, 1].map(|n| {
        let even = Tensor::cat([&even[n].slice(1, ..1), &rest[n]], 1);
        Tensor::stack([&even, &odd[n]], 2).flatten(1, 2)
    })
}

#[test]
fn log_depth_scans_take_work_in_proportion_to_their_depth() {
    let device = Device::cpu();
    let step = |length: usize, width: usize, states: &dyn Fn(Pair) -> Tensor| {
        let [a, b] = [0.0, 1.0].map(|phase| wave(&device, [2, length, width], phase));
        with_gradients(&states([a.clone(), b.clone()]).square().sum(..), &[&a, &b])
    };
    let expected = results(&step(32, 3, &|pair| {
        let start = Tensor::zeros(&device, [2, 3]);
        scan(start, pair, Scan::new().axis(1), |h, [a, b]| (&a * &h + &b, a * h + b)).1
    }));
    let scans: [fn(Pair) -> Pair; 3] =
        [|pair| hillis_steele(pair, false), |pair| hillis_steele(pair, true), blelloch];
    for prefixes in scans {
        let states = |pair| prefixes(pair)[1].clone();
        assert_close(&results(&step(32, 3, &states)), &expected, 1e-4);
        for levels in [6, 9, 12] {
            let plan = plan(&step(1 << levels, 64, &states));
            let each = plan.flops() / (2 * 64 * levels) / (1 << levels);
            assert!(each < 40 && plan.launches() < 12 * levels as usize, "{each}: {plan}");
        }
    }
}

#[test]
fn mistakes_name_the_operator_and_the_shapes() {
    let device = Device::cpu();
    let zeros = |shape: &[usize]| Tensor::zeros(&device, shape);
    let (x, one) = (zeros(&[2, 5, 3]), integers(&device, &[1], [1]));
    let mistakes: [(&str, &dyn Fn() -> Tensor); 6] = [
        ("scan: input [5] does not have 2 steps on axis 0", &|| {
            scan(x.clone(), [x.clone(), zeros(&[5])], Scan::new(), |s, _| (s, [])).0
        }),
        ("scan: a step changes the state", &|| {
            scan(zeros(&[3]), x.clone(), Scan::new(), |s, x| (s + x, [])).0
        }),
        ("scan: outputs of shape [] cannot be stacked along axis 1", &|| {
            scan([], x.clone(), Scan::new().axis(1), |[], x| ([], x.sum(..))).1
        }),
        ("gru: for input [2, 5, 3] the weight_ih must be [12, 3], not [12, 4]", &|| {
            x.gru(zeros(&[12, 4]), zeros(&[12, 4]), &zeros(&[2, 4]), Recurrence::new()).0
        }),
        ("Lstm: for input [2, 5, 3] the state must be floats [1, 2, 4]", &|| {
            let lstm = Lstm::new(&device, 3, 4, RecurrentConfig::new());
            lstm.forward_with(&x, Some([&x, &x]), None).0
        }),
        ("ctc_loss: the input lengths must be [5], not [1]", &|| {
            x.ctc_loss(&one, &one, &one, Ctc::new())
        }),
    ];
    for (expected, mistake) in mistakes {
        let panic = catch_unwind(AssertUnwindSafe(mistake)).unwrap_err();
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(message.starts_with(expected), "{message}");
    }
}
