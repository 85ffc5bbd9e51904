//! Checkpoints, hints and declared inverses.

use tightrope::nn::{BatchNorm, Linear, Module, Reversible};
use tightrope::optim::Sgd;
use tightrope::{
    Device, DeviceKind, ErrorKind, Hint, Plan, Role, Tensor, checkpoint, grad, invertible,
};

use crate::mistakes::assert_panics;
use crate::support::*;

fn intermediate_bytes(plan: &Plan) -> u64 {
    let holders = plan
        .holders()
        .into_iter()
        .filter(|holder| matches!(holder.role, Some(Role::Activation | Role::Gradient)));
    holders.map(|holder| holder.bytes).sum()
}

#[test]
fn a_checkpoint_is_not_merged_away_and_keeps_the_bits() {
    let device = Device::cpu();
    let (x, w) = (
        Tensor::randn(&device, [4096, 64]).eval().unwrap(),
        (Tensor::randn(&device, [64, 64]) * 0.1).eval().unwrap(),
    );
    let four = |x: &Tensor| (0..4).fold(x.clone(), |x, _| x.matmul(&w).tanh());
    let [plain, checkpointed] = [false, true].map(|is_checkpointed| {
        let y = (0..4).fold(x.clone(), |x, _| {
            if is_checkpointed { checkpoint(|| four(&x)) } else { four(&x) }
        });
        let [dw] = grad(&y.square().sum(..), [&w]).unwrap();
        (intermediate_bytes(&device.plan([&dw]).unwrap()), values(&dw))
    });
    assert!(
        plain.0 >= 16 << 20 && checkpointed.0 <= 12 << 20,
        "{} and {}",
        plain.0,
        checkpointed.0
    );
    assert_eq!(checkpointed.1, plain.1);
}

#[test]
fn recomputing_draws_the_same_dropout_mask() {
    for &kind in kinds() {
        for device in
            [1 << 30, 12 << 10].map(|room| offloading(kind, tightrope::Offload::Host, room))
        {
            let ones = Tensor::from_fn(&device, [64, 64], |_| 1.0);
            let y = checkpoint(|| ones.t().dropout(0.5).matmul(Tensor::eye(&device, 64)));
            let [slope] = grad(&y.sum(..), [&ones]).unwrap();
            let [slope, y] = device.eval([&slope, &y.t()]).unwrap();
            assert_eq!(values(&slope), values(&y));
        }
    }
}

#[test]
fn a_kept_value_is_not_recomputed_even_if_the_step_then_does_not_fit() {
    let plan = |hint: Hint| {
        let device = with_budget(DeviceKind::Cpu, 400 << 10);
        let (x, w) = (
            Tensor::from_fn(&device, [16, 512], |_| 1.0),
            Tensor::from_fn(&device, [16, 16], |_| 1.0),
        );
        let y = hint.scope(|| (0..24).fold(x, |x, _| w.matmul(x).tanh()));
        // The square couples the columns, which could otherwise go a few at a time.
        device.plan(&grad(&y.sum(..).square(), [&w]).unwrap())
    };
    assert!(plan(Hint::Store).unwrap().recomputed_flops() > 0);
    assert_eq!(plan(Hint::Keep).unwrap_err().kind(), ErrorKind::OverBudget);
}

#[test]
fn a_kept_weight_is_not_streamed() {
    let device = offloading(DeviceKind::Cpu, tightrope::Offload::Host, 300 << 10);
    let w = Tensor::from_fn(&device, [512, 256], |_| 1.0);
    assert!(device.plan([&w.sum(0)]).unwrap().offloaded_bytes() > 0);
    assert_eq!(
        device.plan([&w.hint(Hint::Keep).sum(0)]).unwrap_err().kind(),
        ErrorKind::OverBudget
    );
}

#[test]
fn a_condition_guards_the_gradient_too() {
    let x = floats(&Device::cpu(), &[1.0, -1.0], [2]);
    let guarded = x.ensure(&x.gt(0.0), "x must be positive").sum(0);
    for tensor in [grad(&guarded, [&x]).unwrap()[0].clone(), guarded] {
        assert!(tensor.eval().unwrap_err().to_string().starts_with("x must be positive"));
    }
}

