//! Operators that resize, sample, pad and fold images. Their values are in the conformance cases.

use tightrope::InterpolateMode::{Area, Cubic, Linear, Nearest};
use tightrope::nn::{Conv1d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Module};
use tightrope::{
    Conv, ConvTranspose, DType, Device, DeviceKind, GridMode, GridPadding, GridSample, Interpolate,
    InterpolateMode, Limits, Offload, PadMode, Pool, Step, Tensor, Unfold, autocast,
};

use crate::mistakes::assert_panics;
use crate::support::*;

const MIB: u64 = 1 << 20;

// Losing one of these traits would break users, so it breaks this build first.
const _: () = {
    const fn cloned<T: Clone + std::fmt::Debug + Send + Sync + 'static>() {}

    cloned::<(Interpolate, InterpolateMode, GridSample, GridMode, GridPadding, PadMode, Unfold)>();
    cloned::<(ConvTranspose, ConvTranspose2d)>();
};

type Operator = fn(&Tensor) -> Tensor;

fn noise(device: &Device, shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::from_fn(device, shape, |at| ((at * at % 1009) as f32).sin())
}

fn scaled(x: &Tensor, factor: f64, mode: InterpolateMode) -> Tensor {
    x.interpolate(Interpolate::scale_factor(factor).mode(mode))
}

/// `x` sampled on a slightly turned grid of its own size.
fn turned(x: &Tensor, options: GridSample) -> Tensor {
    let axes = x.rank() - 2;
    let identity = Tensor::eye(x.device(), axes).pad(1, 0, 1);
    let maps = identity + noise(x.device(), [x.size(0), axes, axes + 1]) * 0.2;
    x.grid_sample(maps.affine_grid(x.shape(), false), options)
}

fn doubled(x: &Tensor, size: usize) -> Tensor {
    let weight = noise(x.device(), [x.size(1), x.size(1), size, size]);
    x.conv_transpose2d(weight, ConvTranspose::new().stride(2).padding(1))
}

/// One of each way in which the operators are built.
const OPERATORS: [(&str, Operator); 9] = [
    ("nearest", |x| scaled(x, 1.7, Nearest)),
    ("windows", |x| scaled(x, 2.0, Cubic)),
    ("gather", |x| scaled(x, 1.21, Linear)),
    ("grid", |x| turned(x, GridSample::new())),
    ("transposed", |x| doubled(x, 3)),
    ("adaptive mean", |x| x.adaptive_avg_pool2d([7, 23])),
    ("adaptive maximum", |x| x.adaptive_max_pool2d([7, 23])),
    ("reflection", |x| x.pad_mode(2, 3, 2, PadMode::Reflect).pad_mode(3, 1, 1, PadMode::Circular)),
    ("fold", |x| x.unfold2d(Unfold::new(3)).tanh().fold2d(&x.shape()[2..], Unfold::new(3))),
];

/// A step that gives the mean square of the result, and its gradient.
fn step(operator: Operator, x: &Tensor) -> Step {
    let loss = operator(x).square().mean(..);
    Step::new(x.device()).output(&loss).output(&loss.grad([x]).unwrap()[0])
}

/// Checks on every device that the step is planned in `extra` bytes beside the input and its gradient.
#[track_caller]
fn assert_fits(shape: &[usize], extra: u64, operator: Operator) {
    for &kind in kinds() {
        let room = 2 * 4 * shape.iter().product::<usize>() as u64 + extra;
        let device = offloading(kind, Offload::None, room);
        if let Err(error) = step(operator, &noise(&device, shape)).plan() {
            panic!("{kind}: {error}");
        }
    }
}

#[test]
fn one_large_image_is_resized_padded_and_pooled_a_piece_at_a_time() {
    // It is 4 MiB, and the enlarged ones are 16 and 64.
    let image = [1, 1, 1024, 1024];
    assert_fits(&image, MIB / 4, |x| scaled(x, 4.0, Nearest));
    assert_fits(&image, 3 * MIB, |x| scaled(x, 2.0, Cubic));
    assert_fits(&image, 3 * MIB, |x| {
        x.interpolate(Interpolate::scale_factor(4.0).mode(Linear).align_corners(true))
    });
    assert_fits(&image, 2 * MIB, |x| x.adaptive_max_pool2d(7) + x.adaptive_avg_pool2d(7));
    assert_fits(&image, 3 * MIB, |x| {
        x.pad_mode(2, 3, 3, PadMode::Reflect).pad_mode(3, 3, 3, PadMode::Replicate)
    });
}

