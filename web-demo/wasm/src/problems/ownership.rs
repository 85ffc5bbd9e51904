use std::sync::LazyLock;

use tightrope::custom::{CpuLaunch, CustomOp};
use tightrope::nn::Linear;
use tightrope::optim::AdamW;
use tightrope::{DType, Device, Tensor, scope};

use super::{Backward, Size, Workload, noise};

/// Smooths each row with a decaying sum, rightwards into the scratch and then leftwards out of it.
const SMOOTH_WGSL: &str = "fn kernel(group: u32, thread: u32) {
    let width = x_size(1);
    let first = (group * 256 + thread) * width;
    var sum = 0.0;
    for (var at = first; at < first + width; at++) {
        sum = 0.25 * sum + get_x(at);
        set_scratch(at, sum);
    }
    sum = 0.0;
    for (var end = first + width; end > first; end--) {
        sum = 0.25 * sum + get_scratch(end - 1);
        set_y(end - 1, sum);
    }
}";

/// The planner owns its output and its scratch. The filter is symmetric, so it is its own gradient.
static SMOOTH: LazyLock<CustomOp> = LazyLock::new(|| {
    CustomOp::builder("smooth")
        .input("x", DType::F32)
        .output("y", DType::F32, |shapes| shapes["x"].clone())
        .parallel_axes(1)
        .scratch(|shapes| shapes["x"].iter().product())
        .groups(|shapes| shapes["x"][0].div_ceil(256))
        .wgsl(SMOOTH_WGSL)
        .cpu(smooth_on_cpu)
        .backward(|t| vec![("dx", smooth(&t["dy"]))])
        .build()
        .expect("the kernel is valid")
});

fn smooth_on_cpu(mut launch: CpuLaunch) {
    let (width, y) = (launch.shape("x")[1], launch.output::<f32>("y"));
    y.copy_from_slice(launch.input("x"));
    for row in y.chunks_mut(width) {
        (1..width).for_each(|at| row[at] += 0.25 * row[at - 1]);
        (1..width).rev().for_each(|at| row[at - 1] += 0.25 * row[at]);
    }
}

#[track_caller]
fn smooth(x: &Tensor) -> Tensor {
    let [y] = SMOOTH.call([x]);
    y
}

pub fn build(device: &Device, size: Size) -> Workload {
    let (depth, shape @ [_, width]) = match size {
        Size::Full => (12, [16_384, 1024]),
        Size::Small => (4, [4096, 32]),
    };
    let layers: Vec<Linear> = (0..depth).map(|_| Linear::new(device, width, width)).collect();
    let signal = Tensor::from_fn(device, shape, noise);

    Workload::new(Backward::AdamW(AdamW::new(&layers).lr(1e-3)), move |_| {
        let mut x = signal.clone();
        for (number, layer) in layers.iter().enumerate() {
            x = scope(format!("layer {number}"), || {
                let mixed = layer.forward(&x).tanh();
                smooth(&mixed)
            });
        }
        x.mse_loss(&signal)
    })
}
