//! Whole training steps agree across devices, budgets and limits.

use tightrope::models::{Gpt2, Gpt2Config};
use tightrope::nn::{Linear, Module};
use tightrope::optim::AdamW;
use tightrope::{Bytes, Device, DeviceKind, ErrorKind, Offload, Param, Plan, Role, Tensor, module};

use crate::support::*;

trait LanguageModel: Module + Sized {
    const VOCABULARY: usize;
    const BATCH: [usize; 2];
    fn new(device: &Device) -> Self;
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Tensor;
}

impl LanguageModel for Gpt2 {
    const VOCABULARY: usize = 101;
    const BATCH: [usize; 2] = [3, 10];

    fn new(device: &Device) -> Self {
        let json =
            r#"{"vocab_size": 101, "n_positions": 12, "n_embd": 12, "n_layer": 2, "n_head": 2}"#;
        Gpt2::new(device, Gpt2Config::from_json(json).unwrap()).unwrap()
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Tensor {
        Gpt2::loss(self, tokens, targets)
    }
}

/// A model that the library has never seen, with a tied embedding and a hand-written loss.
struct Bigram {
    embedding: Param,
    mixer: Param,
}

module!(Bigram { embedding, mixer });

impl LanguageModel for Bigram {
    const VOCABULARY: usize = 203;
    const BATCH: [usize; 2] = [4, 25];