#[test]
fn a_loss_after_upsampling_never_holds_the_upsampled_logits() {
    // They would be 42 MiB.
    assert_fits(&[2, 150, 48, 48], 4 * MIB, |x| {
        scaled(x, 4.0, Linear).cross_entropy(&Tensor::from_fn(x.device(), [2, 192, 192], |_| 0))
    });
}

#[test]
fn neighbours_and_patches_are_never_whole_at_any_budget() {
    let cubic = || GridSample::new().mode(GridMode::Cubic).padding_mode(GridPadding::Reflection);
    for &kind in kinds() {
        let device = with_budget(kind, 1 << 40);
        let staging = device.plan([]).unwrap().peak_bytes();
        let assert_peak = |x: &Tensor, y: Tensor, most: u64| {
            let loss = y.square().mean(..);
            let plan = device.plan([&loss, &loss.grad([x]).unwrap()[0]]).unwrap();
            assert!(plan.peak_bytes() <= staging + most * MIB, "{kind}: {plan}");
        };
        // Each is 16 MiB, as its gradient and its result are. The neighbours are 256 and 128.
        let (images, volumes) =
            (noise(&device, [2, 128, 128, 128]), noise(&device, [2, 64, 32, 32, 32]));
        assert_peak(&images, turned(&images, cubic()), 64);
        assert_peak(&volumes, turned(&volumes, GridSample::new()), 64);
        // The patches are 400 MiB.
        let patches = images.unfold2d(Unfold::new(5)).tanh();
        assert_peak(&images, patches.fold2d(128, Unfold::new(5)), 96);
    }
}

#[test]
fn pieces_give_the_plain_values_at_the_planned_peak() {
    let shape = [2, 2, 40, 29];
    let plain = on(DeviceKind::Cpu).optimize(false).open().unwrap();
    let mut limits = Limits::default();
    limits.binding_bytes = 2048;
    for (name, operator) in OPERATORS {
        let want = step(operator, &noise(&plain, shape)).run().unwrap();
        for &kind in kinds() {
            println!("{name} on {kind}");
            let device = with_room(kind, Offload::None, 256 << 10).limits(limits).open().unwrap();
            let step = step(operator, &noise(&device, shape));
            let (plan, got) = (step.plan().unwrap(), step.run().unwrap());
            assert_eq!(device.memory().peak_bytes, plan.peak_bytes());
            got.iter()
                .zip(&want)
                .for_each(|(got, want)| assert_close(&values(got), &values(want), 1e-4));
        }
    }
}

#[test]
fn second_derivatives_are_the_slopes_of_the_first() {
    let device = Device::cpu();
    let (start, direction) = (noise(&device, [1, 2, 5, 29]), noise(&device, [1, 2, 5, 29]).flip(3));
    let through_grid: Operator = |x| {
        // No point lies near a sample, where the second derivative jumps.
        let grid = x.narrow(3, 0, 4).permute([0, 2, 3, 1]) * 0.01 + 0.1;
        x.grid_sample(grid, GridSample::new().mode(GridMode::Cubic))
    };
    let smooth = OPERATORS.into_iter().filter(|(name, _)| *name != "adaptive maximum");
    for (name, operator) in smooth.chain([("the grid itself", through_grid)]) {
        println!("{name}");
        let gradient = |x: &Tensor| (operator(x) * 0.3).sin().sum(..).grad([x]).unwrap().remove(0);
        let second = (gradient(&start) * &direction).sum(..).grad([&start]).unwrap().remove(0);
        let [after, before] = [0.01, -0.01].map(|shift| gradient(&(&start + &direction * shift)));
        assert_close(&values(&second), &values(&((after - before) / 0.02)), 5e-3);
    }
}

#[test]
fn a_transposed_convolution_multiplies_no_zeros() {
    let device = Device::cpu();
    for size in [2, 3, 4] {
        let y = doubled(&noise(&device, [1, 64, 32, 32]), size);
        let (flops, least) =
            (device.plan([&y]).unwrap().flops(), 2 * 64 * 64 * 32 * 32 * size * size);
        // Zeros between the inputs would take four times the work.
        assert!(flops as usize <= least * 5 / 4, "{flops} for a kernel of {size}");
    }
}

