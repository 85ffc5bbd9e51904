//! Custom operators: their results, their gradients, their memory and their errors.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tightrope::custom::{CustomOp, CustomOpBuilder};
use tightrope::optim::Sgd;
use tightrope::{
    DType, Device, DeviceKind, ErrorKind, Offload, Param, Role, Tensor, checkpoint, grad,
};

use crate::explain::assert_sound;
use crate::mistakes::assert_panics;
use crate::support::*;

fn data(device: &Device, shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_fn(device, shape, |at| (at * 7919 % 10007) as f32 / 10007.0 - 0.5)
}

/// The running sum `y` of the squares along each row, and the row's `total`. The squares pass
/// through the scratch.
fn running_squares() -> CustomOpBuilder {
    let builder = CustomOp::builder("running_squares")
        .input("x", DType::F32)
        .output("y", DType::F32, |shapes| shapes["x"].clone())
        .output("total", DType::F32, |shapes| vec![shapes["x"][0], 1])
        .parallel_axes(1)
        .scratch(|shapes| shapes["x"].iter().product())
        .groups(|shapes| shapes["x"][0])
        .cpu(|mut launch| {
            let (width, x) = (launch.shape("x")[1], launch.input::<f32>("x"));
            let [y, totals, squares] =
                ["y", "total", "scratch"].map(|name| launch.output::<f32>(name));
            squares.iter_mut().zip(x).for_each(|(square, x)| *square = x * x);
            for (at, y) in y.iter_mut().enumerate() {
                *y = squares[at - at % width..=at].iter().sum();
                totals[at / width] = *y;
            }
        })
        .wgsl(
            "fn kernel(row: u32, column: u32) {
                let width = x_size(1);
                let at = row * width + column;
                if column < width { set_scratch(at, get_x(at) * get_x(at)); }
                storageBarrier();
                if column >= width { return; }
                var sum = 0.0;
                for (var other = row * width; other <= at; other++) { sum += get_scratch(other); }
                set_y(at, sum);
                if column == width - 1 { set_total(row, sum); }
            }",
        );
    let cuda = "__device__ void kernel(const Tensors& t, int row, int column) {
        const int width = t.x.size[1], at = row * width + column;
        if (column < width) t.scratch[at] = t.x[at] * t.x[at];
        __syncthreads();
        if (column >= width) return;
        float sum = 0;
        for (int other = row * width; other <= at; other++) sum += t.scratch[other];
        t.y[at] = sum;
        if (column == width - 1) t.total[row] = sum;
    }";
    // SAFETY: there is a group for each row, and only threads inside the row touch memory.
    unsafe { builder.cuda(cuda) }
}

fn with_gradient() -> CustomOp {
    let builder = running_squares().backward(|t| {
        vec![("dx", (t["dy"].flip(1).cumsum(1).flip(1) + &t["dtotal"]) * &t["x"] * 2.0)]
    });
    builder.build().unwrap()
}

fn composite(x: &Tensor) -> [Tensor; 2] {
    [x.square().cumsum(1), x.square().sum_keepdim(1)]
}

/// `a * b * scale`, for a scalar `scale`. Its gradient is itself.
fn product(names: [&str; 3]) -> CustomOpBuilder {
    let [a, b, out] = names;
    let wgsl = format!(
        "fn kernel(group: u32, thread: u32) {{
            let at = group * 256 + thread;
            set_{out}(at, get_{a}(at) * get_{b}(at) * get_scale(0));
        }}"
    );
    let cuda = format!(
        "__device__ void kernel(const Tensors& t, int group, int thread) {{
            const int at = group * 256 + thread;
            if (at < t.{out}.len) t.{out}[at] = t.{a}[at] * t.{b}[at] * t.scale[0];
        }}"
    );
    let builder = CustomOp::builder(&format!("product_{out}"))
        .input(a, DType::F32)
        .input(b, DType::F32)
        .shared_input("scale", DType::F32)
        .output(out, DType::F32, |shapes| shapes["b"].clone())
        .parallel_axes(2)
        .wgsl(&wgsl);
    // SAFETY: `at` is checked against the length that all three tensors have.
    unsafe { builder.cuda(&cuda) }
}

fn multiply(mut launch: tightrope::custom::CpuLaunch, a: &str, out: &str) {
    let [a, b, scale] = [a, "b", "scale"].map(|name| launch.input::<f32>(name));
    let out = launch.output::<f32>(out);
    (0..out.len()).for_each(|at| out[at] = a[at] * b[at] * scale[0]);
}