    fn new(device: &Device) -> Self {
        let [embedding, mixer] =
            [Self::VOCABULARY, 6].map(|rows| Param::new(Tensor::randn(device, [rows, 6]) * 0.5));
        Self { embedding, mixer }
    }

    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Tensor {
        let table = self.embedding.tensor();
        let logits = table.embedding(tokens).matmul(&self.mixer).tanh().matmul(table.t());
        -logits.log_softmax(-1).gather(-1, &targets.unsqueeze(-1)).mean(..)
    }
}

fn batch<M: LanguageModel>(device: &Device, step: usize) -> [Tensor; 2] {
    [0, 1].map(|shift| {
        Tensor::from_fn(device, M::BATCH, move |at| {
            (((at + shift).pow(2) * 7 + step) % M::VOCABULARY) as i32
        })
    })
}

struct Outcome {
    losses: Vec<f32>,
    weights: Vec<f32>,
    plan: Plan,
}

fn train<M: LanguageModel>(device: &Device) -> tightrope::Result<Outcome> {
    let model = M::new(device);
    // A larger `eps` keeps Adam from magnifying the rounding of gradients that should be zero.
    let mut optimizer = AdamW::new(&model).lr(0.01).eps(1e-4);
    let (mut losses, mut plans) = (Vec::new(), Vec::new());
    for step in 0..3 {
        let [x, y] = batch::<M>(device, step);
        let loss = model.loss(&x, &y);
        let plan = optimizer.plan(|| loss.clone())?;
        device.reset_peak();
        losses.push(optimizer.step(|| loss)?.item()?);
        assert_eq!(device.memory().peak_bytes, plan.peak_bytes(), "step {step} on {device}");
        assert!(plan.peak_bytes() <= device.memory().budget_bytes);
        assert_eq!(
            plan.holders().iter().map(|holder| holder.bytes).sum::<u64>(),
            plan.peak_bytes() - plan.padding_bytes() - plan.staging_bytes()
        );
        plans.push(plan);
    }
    let weights = model.params().iter().flat_map(|param| values(&param.tensor())).collect();
    Ok(Outcome { losses, weights, plan: plans.remove(2) })
}

/// Trains everywhere, and returns the plans at the tightest budgets.
fn agrees_everywhere<M: LanguageModel>() -> Vec<Plan> {
    let reference = train::<M>(&Device::cpu()).unwrap();
    let mut tight_plans = Vec::new();
    for &kind in kinds() {
        for builder in [on(kind), shrunken(kind)] {
            let open = |bytes| builder.clone().budget(Bytes::new(bytes)).open().unwrap();
            let least = train::<M>(&open(1)).err().unwrap().fits_in_bytes().unwrap();
            let [ample, tight] = [1 << 30, least].map(|bytes| train::<M>(&open(bytes)).unwrap());
            println!("{kind}: {}\n{}", ample.plan, tight.plan);
            for outcome in [&ample, &tight] {
                assert_close(&outcome.losses, &reference.losses, 1e-5);
                assert_close(&outcome.weights, &reference.weights, 1e-4);
            }
            tight_plans.push(tight.plan);
        }
    }
    for &kind in kinds() {
        let weight_bytes = 4 * reference.weights.len() as u64;
        for tier in [Offload::Host, Offload::Disk] {
            let offloaded = train::<M>(&offloading(kind, tier, 2 * weight_bytes)).unwrap();
            assert!(offloaded.plan.offloaded_bytes() >= weight_bytes, "{}", offloaded.plan);
            assert_close(&offloaded.losses, &reference.losses, 1e-5);
            assert_close(&offloaded.weights, &reference.weights, 1e-4);
        }
    }
    assert_eq!(reference.plan.recomputed_flops(), 0);
    tight_plans
}

#[test]
fn gpt2_with_dropout_trains_alike_on_every_device_budget_and_limit() {
    for plan in agrees_everywhere::<Gpt2>() {
        assert!(plan.recomputed_flops() > 0, "the budget was not tight: {plan}");
    }
}

#[test]
fn a_users_model_trains_alike_and_its_logits_are_never_whole() {
    let logit_bytes = (4 * Bigram::BATCH[0] * Bigram::BATCH[1] * Bigram::VOCABULARY) as u64;
    for plan in agrees_everywhere::<Bigram>() {
        // The ledger has confirmed this peak, so there was never room for them.

        assert!(plan.peak_bytes() - plan.staging_bytes() < logit_bytes / 2, "{plan}");
    }
}

#[test]
fn the_same_plan_gives_the_same_bits() {
    for &kind in kinds() {
        let [a, b] = [(); 2].map(|()| train::<Bigram>(&on(kind).open().unwrap()).unwrap());
        assert_eq!((a.losses, a.weights), (b.losses, b.weights));
    }
}

#[test]
fn adamw_follows_its_definition() {
    let device = Device::cpu();
    let w = Param::new(floats(&device, &[1.0, -2.0], [2]));
    let mut optimizer = AdamW::new(&w).lr(0.1).weight_decay(0.5).betas(0.8, 0.9).eps(1e-3);
    let mut expected = [[1.0f64, 0.0, 0.0], [-2.0, 0.0, 0.0]];
    for step in 1..=5 {
        optimizer.step(|| w.tensor().pow(3.0).sum(0)).map(drop).unwrap();
        for [w, m, v] in &mut expected {
            let g = 3.0 * *w * *w;
            (*m, *v) = (0.8 * *m + 0.2 * g, 0.9 * *v + 0.1 * g * g);
            let (m, v) = (*m / (1.0 - 0.8f64.powi(step)), *v / (1.0 - 0.9f64.powi(step)));
            *w = *w * (1.0 - 0.1 * 0.5) - 0.1 * m / (v.sqrt() + 1e-3);
        }
        assert_close(&values(&w.tensor()), &expected.map(|[w, ..]| w as f32), 1e-6);
    }
}

#[test]
fn a_repeated_step_plans_compiles_and_allocates_nothing() {
    for device in kinds()
        .iter()
        .flat_map(|&kind| [1 << 30, 40 << 10].map(|room| offloading(kind, Offload::Host, room)))
    {
        let model = <Gpt2 as LanguageModel>::new(&device);
        let mut optimizer = AdamW::new(&model);
        let counters = [0, 1, 2].map(|step| {
            let [x, y] = batch::<Gpt2>(&device, step);
            optimizer.set_lr(0.01 / (step + 1) as f64);
            optimizer.step(|| model.loss(&x, &y)).map(drop).unwrap();
            let counters = device.counters();
            (
                counters.plans,
                counters.compilations,
                counters.allocations,
                device.memory().offloaded_bytes,
            )
        });
        assert_eq!(counters, [counters[0]; 3], "{device}");
    }
}

#[test]
fn a_step_returns_metrics_and_leaves_frozen_and_unused_parameters_alone() {
    let device = on(DeviceKind::Cpu).open().unwrap();
    let layers = [(); 3].map(|()| Linear::new(&device, 2, 2).without_bias());
    let [frozen, trained, unused] = &layers;
    frozen.weight.set_trainable(false);
    let before = layers.params().iter().map(|param| param.snapshot().unwrap()).collect::<Vec<_>>();
    let x = floats(&device, &[1.0, 2.0], [1, 2]);
    let expected = values(&trained.forward(&frozen.forward(&x)));

    let mut optimizer = AdamW::new(&layers);
    let forward = || {
        let y = trained.forward(&frozen.forward(&x));
        [y.square().sum(..), y]
    };
    let plan = optimizer.plan(forward).unwrap();
    assert_eq!(
        plan.holders().iter().filter(|holder| holder.role == Some(Role::Optimizer)).count(),
        2
    );
    let [_, y] = optimizer.step(forward).unwrap();
    assert_eq!(values(&y), expected);
    let changed = |layer: &Linear, at: usize| values(&layer.weight.tensor()) != values(&before[at]);
    assert_eq!([changed(frozen, 0), changed(trained, 1), changed(unused, 2)], [false, true, false]);

    let error = optimizer.step(|| frozen.forward(&x).sum(..)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoGradient);
}
