//! Plans that follow a model's structure: repeated blocks, loops and tiled attention.

use tightrope::models::{Llama, LlamaConfig};
use tightrope::optim::AdamW;
use tightrope::{
    Attention, Bytes, Device, DeviceKind, ErrorKind, Hint, Limits, Offload, Step, Tensor,
};

use crate::support::*;

const BLOCKS: usize = 20;
const TOKENS: usize = 83;

/// The loss of a small transformer, and the gradients of its weights.
fn transformer(device: &Device) -> Vec<Tensor> {
    let noise = |shape: [usize; 2], seed: usize| {
        Tensor::from_fn(device, shape, move |at| ((at * at % 1009 + 31 * seed) as f32).sin() / 8.0)
    };
    let weights: Vec<Tensor> = (0..4 * BLOCKS).map(|seed| noise([32, 32], seed)).collect();
    let block = |x: Tensor, weights: &[Tensor]| {
        let [q, k, v] =
            [0, 1, 2].map(|n| x.matmul(&weights[n]).reshape([TOKENS, 2, 16]).transpose(0, 1));
        let mixed = q.attention(&k, &v, Attention::new().causal(true)).transpose(0, 1);
        mixed.reshape([TOKENS, 32]).matmul(&weights[3]).tanh() + x
    };
    let loss = weights.chunks(4).fold(noise([TOKENS, 32], 99), block).square().mean(..);
    [loss.grad(&weights).unwrap(), vec![loss]].concat()
}

#[test]
fn blocks_loops_and_tiled_attention_give_the_plain_values_at_the_planned_peak() {
    let printed = printed_by_own_process("export TIGHTROPE_DUMP=tile,roll", || {
        let plain = on(DeviceKind::Cpu).optimize(false).open().unwrap();
        let want: Vec<Vec<f32>> = transformer(&plain).iter().map(values).collect();
        let mut limits = Limits::default();
        limits.binding_bytes = 4096;
        for &kind in kinds() {
            let device = with_room(kind, Offload::None, 1800 << 10).limits(limits).open().unwrap();
            let results = transformer(&device);
            let step = results.iter().fold(Step::new(&device), Step::output);
            eprintln!("== on {kind}");
            let plan = step.plan().unwrap();
            let got = step.run().unwrap();
            assert_eq!(device.memory().peak_bytes, plan.peak_bytes());
            assert!(plan.recomputed_flops() > 0, "the budget is tight");
            got.iter().zip(&want).for_each(|(got, want)| assert_close(&values(got), want, 1e-4));

            let trace = plan.trace();
            let kernels = trace.events.iter().filter_map(|event| event.kernel);
            let fused = kernels.filter(|&id| trace.kernels[id].name.starts_with("attention#"));
            assert!(fused.count() >= 3 * BLOCKS * 6, "each pass has the tiles of a triangle");
        }
    });
    let Some(printed) = printed else { return };
    let dumps: Vec<&str> = printed.split("== on ").skip(1).collect();
    assert_eq!(dumps.len(), kinds().len());
    for dump in dumps {
        let tiling = dump.split("== after tile").nth(1).unwrap().split("==").next().unwrap();
        let patterns = tiling.lines().filter_map(|line| line.split_once(": pattern "));
        let patterns: Vec<usize> = patterns.map(|(_, number)| number.parse().unwrap()).collect();
        assert!(3 * patterns.iter().max().unwrap() < patterns.len(), "blocks share patterns");
        assert!(dump.contains(" times, changing "), "it has a loop");
    }
}

#[test]
fn a_dump_of_an_unknown_pass_is_an_error_that_lists_the_passes() {
    in_own_process("export TIGHTROPE_DUMP=fuse,fusion", || {
        let device = Device::cpu();
        let error = device.plan([&(Tensor::ones(&device, [2]) + 1.0)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error.to_string().contains(r#""fusion", which is neither `all` nor one of capture"#)
        );
    });
}

#[test]
fn a_long_context_plans_with_little_effort_and_few_launches() {
    let config = r#"{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "max_position_embeddings": 131072}"#;
    for (length, budget) in [(32_768, 4 << 30), (30_011, 3_987_654_321)] {
        let device = on(DeviceKind::Cpu).budget(Bytes::new(budget)).offload(Offload::Disk);
        let device = device.offload_cap(Bytes::gib(1000)).open().unwrap();
        let model = Llama::new(&device, LlamaConfig::from_json(config).unwrap()).unwrap();
        let tokens = Tensor::from_fn(&device, [1, length], |_| 0);
        let plan = AdamW::new(&model).plan(|| model.loss(&tokens, &tokens)).unwrap();
        let effort = device.counters().planning_effort;
        assert!(plan.peak_bytes() <= budget && plan.launches() < 50_000, "{}", plan.launches());
        assert!((1..1 << 22).contains(&effort), "{effort}");
    }
}

#[test]
fn a_mask_that_is_never_to_be_stored_is_fused_into_the_scores() {
    let device = Device::cpu();
    let x = Tensor::from_fn(&device, [2, 40, 8], |at| (at as f32).sin());
    let positions = Tensor::arange(&device, 0..40) * 0.1;
    let bias = -(positions.unsqueeze(0) - positions.unsqueeze(1)).abs();
    let attend = |bias: &Tensor| x.attention(&x, &x, Attention::new().mask(bias));
    assert_close(&values(&attend(&bias.hint(Hint::NeverStore))), &values(&attend(&bias)), 1e-5);

    let error = device.plan([&attend(&bias).hint(Hint::NeverStore).sum(..)]).unwrap_err();
    assert!(error.to_string().starts_with("the f32[2, 40, 8] tensor"), "{error}");
}