#[test]
fn outputs_and_gradients_equal_the_composites() {
    let op = with_gradient();
    for device in devices() {
        // Under tiny limits, the pages of `x` end inside the rows of its reshape.
        let x = data(&device, [30, 20]);
        let results = |f: &dyn Fn(&Tensor) -> [Tensor; 2]| {
            let [y, total] = f(&x.reshape([25, 24]));
            let [again, _] = f(&(y.t() * 0.1));
            let loss = again.sum(..) + total.sin().sum(..);
            let [dx] = grad(&loss, [&x]).unwrap();
            assert_sound(device.plan([&y, &total, &dx]).unwrap().trace());
            device.eval([&y, &total, &dx]).unwrap().map(|result| values(&result))
        };
        for (got, want) in results(&|x| op.call([x])).iter().zip(results(&composite)) {
            assert_close(got, &want, 1e-5);
        }
    }
}

#[test]
fn a_backward_operator_a_shared_input_and_one_tensor_twice() {
    let backward =
        product(["dy", "b", "da"]).cpu(|launch| multiply(launch, "dy", "da")).build().unwrap();
    let op = product(["a", "b", "y"]).cpu(|launch| multiply(launch, "a", "y"));
    let op = op.backward_op(&backward).build().unwrap();
    for device in devices() {
        let (x, scale) = (data(&device, [5, 7, 9]), Tensor::scalar(&device, 3.0));
        let [y] = op.call([&x, &x.detach(), &scale]);
        let [dx] = grad(&y.square().sum(..), [&x]).unwrap();
        assert_close(&values(&y), &values(&(x.square() * 3.0)), 1e-6);
        assert_close(&values(&dx), &values(&(x.square() * &x * 18.0)), 1e-5);

        let error = grad(&op.call::<3, 1>([&x, &x, &scale])[0].sum(..), [&x]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoGradient);
        assert!(
            error.to_string().contains("`product_y`") && error.to_string().contains("`db`"),
            "{error}"
        );
        assert!(grad(&dx.sum(..), [&x]).unwrap_err().to_string().contains("`product_da`"));
    }
}

#[test]
fn a_thousand_steps_end_at_the_bytes_that_they_started_with() {
    let op = with_gradient();
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let w = Param::new(data(&device, [2, 8]));
        let mut optimizer = Sgd::new(&w).lr(1e-3);
        let mut step = || {
            let loss = optimizer.step(|| {
                let [y, total] = op.call([&w.tensor()]);
                (y + total).sum(..)
            });
            loss.unwrap().item::<f32>().unwrap()
        };
        let first = [step(), step()][0];
        let before = (device.memory(), device.counters().nodes);
        assert!((0..1000).map(|_| step()).last().unwrap() < first / 100.0);
        assert_eq!((device.memory(), device.counters().nodes), before);
    }
}

#[test]
fn the_planner_splits_recomputes_and_offloads_it() {
    let op = with_gradient();
    let run = |device: &Device| {
        let x = data(device, [256, 32]);
        let layer = |x: Tensor, _| {
            let [y, total] = op.call([&x]);
            (y / (total + 1.0)).sin() + 0.1
        };
        let loss = (0..6).fold(x.clone(), layer).mean(..);
        let [dx] = grad(&loss, [&x]).unwrap();
        let plan = device.plan([&dx]).unwrap();
        assert_sound(plan.trace());
        let dx = values(&dx);
        assert_eq!(device.memory().peak_bytes, plan.peak_bytes());
        (dx, plan)
    };
    let (want, ample) = run(&Device::cpu());
    assert_eq!(
        ample.trace().requested_bytes_of(Role::Scratch).into_iter().max(),
        Some(256 * 32 * 4)
    );
    for room in [200, 120, 84, 40, 20].map(|kib| kib << 10) {
        let device = offloading(
            DeviceKind::Cpu,
            if room > 64 << 10 { Offload::None } else { Offload::Host },
            room,
        );
        let (got, plan) = run(&device);
        assert_close(&got, &want, 1e-5);
        assert_eq!(plan.offloaded_bytes() > 0, room < 64 << 10);
    }
}

#[test]
fn one_launch_writes_all_outputs_and_a_checkpoint_runs_it_again() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let signs = CustomOp::builder("signs")
        .input("x", DType::F32)
        .output("size", DType::F32, |shapes| shapes["x"].clone())
        .output("sign", DType::I32, |shapes| shapes["x"].clone())
        .cpu(|mut launch| {
            CALLS.fetch_add(1, Relaxed);
            let (sizes, signs) = (launch.output::<f32>("size"), launch.output::<i32>("sign"));
            for (at, x) in launch.input::<f32>("x").iter().enumerate() {
                (sizes[at], signs[at]) = (x.abs(), x.signum() as i32);
            }
        })
        .backward(|t| vec![("dx", &t["dsize"] * &t["sign"])])
        .build()
        .unwrap();
    let device = on(DeviceKind::Cpu).scrub_freed_memory(true).open().unwrap();
    let (x, w) = (floats(&device, &[-2.0, 3.0], [1, 2]), floats(&device, &[1.0, 1.0], [2, 1]));
    let forward = || signs.call::<1, 2>([&x])[0].matmul(&w);
    for (y, calls) in [(forward(), 1), (checkpoint(forward), 2)] {
        let loss = y.square().sum(..);
        let [dx, _] = device.eval(grad(&loss, [&x, &w]).unwrap().each_ref()).unwrap();
        assert_eq!((values(&dx), CALLS.swap(0, Relaxed)), (vec![-10.0, 10.0], calls));
    }
}

