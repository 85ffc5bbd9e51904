//! A mistake in shapes or types panics with the operator and the shapes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tightrope::nn::{BatchNorm, Conv1d, GroupNorm, KvCache, LayerNorm, RmsNorm};
use tightrope::optim::{AdamW, Group, Schedule, Sgd};
use tightrope::{Attention, Conv, DType, Device, Param, Tensor, grad};

#[track_caller]
pub fn assert_panics<T>(message: &str, mistake: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(mistake)).err().expect("it did not panic");
    let text = payload
        .downcast_ref::<String>()
        .map_or_else(|| *payload.downcast_ref::<&str>().unwrap(), String::as_str);
    assert!(text.contains(message), "{text}");
}

#[test]
fn messages_name_the_operator_and_the_shapes() {
    let device = Device::cpu();
    let [a, b] = [[2, 3], [4, 5]].map(|shape| Tensor::ones(&device, shape));
    assert_panics("add: shapes [2, 3] and [4, 5] do not broadcast", || &a + &b);
    assert_panics("matmul: shapes [2, 3] and [4, 5] do not multiply", || a.matmul(&b));
    assert_panics("reshape: shape [2, 3] cannot become [4, -1]", || a.reshape([4, -1]));
    assert_panics("expand: shape [2, 3] cannot become [4, 3]", || a.expand([4, 3]));
    assert_panics("sum: shape [2, 3] has no axis -3", || a.sum(-3));
    assert_panics("permute: axis 0 of [2, 3] is named twice", || a.permute([0, -2]));
    assert_panics("narrow: axis 1 of [2, 3] has no 2 elements from 2", || a.narrow(1, 2, 2));
    assert_panics("cat: shapes [2, 3] and [4, 5] differ off axis 0", || Tensor::cat([&a, &b], 0));
    assert_panics("gather: the index must be i32, but is f32[2, 3]", || b.gather(0, &a));
    assert_panics("to_vec: the tensor must be i32, but is f32[2, 3]", || a.to_vec::<i32>());
    assert_panics("from_vec: 1 elements do not make shape [2]", || {
        Tensor::from_vec(&device, vec![1.0], [2])
    });
    assert_panics("too many elements", || Tensor::ones(&device, [1 << 40, 1 << 40]));
    assert_panics("grad: the loss must be one float, not f32[2, 3]", || grad(&a, [&a]));
    assert_panics("cannot take Tensor(f32[4, 5]", || Param::new(a.clone()).set(b.clone()));
    assert_panics("different devices", || &a + Tensor::ones(&Device::cpu(), [3]));
    let targets = Tensor::full(&device, [2, 3], 0);
    assert_panics("flatten the leading axes", || {
        Tensor::ones(&device, [2, 3, 7]).cross_entropy(&targets)
    });
}

#[test]
fn what_would_broadcast_into_a_wrong_result_is_a_mistake() {
    let device = Device::cpu();
    let [square, column] = [[3, 3], [3, 1]].map(|shape| Tensor::ones(&device, shape));
    assert_panics("matmul: a factor must be a tensor", || square.matmul(2.0));
    assert_panics("conv1d: a factor must be a tensor", || square.conv1d(2, Conv::new()));
    assert_panics("`ne(0)` makes booleans", || Attention::new().mask(&square.cast(DType::I32)));
    assert_panics("LayerNorm: axis -1 of [3, 1] must have length 3", || {
        LayerNorm::new(&device, 3).forward(&column)
    });
    assert_panics("RmsNorm: axis -1 of [3, 3] must have length 1", || {
        RmsNorm::new(&device, 1).forward(&square)
    });
    assert_panics("BatchNorm: axis 1 of [3] must have length 3", || {
        BatchNorm::new(&device, 3).forward(&square.sum(0))
    });
    assert_panics("GroupNorm: 2 groups do not divide 3", || GroupNorm::new(&device, 2, 3));
    assert_panics("not an option", || {
        Conv1d::new(&device, 3, 3, 1, Conv::new().bias(&square.sum(0)))
    });
}

#[test]
fn a_cache_refuses_a_pass_that_would_leave_it_wrong() {
    let device = Device::cpu();
    let [two, one] = [2, 1].map(|batch| Tensor::ones(&device, [batch, 1, 1, 4]));
    let mut cache = KvCache::new(8);
    let [_, y] = [0, 1].map(|layer| cache.attend(layer, &two, &two, &two));
    drop(cache.commit(&y).unwrap());
    assert_panics("[1, 1, 1, 4] cannot be added", || cache.attend(0, &one, &one, &one));
    let longer = two.expand([2, 1, 3, 4]);
    assert_panics("differ in their tokens", || cache.attend(0, &longer, &two, &two));
    let y = cache.attend(0, &two, &two, &two);
    assert_panics("were given [1, 0] tokens", || cache.commit(&y));
    assert_eq!(cache.position(), 1);
}

#[test]
fn an_optimizer_refuses_rates_that_would_ruin_the_weights() {
    let w = Param::new(Tensor::ones(&Device::cpu(), [1]));
    for bad in [-1e-3, f64::NAN, f64::INFINITY] {
        assert_panics("lr must be finite", || Sgd::new(&w).lr(bad));
        assert_panics("lr must be finite", || Group::of(&w).lr(bad));
        assert_panics("weight_decay must be", || AdamW::new(&w).weight_decay(bad));
        assert_panics("weight_decay must be", || Group::of(&w).weight_decay(bad));
        assert_panics("momentum must be", || Sgd::new(&w).momentum(bad));
        assert_panics("eps must be", || AdamW::new(&w).eps(bad));
        assert_panics("floor must be", || Schedule::linear(1).floor(bad));
    }
}
