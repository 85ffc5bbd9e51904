use tightrope::{Device, Tensor};

use super::{Backward, Size, Workload, noise};

pub fn build(device: &Device, size: Size) -> Workload {
    let shape @ [batch, n, _, _, rows, columns] = match size {
        Size::Full => [8, 50, 50, 50, 16, 16],
        Size::Small => [4, 20, 20, 20, 16, 16],
    };
    let a = Tensor::from_fn(device, [batch, n, 1, 1, rows, columns], noise);
    let b = Tensor::from_fn(device, [batch, 1, n, n, rows, columns], noise);
    let order = Tensor::from_fn(device, [n, n], move |at| (((at / n).pow(2) + 7 * at) % n) as i32);

    Workload::new(Backward::Gradients(vec![a.clone(), b.clone()]), move |_| {
        let index = order.reshape([1, n, n, 1, 1, 1]).expand(shape);
        let gathered = a.expand(shape).gather(1, &index);
        let product = gathered * b.expand(shape);
        product.sum([1, 2, 3]).square().mean(..)
    })
}
