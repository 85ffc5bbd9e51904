//! Runs that releases saved, which every later version must resume. Add to them, and change none.
//!
//! Each was stopped after two steps. The losses are those of the same run without a stop.

use super::tightrope;
use crate::fixtures::fixture;
use crate::support::*;

/// The saves name their text and their base by where those then were.
#[test]
fn saved_runs_resume_with_the_losses_that_they_would_have_had() {
    for (options, losses, held_out) in [
        ("--resume run", [2.971872, 3.050437, 2.76062], [2.912074, 2.565368]),
        ("--resume adapter --base run", [2.899274, 2.77408, 3.05599], [2.912202, 2.90889]),
    ] {
        let arguments = "finetune --json --device cpu --text text --eval text --steps 5";
        let run = tightrope(&fixture("0.1"), &format!("{arguments} {options}")).succeeds();
        assert_eq!(run.numbers("step"), [3.0, 4.0, 5.0]);
        assert_close(&run.numbers("loss"), &losses, 2e-5);
        assert_close(&run.numbers("lr"), &[0.025, 0.0375, 0.05], 1e-6);
        assert_close(&run.numbers("eval_loss"), &held_out, 2e-5);
    }
}

#[test]
fn a_saved_model_and_adapter_give_the_logits_that_they_gave() {
    for (options, expected) in [
        ("--model run", [1.754368, 0.06158, 1.080623, -0.941636]),
        ("--model adapter --base run", [1.75502, 0.056382, 1.077913, -0.93895]),
    ] {
        let arguments = "generate --json --device cpu --prompt 314 --max-tokens 1 --logits";
        let run = tightrope(&fixture("0.1"), &format!("{arguments} {options}")).succeeds();
        let logits: Vec<f32> = serde_json::from_value(run.records[0]["logits"][0].clone()).unwrap();
        assert_close(&logits[..4], &expected, 2e-5);
        assert_eq!(run.stderr, "", "the adapter knows its base");
    }
}
