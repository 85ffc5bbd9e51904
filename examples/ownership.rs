//! A custom kernel cannot leak, and a loop that does is reported with its line.

use tightrope::custom::CustomOp;
use tightrope::optim::Sgd;
use tightrope::{DType, Device, Param, Result, Tensor};

/// Sorts each row in the scratch, by insertion.
const MEDIAN_WGSL: &str = "fn kernel(group: u32, thread: u32) {
    let row = group * 256 + thread;
    let width = x_size(1);
    for (var next = row * width; next < (row + 1) * width; next++) {
        var at = next;
        for (; at > row * width && get_scratch(at - 1) > get_x(next); at--) {
            set_scratch(at, get_scratch(at - 1));
        }
        set_scratch(at, get_x(next));
    }
    set_y(row, get_scratch(row * width + width / 2));
}";

fn median() -> Result<CustomOp> {
    CustomOp::builder("median")
        .input("x", DType::F32)
        .output("y", DType::F32, |shapes| vec![shapes["x"][0], 1])
        .parallel_axes(1)
        .scratch(|shapes| shapes["x"].iter().product())
        .wgsl(MEDIAN_WGSL)
        .cpu(|mut launch| {
            let (width, sorted) = (launch.shape("x")[1], launch.output::<f32>("scratch"));
            sorted.copy_from_slice(launch.input("x"));
            for (y, row) in launch.output("y").iter_mut().zip(sorted.chunks_mut(width)) {
                *y = *row.select_nth_unstable_by(width / 2, f32::total_cmp).1;
            }
        })
        .backward(|t| vec![("dx", t["x"].eq(&t["y"]).where_cond(&t["dy"], 0.0))])
        .build()
}

fn main() -> Result<()> {
    // This operator has no CUDA kernel.
    let kind = std::env::args().nth(1).unwrap_or("cpu".into());
    let device = Device::builder().kind(kind.parse()?).open()?;
    let (median, w) = (median()?, Param::new(Tensor::randn(&device, [256, 9])));
    let mut optimizer = Sgd::new(&w).lr(0.1);
    let mut step = || {
        let [medians] = median.call([&w.tensor()]);
        optimizer.step(|| medians.square().sum(..))
    };
    device.assert_no_leaks(|| drop(step().expect("the step runs")));
    println!("training leaks nothing");

    let (mut watch, mut losses) = (device.watch_leaks(), Vec::new());
    loop {
        losses.push(step()?);
        if let [leak] = &watch.check()[..] {
            println!("keeping every loss does, as {} steps show: {leak}", losses.len());
            return Ok(());
        }
        assert!(losses.len() < 5);
    }
}