#[test]
fn never_store_is_a_guarantee() {
    let device = Device::cpu();
    let [a, b] = [(); 2].map(|()| Tensor::randn(&device, [300, 300]));
    let (sum, line) = (a.matmul(&b) + b.matmul(&a), line!());
    let marked = sum.hint(Hint::NeverStore);
    // Shared by two kernels, the sum of two temporaries would ordinarily be stored.
    let launches = |x: &Tensor| device.plan([&x.sum(0), &x.sum(1)]).unwrap().launches();
    assert_eq!(launches(&marked) + 1, launches(&sum));

    for (tensor, reason) in
        [(marked.t().matmul(&a), "a product reads it"), (marked.clone(), "the step returns it")]
    {
        let error = tensor.eval().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WouldStore);
        assert!(
            [reason, &format!("control.rs:{line}")]
                .iter()
                .all(|part| error.to_string().contains(part)),
            "{error}"
        );
    }
    let product = a.matmul(&b).hint(Hint::NeverStore);
    assert!(product.sum(..).eval().unwrap_err().to_string().contains("the result of"));
}

fn reversible_stack(device: &Device, depth: usize) -> Vec<Reversible<Linear>> {
    (0..depth)
        .map(|_| Reversible::new(Linear::new(device, 32, 32), Linear::new(device, 32, 32)))
        .collect()
}

fn residual(layer: &Linear, x: &Tensor) -> Tensor {
    layer.forward(&x.layer_norm(-1, 1e-5)).tanh()
}

fn reversible_loss(blocks: &[Reversible<Linear>], x: &Tensor) -> Tensor {
    let [a, b] = blocks.iter().fold(x.chunk(1), |[a, b], block| block.forward([&a, &b], residual));
    (a * b).mean(..)
}

#[test]
fn a_reversible_stack_takes_the_same_memory_at_any_depth() {
    let device = Device::cpu();
    let x = Tensor::from_fn(&device, [4096, 64], |at| (at as f32).sin());
    let [shallow, deep] = [8, 64].map(|depth| {
        let blocks = reversible_stack(&device, depth);
        intermediate_bytes(&Sgd::new(&blocks).plan(|| reversible_loss(&blocks, &x)).unwrap())
    });
    println!("{shallow} bytes at depth 8, {deep} at depth 64");
    assert!(
        deep as f64 <= 1.1 * shallow as f64 && shallow <= 16 * 4096 * 32 * 4,
        "{shallow} and {deep}"
    );
}

#[test]
fn a_reversible_stack_has_the_ordinary_gradients() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let (blocks, x) =
            (reversible_stack(&device, 3), Tensor::randn(&device, [5, 64]).eval().unwrap());
        let [a, b] = blocks.iter().fold(x.chunk(1), |[a, b], block| {
            let a = a + residual(&block.f, &b);
            [a.clone(), b + residual(&block.g, &a)]
        });
        let inputs: Vec<Tensor> =
            blocks.params().iter().map(|param| param.tensor()).chain([x.clone()]).collect();
        let [plain, rebuilt] = [(a * b).mean(..), reversible_loss(&blocks, &x)].map(|loss| {
            let flat: Vec<Tensor> = loss
                .grad(&inputs)
                .unwrap()
                .iter()
                .map(|gradient| gradient.flatten(0, -1))
                .collect();
            values(&Tensor::cat(&flat, 0))
        });
        assert_close(&rebuilt, &plain, 1e-4);
    }
}

#[test]
fn the_backward_pass_really_uses_the_inverse() {
    let x = floats(&Device::cpu(), &[3.0], [1]);
    let [y] = invertible([&x], |[x]| [x.square()], |[y]| [y * 100.0]);
    assert_eq!(values(&grad(&y, [&x]).unwrap()[0]), [1800.0]);
    assert_panics("draws random numbers", || {
        invertible([&x], |[x]| [x.dropout(0.5)], |[y]| [y.dropout(0.5)])
    });
}

#[test]
fn inverting_batch_norm_gives_the_right_gradient_or_refuses() {
    let device = Device::cpu();
    let x = Tensor::randn(&device, [6, 2, 5]).eval().unwrap();
    for scale in [-1.0, 0.02, 0.0, 1e-8] {
        let norm = BatchNorm::new(&device, 2);
        norm.weight.set(floats(&device, &[scale, 1.0], [2]));
        norm.bias.set(floats(&device, &[0.5, -0.5], [2]));
        let [mean, variance] = norm.statistics(&x);
        let statistics = [&mean, &variance];
        let [y] = invertible(
            [&x],
            |[x]| [norm.normalize(x, statistics)],
            |[y]| [norm.invert(y, statistics)],
        );
        let gradients = |y: Tensor| {
            let [dx, dw] = grad(&y.sin().sum(..), [&x, &norm.weight.tensor()])?;
            Tensor::cat([&dx.flatten(0, -1), &dw], 0).to_vec::<f32>()
        };
        match gradients(y) {
            Ok(rebuilt) => assert_close(&rebuilt, &gradients(norm.forward(&x)).unwrap(), 1e-4),
            Err(error) => {
                assert!(scale.abs() < 0.01 && error.kind() == ErrorKind::ConditionFailed, "{error}")
            }
        }
    }
}
