//! 16-bit storage, and mixed precision.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tightrope::nn::{Conv1d, Linear, Module};
use tightrope::optim::{AdamW, Sgd};
use tightrope::{
    Attention, Conv, DType, Device, DeviceKind, ErrorKind, Offload, Param, Role, Step, Tensor,
    autocast, bf16, f16, invertible,
};

use crate::support::*;

const NARROW: [DType; 2] = [DType::BF16, DType::F16];

fn data(device: &Device, shape: impl AsRef<[usize]>, salt: usize) -> Tensor {
    Tensor::from_fn(device, shape, move |at| ((at + salt) * 7919 % 1009) as f32 / 1009.0 - 0.5)
}

/// What is really stored, read past every kernel.
fn stored(tensor: &Tensor) -> Vec<f32> {
    match tensor.dtype() {
        DType::BF16 => tensor.to_vec::<bf16>().unwrap().into_iter().map(f32::from).collect(),
        DType::F16 => tensor.to_vec::<f16>().unwrap().into_iter().map(f32::from).collect(),
        _ => values(tensor),
    }
}

fn bits(numbers: impl IntoIterator<Item = f32>) -> Vec<u32> {
    numbers.into_iter().map(|x| if x.is_nan() { u32::MAX } else { x.to_bits() }).collect()
}

#[test]
fn conversions_round_to_the_nearest_even_on_every_device() {
    // Every exponent that f16 has and more, each with ties, near ties and carries for both types.
    let fractions =
        [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x8000, 0x1_8000, 0x7f_efff, 0x7f_f000, 0x7f_ffff];
    let exponents = (100..145).chain([1, 254, 255]);
    let words = exponents.flat_map(|e: u32| fractions.map(|f| (e % 2) << 31 | e << 23 | f));
    let numbers: Vec<f32> = words.chain([0]).map(f32::from_bits).collect();
    let roundings: [fn(f32) -> f32; 2] =
        [|x| bf16::from_f32(x).into(), |x| f16::from_f32(x).into()];
    for device in devices() {
        for (dtype, round) in NARROW.into_iter().zip(roundings) {
            let want = bits(numbers.iter().map(|&x| round(x)));
            let narrow = floats(&device, &numbers, [numbers.len()]).cast(dtype);
            assert_eq!(bits(values(&narrow.cast(DType::F32))), want, "{dtype}, fused");
            let narrow = narrow.eval().unwrap();
            assert_eq!(bits(stored(&narrow)), want, "{dtype}, stored");
            assert_eq!(bits(values(&narrow.cast(DType::F32))), want, "{dtype}, loaded");
        }
    }
}

#[test]
fn a_half_precision_sum_neither_stalls_nor_overflows() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let ones = |len: usize| Tensor::from_vec(&device, vec![f16::ONE; len], [len]);
        assert_eq!(values(&ones(70_000).mean(0)), [1.0]);
        assert_eq!(values(&ones(4096).sum(0)), [4096.0]);
    }
    for device in devices() {
        // Tiny limits cut this product along its depth, and 256 + 1 is 256 in bf16.
        let ones = Tensor::from_vec(&device, vec![bf16::ONE; 1024], [1024]);
        let small = Tensor::from_fn(&device, [1024], |at| {
            bf16::from_f32(if at == 0 { 4096.0 } else { 0.125 })
        });
        assert_eq!(stored(&autocast(DType::BF16, || ones.matmul(&small))), [4224.0]);
    }
}

#[test]
fn views_and_gathers_keep_the_type_and_take_half_the_memory() {
    for device in devices() {
        let x = Tensor::from_fn(&device, [31, 17], |at| f16::from_f32(at as f32)).eval().unwrap();
        assert_eq!(device.memory().live_bytes, 31 * 17 * 2);
        let rows = integers(&device, &[30, 0, 7], [3]);
        let rearrange = |x: &Tensor| {
            let picked = x.index_select(0, &rows).pad(1, 1, 0);
            Tensor::cat([&picked.t(), &x.narrow(0, 3, 18).narrow(1, 1, 2)], 1)
        };
        assert_eq!(rearrange(&x).dtype(), DType::F16);
        assert_eq!(stored(&rearrange(&x)), values(&rearrange(&x.cast(DType::F32))));
        assert_eq!((&x + &x).dtype(), DType::F32);
        assert_eq!(x.narrow(0, 1, 1).narrow(1, 0, 1).show().unwrap(), "[[17.0000]]");
    }
}

