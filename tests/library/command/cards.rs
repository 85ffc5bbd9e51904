//! Dry runs for a card that is not here, and their predicted times.

use serde_json::Value;
use tightrope::Card;

use super::lab::{GPT2, LLAMA, Lab};

#[track_caller]
fn dry_run(lab: &Lab, arguments: &str) -> Value {
    let mut run = lab.run(&format!("{arguments} --dry-run --json")).succeeds();
    assert_eq!((run.records.len(), &run.stderr[..]), (1, ""));
    run.records.remove(0)
}

fn seconds(record: &Value) -> f64 {
    record["predicted_seconds"].as_f64().unwrap()
}

#[test]
fn a_dry_run_plans_for_a_card_from_a_config_a_model_or_a_saved_run() {
    let lab = Lab::new(LLAMA);
    lab.finetune("--steps 1 --lora 2 --out out").succeeds();
    for source in ["--model model/config.json", "--model model --lora 2", "--resume out"] {
        let record = dry_run(&lab, &format!("finetune {source} --card rtx4090 --budget 50%"));
        assert!(seconds(&record) > 0.0 && record["launches"].as_u64() > Some(0), "{record}");
    }
    let text = lab.run("finetune --model model --card 4090 --device cuda --dry-run").succeeds();
    for part in ["on cuda (RTX 4090, for planning only)", "\nestimated time "] {
        assert!(text.stdout.contains(part), "{}", text.stdout);
    }
}

#[test]
fn the_card_and_its_options_decide_the_prediction() {
    let lab = Lab::new(GPT2);
    let times = ["t4", "a100", "a100 --tf32", "a100 --precision bf16"]
        .map(|card| seconds(&dry_run(&lab, &format!("bench tanh-layers --card {card}"))));
    assert!(times[0] > times[1] && times[1] > times[2].max(times[3]), "{times:?}");

    let refused = lab.run("bench entropy --card t4 --budget 400MiB --offload none --dry-run");
    refused.fails(3, "400");
}

#[test]
fn a_steps_figures_count_every_batch_that_it_accumulates() {
    let lab = Lab::new(GPT2);
    let arguments = |batches| format!("finetune --model model --device cpu --accumulate {batches}");
    let records = [2, 3, 4].map(|batches| dry_run(&lab, &arguments(batches)));
    for field in ["predicted_seconds", "launches"] {
        let [two, three, four] = records.each_ref().map(|record| record[field].as_f64().unwrap());
        let batch = three - two;
        assert!(batch > 0.0 && two > 2.0 * batch, "{field}: {two} and {three}");
        assert!((four - three - batch).abs() < 1e-9 * batch, "{field}: {three} and {four}");
    }
    let text = lab.run(&format!("{} --dry-run", arguments(2))).succeeds().stdout;
    assert!(text.contains("estimated time of a whole step"), "{text}");
}

#[test]
fn a_card_needs_a_known_name_a_dry_run_and_no_other_device() {
    let lab = Lab::new(GPT2);
    for command in ["finetune --model model --text text", "bench matmul"] {
        let run = |options: &str| lab.run(&format!("{command} {options}"));
        run("--card rtx9999 --dry-run").fails(2, "`rtx9999` is not a known card");
        run("--card t4").fails(2, "--dry-run");
        for device in ["cpu", "wgpu", "cuda:1"] {
            run(&format!("--card t4 --dry-run --device {device}")).fails(1, "leave one out");
        }
    }
}

#[test]
fn devices_lists_the_cards_as_the_manual_does() {
    let lab = Lab::new(GPT2);
    let records = lab.run("devices --cards --json").succeeds().records;
    assert_eq!(records.len(), Card::ALL.len());
    let manual = include_str!("../../../docs/cards.md");
    for (record, card) in records.iter().zip(Card::ALL) {
        assert_eq!(record["card"], card.id());
        assert_eq!(record["usable_bytes"], card.usable_bytes());
        assert_eq!(record["flops_per_second"]["bf16"].as_f64(), card.bf16_flops_per_second());
        assert!(manual.contains(&format!("`{}`", card.id())), "the manual lacks the {card}");
    }
    let table = lab.run("devices --cards").succeeds().stdout;
    let row = table.lines().find(|line| line.starts_with("t4 ")).unwrap();
    let cells = Vec::from_iter(row.split_whitespace());
    assert_eq!(cells, ["t4", "14.0", "320", "16", "8.1", "none", "65.0", "none"]);
}
