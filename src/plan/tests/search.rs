//! How much work the search does, and what it gives when that is limited.

use super::*;

/// The plan, and how often each of these passes ran.
fn count_passes<const N: usize>(b: &Builder, room: u64, passes: [&str; N]) -> (Plan, [usize; N]) {
    let log = Log { wanted: &passes, ..Log::default() };
    let plan = b.watched(Limits::default(), room, &log);
    let printed = log.printed.borrow();
    (plan, passes.map(|pass| printed.iter().filter(|(name, _)| name == pass).count()))
}

#[test]
fn more_blocks_take_no_more_patterns() {
    let patterns = |layers| {
        let [tiling] = there_and_back(layers).printed(["tile"], Limits::default(), u64::MAX);
        tiling.lines().filter(|line| line.starts_with(' ')).count()
    };
    assert_eq!(patterns(100), patterns(3));
}

#[test]
fn more_blocks_take_no_more_stored_launches() {
    let stored = |layers| {
        let plan = there_and_back(layers).plan(Limits::default(), u64::MAX);
        assert_eq!(plan.launch_count(), 3 * layers + 1);
        plan.loops.iter().map(|each| each.body.launches.len()).sum::<usize>()
    };
    assert_eq!(stored(2048), stored(512));
}

#[test]
fn pieces_that_cannot_fit_are_never_scheduled() {
    let mut b = Builder::default();
    let factors = [b.source(&[4096, 8]), b.source(&[8, 4096])];
    let product = b.add(Op::Matmul, &factors, &[4096, 4096]);
    let sum = b.add(Op::Reduce(ReduceOp::Sum), &[product], &[1, 4096]);
    b.graph.outputs.push(sum);
    let (plan, [tilings, walks]) = count_passes(&b, 1 << 20, ["tile", "evict"]);
    assert_eq!((tilings, walks), (1, 1));
    assert_eq!(arena_bytes(&plan), 512 << 10);
}

#[test]
fn a_search_that_is_out_of_effort_still_ends_in_a_plan() {
    let b = there_and_back(1000);
    let ample = b.plan(Limits::default(), u64::MAX).bytes();
    let within = |allowance, room| {
        let log = Log { allowance: Some(allowance), ..Log::default() };
        (b.watched(Limits::default(), room, &log).bytes(), log.effort.get())
    };
    let [(none, _), (some, spent), (all, needed)] = [0, 50_000, u64::MAX].map(|n| within(n, 0));
    assert_eq!(none, ample);
    assert!(all < some && some < ample, "{all} {some} {ample}");
    assert!(spent < 4 * 50_000 && needed > 5 * 50_000, "{spent} {needed}");
    // What a refusal suggests is accepted with the same allowance.
    assert!(within(50_000, some).0 <= some);
}

#[test]
fn a_tier_that_is_nearly_full_takes_what_it_can() {
    let mut b = Builder { tier: Some(TierCosts::HOST), ..there_and_back(64) };
    // Without latency, offloading always beats computing again.
    b.tier = b.tier.map(|tier| TierCosts { latency_seconds: 0.0, ..tier });
    let room = b.plan(Limits::default(), u64::MAX).bytes() - 40 * ACTIVATION_BYTES;
    let free = b.plan(Limits::default(), room);
    assert_eq!((free.recomputed_flops, free.tier_bytes >= 40 * ACTIVATION_BYTES), (0, true));
    b.tier_bytes = Some(20 * ACTIVATION_BYTES);
    let capped = b.plan(Limits::default(), room);
    assert!(capped.bytes() <= room && capped.recomputed_flops > 0);
    assert!((10 * ACTIVATION_BYTES..=20 * ACTIVATION_BYTES).contains(&capped.tier_bytes));
}

#[test]
fn the_predicted_time_hides_transfers_only_where_they_overlap() {
    let seconds = |overlaps| {
        let mut b =
            Builder { tier: Some(TierCosts { overlaps, ..TierCosts::HOST }), ..Builder::default() };
        let target = b.source(&[1024, 1024]);
        let value = b.like(Op::Unary(UnaryOp::Neg), &[target]);
        b.graph.updates.push(Update { target, value });
        let plan = b.plan(Limits::default(), 1 << 20);
        let each =
            plan.transfers.iter().map(|t| TierCosts::HOST.seconds(t.region.bytes, t.is_fetch));
        [plan.seconds, each.sum()]
    };
    let ([overlapped, moving], [in_turn, _]) = (seconds(true), seconds(false));
    assert!(moving / 2.0 < overlapped && overlapped < 0.7 * in_turn && moving < in_turn);
}