#[test]
fn an_infinity_reaches_only_the_results_that_it_has_a_share_in() {
    let low = f32::NEG_INFINITY;
    let device = Device::cpu();
    let x = floats(&device, &[low, 0.0, 4.0, 8.0], [1, 1, 4]);
    assert_eq!(values(&scaled(&x, 2.0, Linear)), [low, low, low, 1.0, 3.0, 5.0, 7.0, 8.0]);
    assert_eq!(values(&x.adaptive_avg_pool1d(3)), [low, 2.0, 6.0]);

    let far = floats(&device, &[f32::INFINITY, 0.0, 0.0, -1e30], [1, 1, 2, 2]);
    assert_eq!(values(&x.unsqueeze(0).grid_sample(&far, GridSample::new())), [0.0, 0.0]);

    let floor = Tensor::full(&device, [5], low);
    let indices = |(_, indices): (Tensor, Tensor)| indices.to_vec::<i32>().unwrap();
    assert_eq!(indices(floor.adaptive_max_pool1d_with_indices(3)), [0, 1, 3]);
    assert_eq!(indices(floor.max_pool1d_with_indices(Pool::new(2).padding(1))), [0, 1, 3]);
}

#[test]
fn a_whole_factor_is_accurate_at_the_end_of_a_long_signal() {
    // A float that counts from the start could not tell thirds apart there.
    let length = 1 << 21;
    let device = Device::cpu();
    let x = Tensor::arange(&device, 0..length).eq(length - 2).cast(DType::F32).reshape([1, 1, -1]);
    let end = scaled(&x, 3.0, Linear).slice(2, -7..-2) * 3.0;
    assert_close(&values(&end), &[1.0, 2.0, 3.0, 2.0, 1.0], 1e-6);
}

#[test]
fn rearrangements_keep_their_type_and_arithmetic_gives_floats() {
    let device = Device::cpu();
    let x = Tensor::arange(&device, 0..12).reshape([1, 1, 3, 4]);
    let rearrangements: [Operator; 5] = [
        |x| scaled(x, 1.5, Nearest),
        |x| x.pad_mode(3, 2, 1, PadMode::Reflect),
        |x| x.unfold(2, 2, 1),
        |x| x.unfold2d(Unfold::new(2).padding(1)),
        |x| scaled(x, 2.0, Nearest).pixel_unshuffle(2),
    ];
    for (dtype, rearrange) in [DType::I32, DType::Bool, DType::BF16]
        .into_iter()
        .flat_map(|dtype| rearrangements.map(|f| (dtype, f)))
    {
        let (y, want) = (rearrange(&x.cast(dtype)), rearrange(&x.cast(dtype).cast(DType::F32)));
        assert_eq!((y.dtype(), values(&y.cast(DType::F32))), (dtype, values(&want)));
    }
    let narrow = x.cast(DType::BF16);
    for (_, operator) in OPERATORS.into_iter().skip(1).take(6) {
        assert_close(&values(&operator(&narrow)), &values(&operator(&x.cast(DType::F32))), 1e-6);
    }
    let y = autocast(DType::BF16, || doubled(&narrow, 3));
    assert_eq!(y.dtype(), DType::BF16);
    assert_close(&values(&y.cast(DType::F32)), &values(&doubled(&narrow, 3)), 1e-2);
}

#[test]
fn a_plan_names_the_users_line_and_none_of_the_librarys() {
    let device = Device::cpu();
    for (name, operator) in OPERATORS {
        let report = step(operator, &noise(&device, [1, 2, 9, 29])).plan().unwrap().to_string();
        assert!(report.contains(file!()) && !report.contains("src/tensor"), "{name}: {report}");
    }
}

#[test]
fn transposed_layers_have_pytorchs_parameters() {
    let device = Device::cpu();
    let options = ConvTranspose::new().stride(2).output_padding(1).groups(2);
    let layer = ConvTranspose2d::new(&device, 64, 8, [2, 3], options.clone());
    let names = layer
        .named_params()
        .into_iter()
        .map(|(name, param)| (name, param.tensor().shape().to_vec()));
    assert_eq!(
        Vec::from_iter(names),
        [("weight".into(), vec![64, 4, 2, 3]), ("bias".into(), vec![8])]
    );

    // PyTorch counts the second axis as the inputs here too.
    let (weight, bias) = (layer.weight.tensor(), layer.bias.as_ref().unwrap().tensor());
    let largest = |x: &Tensor| x.abs().max(..).item::<f32>().unwrap() * 24f32.sqrt();
    assert!((0.99..=1.0).contains(&largest(&weight)) && (0.1..=1.0).contains(&largest(&bias)));

    let x = noise(&device, [2, 64, 3, 2]);
    let want = x.conv_transpose2d(&weight, options.bias(&bias));
    assert_eq!(values(&layer.forward(&x)), values(&want));
    assert_eq!(
        ConvTranspose3d::new(&device, 2, 3, 2, ConvTranspose::new()).without_bias().num_params(),
        48
    );
}

