use tightrope::{Device, Tensor};

use super::{Backward, Size, Workload, noise};

pub fn build(device: &Device, size: Size) -> Workload {
    let shape = match size {
        Size::Full => [8, 4096, 4096],
        Size::Small => [8, 384, 384],
    };
    let a = Tensor::from_fn(device, shape, noise);
    let b = Tensor::from_fn(device, shape, noise);

    // The closure holds `a` and `b` throughout, and the planner may still move them off the device.
    Workload::new(Backward::Gradients(vec![a.clone(), b.clone()]), move |_| {
        let left = &a * 2.0;
        let right = &b * 3.0;
        (left * right).mean(..)
    })
}
