//! What the command says while it plans.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::command;
use super::lab::{GPT2, Lab};

fn signal(child: &Child, name: &str, then_wait: Duration) {
    let kill = format!("kill -s {name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    std::thread::sleep(then_wait);
}

#[test]
fn planning_that_takes_over_a_second_is_reported_on_standard_error() {
    let lab = Lab::new(GPT2);
    lab.write("large.json", r#"{"model_type": "llama", "num_hidden_layers": 80}"#);
    let arguments = "finetune --model large.json --seq 2048 --budget 2GiB --card t4 --dry-run";
    let mut child = command(&lab.path(""), arguments)
        .stdout(Stdio::null())
        .stderr(File::create(lab.path("log")).unwrap())
        .spawn()
        .unwrap();
    let log = || String::from_utf8(lab.read("log")).unwrap();
    // It is paused for most of the time, so that planning is slow on any machine.
    while !log().contains('\n') && child.try_wait().unwrap().is_none() {
        signal(&child, "STOP", Duration::from_millis(100));
        signal(&child, "CONT", Duration::from_millis(20));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(log().starts_with("planning: ") && log().contains(" tiles tried in "), "{}", log());
}