#[test]
fn joining_does_not_round_a_gradient() {
    let device = Device::cpu();
    for dtype in NARROW {
        let [a, b] =
            [2, 1].map(|length| Tensor::ones(&device, [length]).cast(dtype).eval().unwrap());
        let loss = (Tensor::cat([&a, &b], 0) * floats(&device, &[1.001, 2.001, 3.001], [3])).sum(0);
        let gradients = loss.grad([&a, &b]).unwrap();
        assert_eq!(values(&Tensor::cat(&gradients, 0)), [1.001, 2.001, 3.001]);
    }
}

#[test]
fn products_of_any_widths_equal_those_of_the_widened_factors() {
    let check = |device: &Device, [m, k, n]: [usize; 3], [left, right]: [DType; 2]| {
        let a = data(device, [2, m, k], 0).cast(left).eval().unwrap();
        let b = data(device, [2, n, k], 1).cast(right).eval().unwrap().t();
        let wide = |x: &Tensor| x.cast(DType::F32).eval().unwrap();
        let want = values(&wide(&a).matmul(wide(&b)));
        assert_close(&values(&a.matmul(&b)), &want, 1e-5);
        assert_close(&stored(&autocast(DType::BF16, || a.matmul(&b))), &want, 1.0 / 256.0);
    };
    for device in devices() {
        check(&device, [9, 21, 11], [DType::BF16, DType::F16]);
    }
    // Larger than the panels that the CPU widens at once.
    check(&Device::cpu(), [515, 520, 530], [DType::F32, DType::BF16]);
    check(&Device::cpu(), [1, 600, 513], [DType::F16, DType::F32]);
}

#[test]
fn odd_sizes_are_updated_in_place_and_offloaded_exactly() {
    for &kind in kinds() {
        let device = offloading(kind, Offload::Host, 8 << 10);
        let count = |at: usize| (at % 200) as f32;
        let w =
            Param::new(Tensor::from_fn(&device, [7, 1025], move |at| bf16::from_f32(count(at))));
        for _ in 0..2 {
            let raised = (w.tensor() + 1.0).cast(DType::BF16);
            Step::new(&device).update(&w, raised).run().unwrap();
        }
        assert_eq!(device.memory().offloaded_bytes, 7 * 1025 * 2);
        assert_eq!(stored(&w.tensor()), Vec::from_iter((0..7 * 1025).map(|at| count(at) + 2.0)));
    }
}

#[test]
fn an_unchanged_value_streams_from_its_file_and_an_updated_one_does_not() {
    let device = offloading(DeviceKind::Cpu, Offload::Disk, 16 << 10);
    let loaded = Arc::new(AtomicUsize::new(0));
    let counter = loaded.clone();
    let w =
        Param::new(Tensor::from_loader(&device, [64, 1024], DType::BF16, move |first, bytes| {
            counter.fetch_add(bytes.len(), Relaxed);
            for (element, at) in bytes.chunks_mut(2).zip(first..) {
                element.copy_from_slice(&bf16::from_f32((at / 1024) as f32).to_le_bytes());
            }
            Ok(())
        }));
    let sums = || values(&w.tensor().mean(1));
    assert_eq!([sums(), sums()].concat(), Vec::from_iter((0..128).map(|at| (at % 64) as f32)));
    assert_eq!((loaded.load(Relaxed), device.memory().peak_offloaded_bytes), (2 * (128 << 10), 0));

    Step::new(&device).update(&w, (w.tensor() * 2.0).cast(DType::BF16)).run().unwrap();
    assert_eq!(sums()[63], 126.0);
    assert_eq!(
        (loaded.load(Relaxed), device.memory().offloaded_bytes),
        (3 * (128 << 10), 128 << 10)
    );
}

