//! A mistake in shapes or types panics with the operator and the shapes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tightrope::{Device, Param, Tensor, grad};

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
