//! The `tightrope` command, on a tiny model folder.

use std::process::Command;

use serde_json::{Value, json};
use tightrope::models::{Gpt2, Gpt2Config};
use tightrope::nn::Module;
use tightrope::optim::AdamW;
use tightrope::{Device, Tensor};

use crate::files::{f32_entry, write_safetensors};
use crate::support::*;

const CONFIG: &str = r#"{"model_type": "gpt2", "vocab_size": 10, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}"#;

pub struct Run {
    pub status: i32,
    pub records: Vec<Value>,
    pub stdout: String,
    pub stderr: String,
}

pub fn tightrope(directory: &std::path::Path, arguments: &str) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tightrope"));
    command.args(arguments.split_whitespace()).current_dir(directory);
    let output =
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", directory).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let lines = stdout.lines().filter(|_| arguments.contains("--json"));
    let records = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    Run { status: output.status.code().unwrap(), records, stdout, stderr }
}

/// A model whose tokens are the ten digits, and a text of 100 of them.
struct Folder {
    directory: tempfile::TempDir,
    model: Gpt2,
    tokens: Vec<i32>,
}

impl Folder {
    fn new() -> Self {
        let config = Gpt2Config::from_json(CONFIG).unwrap().with_dropout(0.0);
        let folder = Self {
            directory: tempfile::tempdir().unwrap(),
            model: Gpt2::new(&Device::cpu(), config).unwrap(),
            tokens: (0..100).map(|n| n * n / 7 % 10).collect(),
        };
        let entries: Vec<_> = (folder.model.named_params().iter())
            .map(|(name, param)| f32_entry(name, param.tensor().shape(), &values(&param.tensor())))
            .collect();
        write_safetensors(&folder.directory.path().join("model.safetensors"), &entries);
        let vocab: serde_json::Map<String, Value> =
            (0..10).map(|n| (n.to_string(), json!(n))).collect();
        let tokenizer = json!({
            "pre_tokenizer": { "type": "Whitespace" },
            "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "0" },
        });
        folder.write("tokenizer.json", tokenizer.to_string());
        folder.write("config.json", CONFIG);
        folder
            .write("text", folder.tokens.iter().map(i32::to_string).collect::<Vec<_>>().join("\n"));
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.directory.path().join(name), contents).unwrap();
    }

    fn finetune(&self, arguments: &str) -> Run {
        let defaults = ["--model .", "--text text", "--device cpu"];
        let missing = defaults
            .into_iter()
            .filter(|option| !arguments.contains(option.split(' ').next().unwrap()));
        tightrope(
            self.directory.path(),
            &format!("finetune {arguments} {}", missing.collect::<Vec<_>>().join(" ")),
        )
    }

    fn losses(&self, arguments: &str) -> Vec<f32> {
        let run = self.finetune(&format!("--json {arguments}"));
        assert_eq!(run.status, 0, "{}", run.stderr);
        for (record, step) in run.records.iter().zip(1..) {
            assert_eq!(
                (&record["step"], &record["peak_bytes"]),
                (&json!(step), &record["planned_bytes"])
            );
            assert!(record["seconds"].as_f64().unwrap() > 0.0);
        }
        run.records.iter().map(|record| record["loss"].as_f64().unwrap() as f32).collect()
    }
}

#[test]
fn finetune_takes_windows_in_order_and_wraps_round() {
    let folder = Folder::new();
    let losses = folder.losses("--no-shuffle --dropout 0 --lr 0.01 --batch 5 --steps 3");
    let (device, mut optimizer) =
        (folder.model.params()[0].tensor().device().clone(), AdamW::new(&folder.model).lr(0.01));
    let expected = [0, 40, 0].map(|start| {
        let [x, y] = [0, 1].map(|shift| {
            Tensor::from_vec(&device, folder.tokens[start + shift..][..40].to_vec(), [5, 8])
        });
        optimizer.step(|| folder.model.loss(&x, &y)).unwrap().item().unwrap()
    });
    assert_close(&losses, &expected, 1e-6);
}

#[test]
fn accumulation_offload_and_a_loose_clip_change_no_loss() {
    let folder = Folder::new();
    let losses =
        |options: &str| folder.losses(&format!("--no-shuffle --dropout 0 --lr 0.01 {options}"));
    for options in [
        "--batch 2 --accumulate 2",
        "--clip 1000",
        "--budget 12KiB --offload-dir .",
        "--budget 12KiB --offload host",
    ] {
        assert_close(&losses(options), &losses(""), 1e-4);
    }
    assert_ne!(losses("--clip 1e-9")[1], losses("")[1]);
    for (options, status, cause) in [
        ("--offload-dir missing", 1, "cannot offload to missing"),
        ("--offload-cap 1KiB", 3, "offload tier is full"),
    ] {
        let run = folder.finetune(&format!("--budget 12KiB {options}"));
        assert!(run.status == status && run.stderr.contains(cause), "{}", run.stderr);
    }
}