#[test]
fn mixed_precision_gradients_are_close_to_f32s() {
    for device in
        kinds().iter().filter(|&&kind| kind != DeviceKind::Cuda).map(|&kind| shrunken(kind))
    {
        let device = device.open().unwrap();
        let (x, filters, w) =
            (data(&device, [2, 3, 12], 0), data(&device, [8, 3, 3], 1), data(&device, [8, 8], 2));
        let gradients = |dtype: DType| {
            let loss = autocast(dtype, || {
                let h = (&x * 2.0).conv1d(&filters, Conv::new().padding(1)).t().tanh();
                h.matmul(&w).attention(&h, &h, Attention::new().causal(true)).square().mean(..)
            });
            loss.grad([&filters, &w]).unwrap().iter().map(values).collect::<Vec<_>>()
        };
        let want = gradients(DType::F32);
        for (dtype, tolerance) in NARROW.into_iter().zip([3e-2, 4e-3]) {
            for (got, want) in gradients(dtype).iter().zip(&want) {
                assert_close(got, want, tolerance);
                assert_ne!(got, want);
            }
        }
    }
}

#[test]
fn einsum_follows_autocast_and_copies_no_weight() {
    let device = Device::cpu();
    let (x, w) = (data(&device, [4, 256], 0), data(&device, [256, 256], 1));
    let w = w.cast(DType::BF16).eval().unwrap();
    let [got, want] =
        autocast(DType::BF16, || [Tensor::einsum("ij,kj->ik", [&x, &w]), x.matmul(w.t())]);
    let [peak, least] = [&got, &want].map(|y| device.plan([y]).unwrap().peak_bytes());
    assert_eq!((got.dtype(), peak), (DType::BF16, least));
    assert_eq!(stored(&got), stored(&want));
}

#[test]
fn scatters_inverses_and_running_means_take_floats_of_any_width() {
    let device = Device::cpu();
    let wide = floats(&device, &[1.0, 2.0], [2]);
    for dtype in NARROW {
        let (x, index) = (wide.cast(dtype).eval().unwrap(), integers(&device, &[1, 1], [2]));
        assert_eq!(values(&wide.scatter_add(0, &index, &x)), [1.0, 5.0]);
        assert_eq!(values(&x.scatter_add(0, &index, &wide)), [1.0, 5.0]);

        let [y] = invertible([&x], |[x]| [x.square()], |[y]| [y.sqrt()]);
        assert_eq!(values(&y.sum(0).grad([&x]).unwrap()[0]), [2.0, 4.0]);

        let (w, mean) = (Param::new(wide.clone()), Param::new(x));
        let loss = || w.tensor().with_running_mean(&mean, &(&wide * 3.0), 0.5).sum(0);
        drop(AdamW::new(&w).step(loss).unwrap());
        assert_eq!((mean.tensor().dtype(), stored(&mean.tensor())), (dtype, vec![2.0, 4.0]));
    }
}

#[test]
fn mixed_precision_halves_the_activations_and_copies_no_weight() {
    let device = on(DeviceKind::Cpu).open().unwrap();
    let layers: Vec<Linear> = (0..8).map(|_| Linear::new(&device, 256, 256)).collect();
    let x = data(&device, [4096, 256], 0);
    let [wide, narrow] = [DType::F32, DType::BF16].map(|dtype| {
        let forward = || layers.iter().fold(x.clone(), |x, layer| layer.forward(&x).gelu());
        let plan = AdamW::new(&layers).plan(|| autocast(dtype, forward).square().mean(..)).unwrap();
        plan.trace().requested_bytes_of(Role::Activation).into_iter().max().unwrap()
    });
    assert!(narrow <= wide / 2 + 1024, "{narrow} against {wide}");
}

#[test]
fn an_optimizer_never_rounds_an_update_away() {
    for dtype in NARROW {
        let ones = Tensor::ones(&Device::cpu(), [1]).cast(dtype);
        let w = Param::new(ones.clone());
        let (mut optimizer, loss) = (Sgd::new(&w).lr(1e-4), || w.tensor().sum(0));
        for error in [optimizer.step(loss).unwrap_err(), optimizer.accumulate(loss).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains("`unfreeze` it"), "{error}");
        }
        w.unfreeze();
        drop(optimizer.step(loss).unwrap());
        assert_eq!(values(&w.tensor()), [0.9999]);

        drop(optimizer.accumulate(loss).unwrap());
        w.set(ones);
        assert_eq!(optimizer.apply().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_bias_does_not_widen_a_convolution_under_autocast() {
    let x = data(&Device::cpu(), [1, 2, 5], 0);
    let layer = Conv1d::new(x.device(), 2, 3, 2, Conv::new());
    let y = autocast(DType::BF16, || layer.forward(&x));
    assert_eq!(y.dtype(), DType::BF16);
    assert_close(&stored(&y), &values(&layer.forward(&x)), 1e-2);
}
