//! Each kind of fault, put into a good plan, is found.

use super::*;
use crate::plan::verify;

fn body_mut(plan: &mut Plan) -> &mut Block {
    &mut plan.loops[0].body
}

#[track_caller]
fn assert_rejected(good: &Plan, fault: &str, corrupt: fn(&mut Plan)) {
    let mut plan = good.clone();
    corrupt(&mut plan);
    let verdict = verify::verify(&plan, &Limits::default()).unwrap_err();
    assert!(verdict.contains(fault), "{verdict}");
}

#[test]
fn the_verifier_rejects_corrupted_transfers() {
    let good = streamed_update();
    let rejects = |fault, corrupt| assert_rejected(&good, fault, corrupt);
    rejects("does not hold its input", |plan| {
        body_mut(plan).commands.retain(|command| *command != Command::Wait(0))
    });
    rejects("has not started", |plan| {
        body_mut(plan).commands.retain(|command| *command != Command::Start(0))
    });
    rejects("that a transfer is using", |plan| {
        body_mut(plan).commands.retain(|command| *command != Command::Wait(1))
    });
    rejects("does not hold its piece", |plan| plan.transfers[0].offset += 4);
    rejects("unfinished", |plan| plan.transfers.last_mut().unwrap().storage = Storage::Output(0));
}

#[test]
fn the_verifier_rejects_corrupted_plans() {
    let limits = Limits::default();
    let good = there_and_back(4).plan(limits, u64::MAX);
    let rejects = |fault, corrupt| assert_rejected(&good, fault, corrupt);
    rejects("does not hold its input", |plan| body_mut(plan).commands.swap(0, 1));
    rejects("does not hold its input", |plan| {
        body_mut(plan).launches[2].bindings[0] = body(plan).launches[0].bindings[0]
    });
    rejects("overlapping", |plan| {
        body_mut(plan).launches[1].bindings[0] = body(plan).launches[1].bindings[1]
    });
    rejects("reaches outside", |plan| body_mut(plan).launches[0].accesses[2].offset += 1);
    rejects("holds something else", |plan| body_mut(plan).launches[0].accumulate = true);
    rejects("misstates the size", |plan| plan.buffers[0] += 256);
    rejects("outside its buffer", |plan| plan.buffers[0] -= 256);
    rejects("before the checks", |plan| {
        body_mut(plan).commands.retain(|command| *command != Command::Check)
    });
    rejects("unfinished", |plan| _ = body_mut(plan).commands.pop());
    rejects("overwrites its input", |plan| {
        let update = body_mut(plan).launches.last_mut().unwrap();
        update.accesses[1].strides.reverse();
    });
    assert!(verify::verify(&good, &Limits::tiny()).unwrap_err().contains("too large a binding"));
}