fn copy() -> CustomOpBuilder {
    CustomOp::builder("copy")
        .input("x", DType::F32)
        .output("y", DType::F32, |shapes| shapes["x"].clone())
}

#[test]
fn scratch_of_a_fixed_size_does_not_cut_a_call_into_single_rows() {
    let op = copy().parallel_axes(1).scratch(|_| 1 << 16).cpu(|mut launch| {
        launch.output::<f32>("y").copy_from_slice(launch.input("x"));
    });
    let device = with_budget(DeviceKind::Cpu, 384 << 10);
    let [y] = op.build().unwrap().call([&Tensor::ones(&device, [4096, 32])]);
    let total = y.sum(..);
    assert!(device.plan([&total]).unwrap().launches() < 100);
    assert_eq!(values(&total), [4096.0 * 32.0]);
}

#[test]
fn a_backward_gets_f32_gradients_and_an_empty_batch_gives_zeros() {
    let x = data(&Device::cpu(), [0, 2]);
    let w = data(x.device(), [2]);
    let backward = CustomOp::builder("dw").input("dy", DType::F32);
    let backward = backward.output("dw", DType::F32, |_| vec![2]).build().unwrap();
    let op = copy().shared_input("w", DType::F32).backward_op(&backward).build().unwrap();
    let [y] = op.call([&x, &w]);
    assert_eq!(values(&grad(&y.sum(..), [&w]).unwrap()[0]), [0.0, 0.0]);

    let op = copy().backward(|t| {
        assert_eq!(t["dy"].dtype(), DType::F32);
        vec![("dx", t["dy"].clone())]
    });
    let [y] = op.build().unwrap().call([&w]);
    assert_eq!(values(&grad(&y.cast(DType::BF16).sum(0), [&w]).unwrap()[0]), [1.0, 1.0]);
}

#[test]
fn bad_declarations_are_refused_by_name() {
    let complaints = [
        (copy().input("x", DType::I32), "two tensors are named `x`"),
        (copy().input("a b", DType::F32), "`a b` is not a letter"),
        (copy().input("mask", DType::Bool), "`mask` is bool"),
        (CustomOp::builder("copy"), "at least one input"),
        (copy().backward_op(&copy().build().unwrap()), "gives `y`, which is no input's gradient"),
    ];
    #[cfg(feature = "wgpu")]
    let complaints = complaints.into_iter().chain([
        (copy().wgsl("fn kernel(group: u32, thread: u32) {\n  set_x(0, 1.0);\n}"), "copy.wgsl:2:3"),
        (copy().wgsl("fn kernel(a: u32, b: u32) { tightrope_memory1[0] = 1; }"), "no binding"),
    ]);
    for (builder, complaint) in complaints {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains("`copy`") && message.contains(complaint), "{message}");
    }
}

#[test]
fn a_missing_or_broken_kernel_is_an_error_that_names_the_operator() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let x = data(&device, [4]);
        let [y] = copy().build().unwrap().call([&x]);
        let error = device.plan([&y]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(&format!("`copy`, called at {}", file!())), "{error}");
        assert!(grad(&y.sum(0), [&x]).unwrap_err().to_string().contains("give it a backward"));
        if kind == DeviceKind::Cuda {
            // SAFETY: it does not compile, and so never runs.
            let broken = unsafe { copy().cuda("\n__device__ void kernel() { nonsense; }") };
            let message =
                broken.build().unwrap().call::<1, 1>([&x])[0].eval().unwrap_err().to_string();
            let has_line =
                ["your kernel(2)", "your kernel:2"].iter().any(|line| message.contains(line));
            assert!(message.contains("`copy`") && has_line, "{message}");
        }
    }
    let device = shrunken(DeviceKind::Cpu).open().unwrap();
    let [y] = copy().cpu(|_| {}).build().unwrap().call([&data(&device, [300])]);
    assert!(y.eval().unwrap_err().to_string().contains("declare more parallel axes"));
    let op = with_gradient();
    let rows = Tensor::arange(&device, 0..4).reshape([2, 2]);
    assert_panics("running_squares: the input `x` must be f32", || drop(op.call::<1, 2>([&rows])));
}
