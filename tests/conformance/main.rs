//! Runs cases with PyTorch's results on every device: once as they are, and once under shrunken
//! limits with freed memory filled with NaN.
//!
//! `TIGHTROPE_CASES` names a folder of `*.jsonl` cases; the default is the project's own. With
//! `TIGHTROPE_CUDA_STRIDE=N`, CUDA takes every N-th case and the first of each operator, because the
//! simulated driver has to build each kernel three times. `docs/testing.md` has the format.

#[path = "../support/mod.rs"]
mod support;

mod case;
mod operators;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use case::Case;
use support::compare;
use tightrope::{Device, DeviceKind};

fn load_cases() -> Vec<Case> {
    let own = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/conformance/cases");
    let folder = std::env::var_os("TIGHTROPE_CASES").map_or_else(own, PathBuf::from);
    let entries =
        std::fs::read_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
    files.sort();

    let mut cases = Vec::new();
    for file in files {
        let text = std::fs::read_to_string(&file).unwrap();
        for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
            cases.push(
                serde_json::from_str(line)
                    .unwrap_or_else(|error| panic!("{}:{number}: {error}", file.display())),
            );
        }
    }
    assert!(!cases.is_empty(), "{} has no cases", folder.display());
    cases
}

fn sample(cases: &[Case], kind: DeviceKind) -> Vec<&Case> {
    let stride = std::env::var("TIGHTROPE_CUDA_STRIDE").ok().filter(|_| kind == DeviceKind::Cuda);
    let stride: usize = stride.map_or(1, |stride| stride.parse().unwrap());
    let mut seen = HashSet::new();
    let mut is_chosen = |(position, case): &(usize, &Case)| {
        let new_operators = case.program.iter().filter(|step| seen.insert(step.op.clone())).count();
        new_operators > 0 || position.is_multiple_of(stride)
    };
    cases.iter().enumerate().filter(|entry| is_chosen(entry)).map(|(_, case)| case).collect()
}

/// A panic is a failure of one case, and the others still run.
fn verdict(case: &Case, device: &Device) -> Result<(), String> {
    catch_unwind(AssertUnwindSafe(|| pollster::block_on(case.check(device))))
        .unwrap_or_else(|_| Err("it panicked".into()))
}

fn failures(cases: &[&Case], kind: DeviceKind) -> Vec<String> {
    let [plain, shrunken] =
        [support::on(kind), support::shrunken(kind)].map(|builder| builder.open().unwrap());
    let failure = |case: &&Case| {
        let shrunken =
            || verdict(case, &shrunken).map_err(|why| format!("under shrunken limits, {why}"));
        verdict(case, &plain)
            .and_then(|()| shrunken())
            .err()
            .map(|why| format!("{kind} fails {}: {why}", case.name))
    };
    cases.iter().filter_map(failure).collect()
}

#[test]
fn every_device_gives_pytorchs_results() {
    let cases = load_cases();
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(8));
    let mut failed = 0;
    for &kind in support::kinds() {
        let cases = sample(&cases, kind);
        let failures: Vec<String> = std::thread::scope(|scope| {
            let shares = cases.chunks(cases.len().div_ceil(threads));
            let running: Vec<_> =
                shares.map(|share| scope.spawn(move || failures(share, kind))).collect();
            running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        failures.iter().for_each(|failure| println!("{failure}"));
        println!("\n{kind}: {} passed, {} failed", cases.len() - failures.len(), failures.len());
        failed += failures.len();
    }
    assert_eq!(failed, 0);
}

#[test]
fn wrong_answers_and_unknown_operators_fail() {
    let check = |op: &str, output: f32, gradient: f32| {
        let tensor = |x: f32| serde_json::json!({ "dtype": "f32", "shape": [1], "data": [x] });
        let case = serde_json::json!({
            "inputs": [tensor(2.0)], "program": [{ "op": op, "in": [0] }],
            "output": tensor(output), "cotangent": tensor(3.0), "grads": [tensor(gradient)],
        });
        verdict(&serde_json::from_value(case).unwrap(), &Device::cpu())
    };
    assert_eq!(check("neg", -2.0, -3.0), Ok(()));
    assert!(check("neg", -2.002, -3.0).unwrap_err().starts_with("the output"));
    assert!(check("neg", -2.0, 3.0).unwrap_err().starts_with("gradient 0"));
    assert_eq!(check("fft", -2.0, -3.0), Err("the operator `fft` is unknown".into()));
}
