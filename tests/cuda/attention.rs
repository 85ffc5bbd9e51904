//! Attention at the widths of real models, each of which has its own tiling.

use tightrope::{Attention, Device, DeviceKind, Step, Tensor};

use crate::simulator;
use crate::support::*;

/// The output and its gradients, causal and with every other option if `is_elaborate`.
pub fn passes(device: &Device, length: usize, width: usize, is_elaborate: bool) -> Step {
    let wave = |shape: &[usize], pitch: f32| {
        Tensor::from_fn(device, shape, move |at| (pitch * (at * at % 1009) as f32).sin())
    };
    let [q, k, v, upstream] = [(2, 1.0), (1, 2.0), (1, 3.0), (2, 4.0)]
        .map(|(heads, pitch)| wave(&[heads, length, width], pitch));
    let mut options = Attention::new().causal(true);
    if is_elaborate {
        let ids = Tensor::from_fn(device, [length], move |at| i32::from(at > length / 2));
        options = options.documents(&ids).mask(&wave(&[length, length], 5.0)).dropout(0.25);
    }
    device.set_seed(0);
    let output = q.attention(&k, &v, options);
    let gradients = (&output * upstream).sum(..).grad([&q, &k, &v]).unwrap();
    gradients.iter().fold(Step::new(device).output(&output), Step::output)
}

#[test]
fn wide_heads_agree_with_the_decomposition() {
    let Some(_) = simulator() else { return };
    let fused = on(DeviceKind::Cuda).scrub_freed_memory(true).open().unwrap();
    let decomposed = on(DeviceKind::Cpu).optimize(false).open().unwrap();
    for width in [64, 128, 256] {
        let [got, want] =
            [&fused, &decomposed].map(|device| passes(device, 70, width, false).run().unwrap());
        for (got, want) in got.iter().zip(&want) {
            assert_eq!(mismatch(&values(got), &values(want), 1e-4, 1e-5), None, "width {width}");
        }
    }
}
