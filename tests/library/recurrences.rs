//! Loops: many slices of one tensor, `scan`, recurrent layers and the CTC loss.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tightrope::nn::{Gru, Linear, Lstm, Module, RecurrentConfig};
use tightrope::{
    Ctc, DType, Device, DeviceKind, ErrorKind, Offload, Plan, Recurrence, Reduction, Result, Scan,
    Step, Tensor, autocast, checkpoint, grad, scan,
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

type Slicing = fn(&Tensor) -> Vec<Tensor>;

/// Ways to take about as many slices of `[batch, length, 8]` as it is long.
const SLICINGS: [(&str, Slicing); 11] = [
    ("unbind", |x| x.unbind(1)),
    ("split", |x| x.split(2, 1)),
    ("shuffled, with gaps", |x| {
        (0..x.size(1) / 2).map(|t| x.select(1, t * 7 % x.size(1))).collect()
    }),
    ("overlapping", |x| (0..x.size(1) - 2).map(|t| x.narrow(1, t, 2 + t % 2)).collect()),
    ("repeated", |x| (0..x.size(1)).map(|t| x.select(1, [t / 2, 0][t % 2])).collect()),
    ("strided", |x| (1..x.size(1) / 2).map(|t| x.slice_step(1, t.., x.size(1) / 2 + 1)).collect()),
    ("then gates", |x| x.unbind(1).iter().flat_map(|step| step.chunk::<2>(1)).collect()),
    ("of gates", |x| (0..x.size(1)).map(|t| x.narrow(2, t % 2 * 4, 4).select(1, t)).collect()),
    ("of views", |x| {
        (0..x.size(1)).map(|t| x.transpose(0, 1).flatten(1, 2).select(0, t)).collect()
    }),
    ("of two axes", |x| [x.unbind(1), x.unbind(2)].concat()),
    ("peeled", |x| {
        let rests = std::iter::successors(Some(x.clone()), |rest| Some(rest.slice(1, 1..)));
        rests.take(x.size(1)).map(|rest| rest.select(1, 0)).collect()
    }),
];

#[test]
fn a_recurrence_over_slices_costs_what_its_length_does() {
    let device = Device::cpu();
    for (name, slicing) in SLICINGS {
        assert_near_linear(name, |length| {
            let x = wave(&device, [64, length, 8], 0.0);
            let step = |state: Tensor, slice: &Tensor| (state * 0.9 + slice.sin().sum(..)).tanh();
            with_gradients(&slicing(&x).iter().fold(Tensor::zeros(&device, []), step), &[&x])
        });
    }
    assert_near_linear("pointwise", |length| {
        let x = wave(&device, [2, length, 1024], 0.0);
        let step = |state: Tensor, slice: &Tensor| (state * 0.9 + slice).tanh();
        let last = x.unbind(1).iter().fold(Tensor::zeros(&device, [2, 1024]), step);
        with_gradients(&last.sum(..), &[&x])
    });
}

#[test]
fn each_slices_gradient_goes_back_to_its_place() {
    let (shape, cpu) = ([2, 20, 8], Device::cpu());
    let on_every_device = SLICINGS.into_iter().filter(|(name, _)| *name == "overlapping");
    let cases =
        devices().zip(on_every_device.cycle()).chain(SLICINGS.map(|way| (cpu.clone(), way)));
    for (device, (name, slicing)) in cases {
        println!("{name}");
        let (x, mut expected) = (wave(&device, shape, 0.0), vec![0.0; 320]);
        let positions = slicing(&Tensor::arange(&cpu, 0..320).reshape(shape));
        let mut terms = Vec::new();
        for (n, (slice, positions)) in slicing(&x).iter().zip(positions).enumerate() {
            let weights: Vec<f32> = (0..slice.numel()).map(|at| (1 + n + 3 * at) as f32).collect();
            for (at, weight) in positions.to_vec::<i32>().unwrap().into_iter().zip(&weights) {
                expected[at as usize] += weight;
            }
            terms.push((slice * floats(&device, &weights, slice.shape())).sum(..));
        }
        let [dx] = grad(&Tensor::stack(&terms, 0).sum(0), [&x]).unwrap();
        assert_eq!(values(&dx), expected);
    }
}

#[test]
fn one_of_many_equal_views_has_a_gradient_of_its_own() {
    let x = wave(&Device::cpu(), [1, 8], 0.0);
    let views: Vec<Tensor> = (0..8).map(|_| x.t()).collect();
    let slices: Vec<Tensor> = views.iter().zip(0..).map(|(view, t)| view.select(0, t)).collect();
    let loss = (Tensor::cat(&slices, 0) * Tensor::arange(x.device(), 1..9)).sum(0);
    let [dx, view, slice] = grad(&loss, [&x, &views[2], &slices[5]]).unwrap();
    assert_eq!(values(&dx), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    assert_eq!(values(&view), [0.0, 0.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(values(&slice), [6.0]);
    assert_eq!(results(&loss.grad(&slices).unwrap()), values(&dx));
}

#[test]
fn a_stack_and_its_gradient_cost_what_its_length_does() {
    let device = Device::cpu();
    for axis in [0, 1] {
        assert_near_linear("stack", |length| {
            let parts: Vec<Tensor> = (0..length).map(|_| wave(&device, [4, 1024], 0.0)).collect();
            let all = Tensor::stack(&parts, axis);
            [all.sin().sum(..).grad(&parts).unwrap(), vec![all]].concat()
        });
    }
    let numbers = Tensor::arange(&device, 0..600).reshape([2, 100, 3]);
    let again = Tensor::stack(&numbers.unbind(1), 1);
    assert_eq!(again.to_vec::<i32>().unwrap(), Vec::from_iter(0..600));
}

#[test]
fn a_weight_in_a_loop_gets_its_gradient_in_blocks() {
    type Product = fn(&Tensor, &Tensor) -> Tensor;
    let products: [Product; 3] =
        [|h, w| h.matmul(w), |h, w| h.matmul(w.t()), |h, w| w.matmul(h.t()).t()];
    let device = Device::cpu();
    for product in products {
        let last = |weights: &[Tensor]| {
            let step = |h: Tensor, w: &Tensor| (product(&h, w) * 0.2).tanh() + h * 0.5;
            weights.iter().fold(wave(&device, [2, 32], 1.0), step).square().sum(..)
        };
        let copies: Vec<Tensor> = (0..70).map(|_| wave(&device, [32, 32], 0.0)).collect();
        let apart = Tensor::stack(&last(&copies).grad(&copies).unwrap(), 0).sum(0);
        let shared = last(&vec![copies[0].clone(); 70]).grad(&copies[..1]).unwrap();
        assert_close(&results(&shared), &values(&apart), 1e-4);
    }

    // Forward and backward, a step takes two products and the weight a third.
    let (layer, x) =
        (Linear::new(&device, 1024, 1024).without_bias(), wave(&device, [1, 1024], 0.0));
    let last = (0..128).fold(x, |h, _| layer.forward(&h).tanh()).sum(..);
    let (forward, both) =
        (plan(&[last.clone()]), plan(&with_gradients(&last, &[&layer.weight.tensor()])));
    assert!(both.predicted_seconds() < 2.5 * forward.predicted_seconds(), "{both}");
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
    let (_, losses) = scan(Tensor::zeros(device, [64, 16]), x.clone(), Scan::new(), |h, x| {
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
            println!(
                "{levels} {each} {} {} {}",
                plan.launches(),
                plan.predicted_seconds(),
                plan.peak_bytes() / (512 << levels)
            );
            assert!(each < 1000 && plan.launches() < 100 * levels as usize, "{each}: {plan}");
        }
    }
}

#[test]
fn an_lstm_goes_on_from_its_state_and_plans_little_but_its_products() {
    let device = Device::cpu();
    let lstm = Lstm::new(&device, 3, 32, RecurrentConfig::new().num_layers(2));
    let params: Vec<Tensor> = lstm.params().iter().map(|param| param.tensor()).collect();
    let x = wave(&device, [4, 20, 3], 0.0);
    let (mut state, mut steps) = (lstm.forward(&x.narrow(1, 0, 0)).1, Vec::new());
    for step in x.split(1, 1) {
        let (y, next) = lstm.forward_with(&step, Some(state.each_ref()), None);
        steps.push(y);
        state = next;
    }
    let all = |y: Tensor| results(&with_gradients(&y.sin().sum(..), &Vec::from_iter(&params)));
    let expected = all(Tensor::cat(&steps, 1));
    assert_close(&all(lstm.forward(&x).0), &expected, 1e-4);
    assert_close(&all(autocast(DType::BF16, || lstm.forward(&x).0)), &expected, 0.05);

    let (lstm, x) =
        (Lstm::new(&device, 256, 256, RecurrentConfig::new()), wave(&device, [32, 128, 256], 0.0));
    let inputs: Vec<Tensor> =
        lstm.params().iter().map(|param| param.tensor()).chain([x.clone()]).collect();
    let step = plan(&lstm.forward(&x).0.square().sum(..).grad(&inputs).unwrap());
    let products = 6 * 2 * (32 * 128) * 256 * 1024;
    assert!(step.flops() < products / 8 * 9 && step.launches() < 9 * 128, "{step}");
}

#[test]
fn recurrent_layers_start_as_pytorchs_and_drop_out_between_layers() {
    let device = Device::cpu();
    let config = RecurrentConfig::new().dropout(0.5);
    let [one, two] = [1, 2].map(|count| Gru::new(&device, 3, 64, config.clone().num_layers(count)));
    for (name, param) in two.named_params() {
        let largest = param.tensor().abs().max(..).item::<f32>().unwrap();
        assert!((0.11..=0.125).contains(&largest), "{name}: {largest}");
    }
    let x = wave(&device, [2, 3, 3], 0.0);
    let is_steady = |gru: &Gru| values(&gru.forward(&x).0) == values(&gru.forward(&x).0);
    assert!(is_steady(&one) && !is_steady(&two));
    two.eval();
    assert!(is_steady(&two));
}

#[test]
fn padding_counts_for_nothing_and_lengths_are_checked() {
    let device = Device::cpu();
    let gru = Gru::new(&device, 3, 4, RecurrentConfig::new().bidirectional(true));
    let (x, weight) = (wave(&device, [1, 4, 3], 0.0), gru.params()[0].tensor());
    let all = |(y, h): (Tensor, Tensor)| with_gradients(&(y.sum(..) + h.sin().sum(..)), &[&weight]);
    let padded = |length: i32| {
        let lengths = integers(&device, &[length], [1]);
        all(gru.forward_with(&x.pad_with(1, 0, 2, f64::NAN), None, Some(&lengths)))
    };
    assert_close(&results(&padded(4)), &results(&all(gru.forward(&x))), 1e-5);
    for length in [-1, 7] {
        assert_eq!(run(&padded(length)).unwrap_err().kind(), ErrorKind::ConditionFailed);
    }
}

fn ctc(log_probs: &Tensor, targets: &[i32], lengths: [i32; 2]) -> Vec<Tensor> {
    let device = log_probs.device();
    let [frames, labels] = lengths.map(|length| Tensor::scalar(device, length));
    let (targets, sum) = (integers(device, targets, [targets.len()]), Reduction::Sum);
    with_gradients(
        &log_probs.ctc_loss(&targets, &frames, &labels, Ctc::new().reduction(sum)),
        &[log_probs],
    )
}

#[test]
fn ctc_has_finite_gradients_where_probabilities_are_zero() {
    let (never, half) = (f32::NEG_INFINITY, 0.5f32.ln());
    for device in devices() {
        // Only the path "1, blank" spells the label. The last frame is padding.
        let frames = [never, 0.0, never, half, never, half, f32::NAN, 0.0, 0.0];
        let log_probs = floats(&device, &frames, [3, 3]);
        let only_path = [0.0, -1.0, 0.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, -half];
        assert_close(&results(&ctc(&log_probs, &[1, -1], [2, 1])), &only_path, 1e-5);
        let impossible = results(&ctc(&log_probs, &[2, 1], [2, 2]));
        assert_eq!((&impossible[..9], impossible[9]), (&[0.0; 9][..], f32::INFINITY));
    }
}

#[test]
fn ctc_stays_exact_over_many_frames_and_checks_its_integers() {
    // Each path has a probability of 20⁻ⁿ, and n (n + 1) / 2 of them spell one label.
    let (device, n) = (Device::cpu(), 200.0f32);
    let log_probs = Tensor::from_fn(&device, [200, 20], |_| -20f32.ln());
    let got = results(&ctc(&log_probs, &[7], [200, 1]));
    assert_close(&got[4000..], &[n * 20f32.ln() - (n * (n + 1.0) / 2.0).ln()], 1e-5);
    let shares: Vec<f32> = got[..4000].chunks(20).map(|frame| frame[0] + frame[7]).collect();
    assert_close(&shares, &[-1.0; 200], 1e-4);

    let error = |targets: &[i32], lengths| {
        run(&ctc(&log_probs.slice(0, ..2), targets, lengths)).unwrap_err().kind()
    };
    assert_eq!(error(&[20], [2, 1]), ErrorKind::IndexOutOfRange);
    assert_eq!([error(&[7], [3, 1]), error(&[7], [2, 2])], [ErrorKind::ConditionFailed; 2]);
    assert_near_linear("ctc", |frames| ctc(&wave(&device, [frames, 20], 0.0), &[1; 16], [9, 3]));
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
