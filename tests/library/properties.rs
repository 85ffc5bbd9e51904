//! What must hold for any program. `TIGHTROPE_SEEDS` sets how many are tried.

use tightrope::{Bytes, Device, DeviceBuilder, DeviceKind, Offload, Param, Step, Tensor};

use crate::random_program::{Program, Random};
use crate::support::*;

fn seeds() -> u64 {
    std::env::var("TIGHTROPE_SEEDS").map_or(400, |count| count.parse().unwrap())
}

/// The gradients that exist, with their directions.
fn gradients(program: &Program, loss: &Tensor) -> Vec<(Tensor, Tensor)> {
    let both = program.inputs.iter().zip(&program.directions);
    both.filter_map(|(input, direction)| {
        Some((loss.grad([input]).ok()?.remove(0), direction.clone()))
    })
    .collect()
}

/// The last value, and the gradients too if the program is smooth: at a kink they depend on rounding.
fn results(program: &Program, smooth: bool) -> Vec<Tensor> {
    let gradients = if smooth { gradients(program, &program.loss()) } else { Vec::new() };
    gradients
        .into_iter()
        .map(|(gradient, _)| gradient)
        .chain(program.values.last().cloned())
        .collect()
}

/// The results when each operator is read, and so computed, on its own.
fn plain(device: &Device, seed: u64, smooth: bool) -> Vec<Vec<f32>> {
    let program = Program::new(device, seed, smooth, 0.0);
    program.values.iter().for_each(|value| drop(values(value)));
    results(&program, smooth).iter().map(values).collect()
}

/// The results from one plan, whose peak is checked against the ledger.
fn fused(device: &Device, seed: u64, smooth: bool) -> tightrope::Result<Vec<Vec<f32>>> {
    let results = results(&Program::new(device, seed, smooth, 0.0), smooth);
    // The gradients are added to parameters, so that updates in place are covered too.
    let zeros = |result: &Tensor| Param::new(Tensor::from_fn(device, result.shape(), |_| 0.0));
    let (last, gradients) = results.split_last().unwrap();
    let params: Vec<Param> = gradients.iter().map(zeros).collect();
    let updates = params.iter().zip(gradients);
    let step = updates.fold(Step::new(device).output(last), |step, (param, gradient)| {
        step.update(param, gradient + param)
    });
    let planned = step.plan()?.peak_bytes();
    let outputs = step.run()?;
    assert_eq!(device.memory().peak_bytes, planned, "seed {seed}");
    Ok(params.iter().map(Param::tensor).chain(outputs).map(|tensor| values(&tensor)).collect())
}

/// Runs with room to spare, with the least, and with a random amount between.
fn assert_agrees(builder: &DeviceBuilder, seed: u64, smooth: bool, expected: &[Vec<f32>]) {
    let run = |bytes: u64| {
        fused(&builder.clone().budget(Bytes::new(bytes)).open().unwrap(), seed, smooth)
    };
    let refusal = run(0).unwrap_err();
    let least = refusal.fits_in_bytes().unwrap_or_else(|| panic!("seed {seed}: {refusal}"));
    for budget in [1 << 30, least, least + Random(seed).below(20_000) as u64] {
        let results = run(budget).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(results.len(), expected.len());
        for (got, want) in results.iter().zip(expected) {
            assert_eq!(
                mismatch(got, want, 2e-4, 1e-4),
                None,
                "seed {seed} in {budget} bytes, {builder:?}"
            );
        }
    }
}

#[test]
fn fused_split_recomputed_and_offloaded_equals_plain() {
    let reference = Device::cpu();
    // Seed 1542 reads through two paddings that depend on the same loop.
    for seed in (0..seeds()).chain([1542]) {
        let smooth = seed % 4 != 0;
        let expected = plain(&reference, seed, smooth);
        // GPUs compile each kernel, so they take a sample.
        for &kind in kinds().iter().filter(|&&kind| kind == DeviceKind::Cpu || seed % 67 == 0) {
            let tier = if seed % 2 == 0 { Offload::Host } else { Offload::Disk };
            for builder in [on(kind), shrunken(kind)] {
                assert_agrees(&builder, seed, smooth, &expected);
                assert_agrees(&builder.clone().offload(tier), seed, smooth, &expected);
                let [without, with] = [Offload::None, tier].map(|tier| {
                    let device = builder.clone().offload(tier).open().unwrap();
                    device
                        .plan(&results(&Program::new(&device, seed, smooth, 0.0), smooth))
                        .unwrap()
                        .peak_bytes()
                });
                assert_eq!(with, without, "seed {seed}: a tier changed an ample plan");
            }
        }
    }
}

/// The derivative of `loss` along the program's directions.
fn slope(program: &Program, loss: &Tensor) -> Tensor {
    let terms = gradients(program, loss)
        .into_iter()
        .map(|(gradient, direction)| (gradient * direction).sum(..));
    terms.fold(loss.zeros_like(), |sum, term| sum + term)
}

fn assert_matches_finite_differences(seeds: u64, function: fn(&Program) -> Tensor) {
    const STEP: f32 = 0.01;
    let device = Device::cpu();
    for seed in 0..seeds {
        let at = |shift: f32| {
            f64::from(function(&Program::new(&device, seed, true, shift)).item::<f32>().unwrap())
        };
        // The five-point stencil, whose own error is far below f32's rounding.
        let numeric = (8.0 * (at(STEP) - at(-STEP)) - (at(2.0 * STEP) - at(-2.0 * STEP)))
            / f64::from(12.0 * STEP);
        let program = Program::new(&device, seed, true, 0.0);
        let exact = f64::from(slope(&program, &function(&program)).item::<f32>().unwrap());
        let tolerance = 2e-3 * (1.0 + exact.abs()) + 1e-4 * at(0.0).abs();
        assert!(
            (exact - numeric).abs() <= tolerance,
            "seed {seed}: {exact}, but differences give {numeric}"
        );
    }
}

#[test]
fn gradients_agree_with_finite_differences() {
    assert_matches_finite_differences(seeds(), |program| program.loss());
}

#[test]
fn gradients_of_gradients_agree_with_finite_differences() {
    assert_matches_finite_differences(seeds() / 4, |program| slope(program, &program.loss()));
}