#[test]
fn the_seed_decides_shuffling_and_dropout() {
    let folder = Folder::new();
    assert_eq!(folder.losses("").len(), 3, "the default is one pass");
    for varied in ["--dropout 0", "--no-shuffle"] {
        let [a, again, b] = [1, 1, 2].map(|seed| folder.losses(&format!("{varied} --seed {seed}")));
        assert!(a == again && a != b, "{varied}: {a:?} {again:?} {b:?}");
    }
}

#[test]
fn a_dry_run_needs_no_weights_and_predicts_the_peak() {
    let folder = Folder::new();
    let peak = folder.finetune("--json --steps 1").records[0]["peak_bytes"].clone();
    assert!(folder.finetune("--steps 1").stdout.contains("tokens/s"));
    std::fs::remove_file(folder.directory.path().join("model.safetensors")).unwrap();
    let [plan] = &folder.finetune("--json --dry-run").records[..] else {
        panic!("one record is expected")
    };
    assert_eq!(
        [&plan["planned_bytes"], &plan["recomputed_flops"], &plan["uploaded_bytes"]],
        [&peak, &json!(0), &json!(256)]
    );
    assert!(plan["flops"].as_u64().unwrap() > 0 && plan["plan_seconds"].is_f64());
}

#[test]
fn a_refusal_exits_with_3_and_its_suggestion_works() {
    let folder = Folder::new();
    let refused = folder.finetune("--json --budget 1KiB --offload none");
    assert_eq!((refused.status, refused.records.len()), (3, 1));
    assert!(
        refused.records[0]["error"].as_str().unwrap().contains("does not fit in a budget of 1 KiB")
    );
    assert_eq!(
        folder.losses(&format!("--budget {}", refused.records[0]["fits_in_bytes"])).len(),
        3
    );
}

#[test]
fn bad_input_exits_with_a_message_that_names_the_cause() {
    let folder = Folder::new();
    let fails = |arguments: &str, status: i32, cause: &str| {
        let run = folder.finetune(&format!("--json {arguments}"));
        assert!(
            run.status == status && run.stderr.contains(cause),
            "{arguments}: {} {}",
            run.status,
            run.stderr
        );
    };
    for (arguments, cause) in [
        ("--budget lots", "is not a size"),
        ("--batch 0", "at least 1"),
        ("--lr nan", "finite"),
        ("--lr -1", "at least 0"),
        ("--dropout 1.5", "less than 1"),
        ("--device tpu", "possible values"),
    ] {
        fails(arguments, 2, cause);
    }
    folder.write("latin1", b"1\n2\n\xe9");
    folder.write("empty", "");
    for (arguments, cause) in [
        ("--text missing", "cannot read missing"),
        ("--text latin1", "not UTF-8 at line 3"),
        ("--text empty", "has 0 tokens"),
        ("--batch 18446744073709551615", "has 100 tokens"),
        ("--seq 9", "context of 8"),
        ("--model ./missing", "neither a folder nor"),
        ("--model nobody/nothing", "HF_HUB_OFFLINE"),
        ("--lr 1e30", "lower --lr"),
    ] {
        fails(arguments, 1, cause);
    }
    for (from, to, cause) in [
        ("\"gpt2\"", "\"bert\"", "`model_type` \"bert\""),
        ("\"n_head\": 2", "\"n_head\": 3", "does not divide"),
        ("\"n_head\": 2", "\"n_head\": 0", "`n_head` 0"),
        ("\"n_embd\": 8", "\"n_embd\": 4", "but the model needs"),
        ("\"vocab_size\": 10", "\"vocab_size\": 5", "the model has only 5"),
        ("}", "", "malformed"),
    ] {
        folder.write("config.json", CONFIG.replace(from, to));
        fails("", 1, cause);
    }
}

#[test]
fn bench_reports_pytorchs_values_and_its_own_peak() {
    let run = tightrope(
        &std::env::temp_dir(),
        "bench gather-mul-sum --device cpu --budget 48MiB --steps 1 --json",
    );
    let [record] = &run.records[..] else { panic!("{}", run.stderr) };
    let number = |value: &Value| value.as_f64().unwrap() as f32;
    let losses: Vec<f32> = record["losses"].as_array().unwrap().iter().map(number).collect();
    assert_close(&losses, &[986_111_872.0; 2], 1e-5);
    assert_close(&[number(&record["grad_norm"])], &[12_401_591.0], 1e-5);
    assert_eq!(record["peak_bytes"], record["planned_bytes"]);
    assert!(number(&record["median_step_seconds"]) > 0.0);

    let refused = tightrope(
        &std::env::temp_dir(),
        "bench entropy --device cpu --budget 400MiB --offload none --json",
    );
    let needed = refused.records[0]["fits_in_bytes"].as_u64().unwrap();
    assert!(refused.status == 3 && (702 << 20..=712 << 20).contains(&needed), "{}", refused.stderr);
}

#[test]
fn devices_lists_every_kind() {
    let run = tightrope(&std::env::temp_dir(), "devices --json");
    assert_eq!(
        run.records.iter().map(|record| record["device"].as_str().unwrap()).collect::<Vec<_>>(),
        ["cuda", "wgpu", "cpu"]
    );
    assert_eq!(run.records.iter().filter(|record| record["default"] == true).count(), 1);
}
