//! The operators of the case format that resize, sample, pad and fold images.

use tightrope::{
    Conv, ConvTranspose, GridMode, GridPadding, GridSample, Interpolate, InterpolateMode, PadMode,
    Pool, Tensor, Unfold,
};

use super::Operation;

pub fn apply(o: &Operation, values: &[Tensor]) -> Option<Tensor> {
    let optional = |n: usize| o.optional(n, values);
    let (x, second) = (optional(0)?, || optional(1).unwrap());
    let size = || o.lengths("output_size");
    let transposed = || optional(2).into_iter().fold(conv_transpose(o), ConvTranspose::bias);
    let padded = || optional(2).into_iter().fold(padded_conv(o), Conv::bias);
    Some(match &*o.op {
        "interpolate" => x.interpolate(interpolate(o)),
        "grid_sample" => x.grid_sample(second(), grid_sample(o)),
        "affine_grid" => x.affine_grid(o.lengths("size"), flag(o, "align_corners")),
        "conv_transpose1d" => x.conv_transpose1d(second(), transposed()),
        "conv_transpose2d" => x.conv_transpose2d(second(), transposed()),
        "conv_transpose3d" => x.conv_transpose3d(second(), transposed()),
        "padded_conv" => match second().rank() {
            3 => x.conv1d(second(), padded()),
            4 => x.conv2d(second(), padded()),
            _ => x.conv3d(second(), padded()),
        },
        "adaptive_avg_pool1d" => x.adaptive_avg_pool1d(size()),
        "adaptive_avg_pool2d" => x.adaptive_avg_pool2d(size()),
        "adaptive_avg_pool3d" => x.adaptive_avg_pool3d(size()),
        "adaptive_max_pool1d" => x.adaptive_max_pool1d(size()),
        "adaptive_max_pool2d" => x.adaptive_max_pool2d(size()),
        "adaptive_max_pool3d" => x.adaptive_max_pool3d(size()),
        "adaptive_max_pool_indices" => match size().len() {
            1 => x.adaptive_max_pool1d_with_indices(size()).1,
            2 => x.adaptive_max_pool2d_with_indices(size()).1,
            _ => x.adaptive_max_pool3d_with_indices(size()).1,
        },
        "max_pool_indices" => match o.lengths("kernel_size").len() {
            1 => x.max_pool1d_with_indices(pool(o)).1,
            2 => x.max_pool2d_with_indices(pool(o)).1,
            _ => x.max_pool3d_with_indices(pool(o)).1,
        },
        "avg_pool" => match o.lengths("kernel_size").len() {
            1 => x.avg_pool1d(pool(o)),
            2 => x.avg_pool2d(pool(o)),
            _ => x.avg_pool3d(pool(o)),
        },
        "pad_mode" => {
            let mode = pad_mode(&o.get::<String>("mode"));
            let margins = o.lengths("pad");
            let last_axis_first = margins.chunks(2).zip(1..);
            last_axis_first.fold(x.clone(), |x, (pair, n)| x.pad_mode(-n, pair[0], pair[1], mode))
        }
        "pixel_shuffle" => x.pixel_shuffle(o.get("upscale_factor")),
        "pixel_unshuffle" => x.pixel_unshuffle(o.get("downscale_factor")),
        "sliding_view" => x.unfold(o.get("dimension"), o.get("size"), o.get("step")),
        "unfold" => x.unfold2d(unfold(o)),
        "fold" => x.fold2d(size(), unfold(o)),
        _ => return None,
    })
}

fn flag(o: &Operation, name: &str) -> bool {
    o.get::<Option<bool>>(name).unwrap_or(false)
}

fn setting(o: &Operation, name: &str, default: usize) -> Vec<usize> {
    o.get::<Option<Vec<usize>>>(name).unwrap_or(vec![default])
}

fn groups(o: &Operation) -> usize {
    o.get::<Option<usize>>("groups").unwrap_or(1)
}

fn interpolate(o: &Operation) -> Interpolate {
    let options = match o.get::<Option<Vec<usize>>>("size") {
        Some(size) => Interpolate::size(size),
        None => Interpolate::scale_factors(o.get::<Vec<f64>>("scale_factor")),
    };
    let mode = match &*o.get::<String>("mode") {
        "nearest" => InterpolateMode::Nearest,
        "nearest-exact" => InterpolateMode::NearestExact,
        "linear" | "bilinear" | "trilinear" => InterpolateMode::Linear,
        "bicubic" => InterpolateMode::Cubic,
        "area" => InterpolateMode::Area,
        other => panic!("the mode `{other}` is unknown"),
    };
    (options.mode(mode).align_corners(flag(o, "align_corners")).antialias(flag(o, "antialias")))
        .recompute_scale_factor(flag(o, "recompute_scale_factor"))
}

fn grid_sample(o: &Operation) -> GridSample {
    let mode = match &*o.get::<String>("mode") {
        "bilinear" => GridMode::Linear,
        "nearest" => GridMode::Nearest,
        "bicubic" => GridMode::Cubic,
        other => panic!("the mode `{other}` is unknown"),
    };
    let padding = match &*o.get::<String>("padding_mode") {
        "zeros" => GridPadding::Zeros,
        "border" => GridPadding::Border,
        "reflection" => GridPadding::Reflection,
        other => panic!("the padding `{other}` is unknown"),
    };
    GridSample::new().mode(mode).padding_mode(padding).align_corners(flag(o, "align_corners"))
}

fn pad_mode(name: &str) -> PadMode {
    match name {
        "zeros" | "constant" => PadMode::Zeros,
        "reflect" => PadMode::Reflect,
        "replicate" => PadMode::Replicate,
        "circular" => PadMode::Circular,
        other => panic!("the padding `{other}` is unknown"),
    }
}

fn padded_conv(o: &Operation) -> Conv {
    let options = Conv::new().stride(setting(o, "stride", 1)).dilation(setting(o, "dilation", 1));
    let options =
        options.groups(groups(o)).padding_mode(pad_mode(&o.get::<String>("padding_mode")));
    match o.get::<serde_json::Value>("padding") == "same" {
        true => options.padding_same(),
        false => options.padding(o.lengths("padding")),
    }
}

fn conv_transpose(o: &Operation) -> ConvTranspose {
    ConvTranspose::new()
        .stride(setting(o, "stride", 1))
        .padding(setting(o, "padding", 0))
        .output_padding(setting(o, "output_padding", 0))
        .dilation(setting(o, "dilation", 1))
        .groups(groups(o))
}

fn pool(o: &Operation) -> Pool {
    let options = Pool::new(o.lengths("kernel_size"))
        .stride(o.lengths("stride"))
        .padding(setting(o, "padding", 0))
        .dilation(setting(o, "dilation", 1))
        .ceil_mode(flag(o, "ceil_mode"))
        .count_include_pad(o.get::<Option<bool>>("count_include_pad").unwrap_or(true));
    o.get::<Option<usize>>("divisor_override").into_iter().fold(options, Pool::divisor_override)
}

fn unfold(o: &Operation) -> Unfold {
    Unfold::new(o.lengths("kernel_size"))
        .stride(setting(o, "stride", 1))
        .padding(setting(o, "padding", 0))
        .dilation(setting(o, "dilation", 1))
}