#[test]
fn a_layer_pads_as_its_last_option_says() {
    let device = Device::cpu();
    let x = floats(&device, &[1.0, 2.0, 4.0], [1, 3]);
    let sums = |options: Conv| {
        let layer = Conv1d::new(&device, 1, 1, 2, options).without_bias();
        layer.weight.set(Tensor::ones(&device, [1, 1, 2]));
        values(&layer.forward(&x))
    };
    assert_eq!(
        sums(Conv::new().padding(5).padding_same().padding_mode(PadMode::Circular)),
        [3.0, 6.0, 5.0]
    );
    assert_eq!(sums(Conv::new().padding_same().padding(0)), [3.0, 6.0]);
}

#[test]
fn mistakes_name_the_operator_and_the_shapes() {
    let device = Device::cpu();
    let ones = |shape: &[usize]| Tensor::ones(&device, shape);
    let (x, weight) = (ones(&[1, 2, 3, 4]), ones(&[2, 2, 3, 3]));
    let resize = |options| x.interpolate(options);
    assert_panics("interpolate: shape [3, 4] must have 3 to 5 axes", || {
        scaled(&ones(&[3, 4]), 2.0, Area)
    });
    assert_panics("interpolate: the size [1, 2, 3] needs 1 or 2 entries", || {
        resize(Interpolate::size([1, 2, 3]))
    });
    assert_panics("shape [1, 2, 3, 4] cannot be resized to [0, 1]", || scaled(&x, 0.3, Linear));
    assert_panics("cannot be resized to [0, 0]", || scaled(&x, f64::NAN, Linear));
    assert_panics("are for Linear and Cubic, not Nearest", || {
        resize(Interpolate::size(2).align_corners(true))
    });
    assert_panics("interpolate: the input must be f32", || {
        scaled(&x.cast(DType::I32), 2.0, Linear)
    });
    assert_panics("grid_sample: input [1, 2, 3, 4] does not fit grid [1, 3, 4, 3]", || {
        x.grid_sample(ones(&[1, 3, 4, 3]), GridSample::new())
    });
    assert_panics("affine_grid: maps [2, 2, 3] do not fit size [1, 2, 3, 4]", || {
        ones(&[2, 2, 3]).affine_grid(x.shape(), false)
    });

    let transposed = |options| x.conv_transpose2d(&weight, options);
    assert_panics(
        "conv_transpose2d: input [1, 2, 3, 4] does not fit weight [2, 2, 3, 3] in 3 groups",
        || transposed(ConvTranspose::new().groups(3)),
    );
    assert_panics("output padding [2, 2] must be less than", || {
        transposed(ConvTranspose::new().stride(2).output_padding(2))
    });
    assert_panics("with padding [3] leaves no output", || {
        transposed(ConvTranspose::new().padding(3))
    });
    assert_panics("bias [1, 2, 3, 4] does not fit", || transposed(ConvTranspose::new().bias(&x)));
    assert_panics("conv_transpose: 2 groups do not divide 2 inputs and 3 outputs", || {
        ConvTranspose1d::new(&device, 2, 3, 1, ConvTranspose::new().groups(2))
    });
    assert_panics("conv2d: padding to the same size needs stride 1", || {
        x.conv2d(&weight, Conv::new().stride(2).padding_same())
    });
    assert_panics("conv2d: axis 2 of [1, 2, 3, 4] is too short for Reflect padding of 3", || {
        x.conv2d(&weight, Conv::new().padding(3).padding_mode(PadMode::Reflect))
    });
    assert_panics(
        "pad_mode: axis 3 of [1, 2, 3, 4] is too short for Circular padding of 5",
        || x.pad_mode(-1, 0, 5, PadMode::Circular),
    );

    assert_panics("adaptive_max_pool2d: the last 2 axes of [2, 0] must have", || {
        ones(&[2, 0]).adaptive_max_pool2d(1)
    });
    assert_panics("avg_pool2d: the divisor must not be zero", || {
        x.avg_pool2d(Pool::new(2).divisor_override(0))
    });
    assert_panics("pixel_shuffle: shape [1, 2, 3, 4] is not", || x.pixel_shuffle(2));
    assert_panics("pixel_unshuffle: shape [1, 2, 3, 4] is not", || x.pixel_unshuffle(2));
    assert_panics("unfold: a window of 4 is longer than axis 2 of [1, 2, 3, 4]", || {
        x.unfold(2, 4, 1)
    });
    assert_panics("fold2d: shape [4, 5] is not the 6 patches of 4 in an image of [3, 4]", || {
        ones(&[4, 5]).fold2d([3, 4], Unfold::new(2))
    });
}
