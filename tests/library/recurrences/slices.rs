//! Loops written by hand: many slices of one tensor, long stacks, and a weight with many uses.

use tightrope::nn::Linear;
use tightrope::{Device, Tensor, grad};

use super::{assert_near_linear, plan, results, wave, with_gradients};
use crate::support::*;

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

    // The time goes to moving the weight, which a step does once in each pass.
    let (layer, x) =
        (Linear::new(&device, 1024, 1024).without_bias(), wave(&device, [1, 1024], 0.0));
    let last = (0..128).fold(x, |h, _| layer.forward(&h).tanh()).sum(..);
    let both = plan(&with_gradients(&last, &[&layer.weight.tensor()]));
    let forward = plan(&[last]);
    assert!(both.predicted_seconds() < 2.5 * forward.predicted_seconds(), "{both}");
}

#[test]
fn the_gradients_of_a_weight_with_many_uses_are_added_in_place() {
    let device = Device::cpu();
    let w = wave(&device, [512, 512], 0.0);
    let terms =
        (0..16).map(|n| wave(&device, [512, 512], n as f32).matmul(&w).sum_keepdim(1).exp());
    let terms: Vec<Tensor> = terms.collect();
    let step = plan(&Tensor::cat(&terms, 1).sum(..).grad([&w]).unwrap());
    // Each matrix is 1 MiB: the inputs, the weight, its gradient, and a few terms.
    assert!(step.peak_bytes() < 22 << 20, "{step}");
}
