//! What plans cost in memory, launches and arithmetic.

use super::*;

#[test]
fn a_broadcast_expression_fuses_into_its_reduction() {
    let mut b = Builder::default();
    let [column, row] = [[200, 1], [1, 300]].map(|shape| {
        let source = b.source(&shape);
        b.add(Op::Expand, &[source], &[200, 300])
    });
    let [first, duplicate] =
        [(); 2].map(|()| b.add(Op::Binary(BinaryOp::Sub), &[column, row], &[200, 300]));
    let square = b.add(Op::Binary(BinaryOp::Mul), &[first, duplicate], &[200, 300]);
    let sum = b.add(Op::Reduce(ReduceOp::Sum), &[square], &[200, 1]);
    b.graph.outputs.push(sum);
    let plan = b.plan(Limits::default(), u64::MAX);
    assert_eq!((plan.launch_count(), arena_bytes(&plan), plan.flops), (1, 0, 3 * 200 * 300));
}

#[test]
fn work_beneath_a_broadcast_is_done_at_the_small_shape() {
    let mut b = Builder::default();
    let source = b.source(&[1, 64]);
    let expanded = b.add(Op::Expand, &[source], &[1000, 64]);
    let exp = b.add(Op::Unary(UnaryOp::Exp), &[expanded], &[1000, 64]);
    b.graph.outputs.push(exp);
    assert_eq!(b.plan(Limits::default(), u64::MAX).flops, 64);
}

#[test]
fn a_product_takes_on_a_map_only_if_that_overwrites_it() {
    for (is_kept, epilogues) in [(false, 1), (true, 0)] {
        let large = Some(Large { points: 1, tile: [64, 64], tiles: 1 });
        let mut b = Builder { large, ..Builder::default() };
        let [x, weight] = [(); 2].map(|()| b.source(&[64, 64]));
        let product = b.add(Op::Matmul, &[x, weight], &[64, 64]);
        let hidden = b.add(Op::Unary(UnaryOp::Tanh), &[product], &[64, 64]);
        let last = b.add(Op::Matmul, &[hidden, if is_kept { product } else { weight }], &[64, 64]);
        b.graph.outputs.push(last);
        let plan = b.plan(Limits::default(), u64::MAX);
        let joined = body(&plan).launches.iter().filter(|launch| launch.with_epilogue.is_some());
        assert_eq!((plan.launch_count(), joined.count()), (3, epilogues));
    }
}

#[test]
fn a_product_larger_than_the_room_streams_without_recomputation() {
    let mut b = Builder::default();
    let factors = [b.source(&[4096, 8]), b.source(&[8, 4096])];
    let product = b.add(Op::Matmul, &factors, &[4096, 4096]);
    let greatest = b.add(Op::Reduce(ReduceOp::Max), &[product], &[4096, 1]);
    let repeated = b.add(Op::Expand, &[greatest], &[4096, 4096]);
    let shifted = b.add(Op::Binary(BinaryOp::Sub), &[product, repeated], &[4096, 4096]);
    let sum = b.add(Op::Reduce(ReduceOp::Sum), &[shifted], &[1, 4096]);
    b.graph.outputs.push(sum);
    let plan = b.plan(Limits::default(), 1 << 20);
    assert!(plan.bytes() <= 1 << 20);
    assert_eq!(plan.recomputed_flops, 0);
}

#[test]
fn recomputation_is_spent_only_under_pressure() {
    let b = there_and_back(64);
    let ample = b.plan(Limits::default(), u64::MAX);
    assert_eq!((ample.recomputed_flops, arena_bytes(&ample)), (0, 64 * ACTIVATION_BYTES));
    assert!(ample.unconstrained);

    let persistent = ample.bytes() - arena_bytes(&ample);
    let tight = b.plan(Limits::default(), persistent + 16 * ACTIVATION_BYTES);
    assert!(arena_bytes(&tight) <= 16 * ACTIVATION_BYTES && !tight.unconstrained);
    assert_eq!(tight.flops - tight.recomputed_flops, ample.flops);
    assert!(
        tight.recomputed_flops <= ample.flops * 3 / 4,
        "{} of {}",
        tight.recomputed_flops,
        ample.flops
    );
}

#[test]
fn the_smallest_plan_does_not_depend_on_the_room() {
    let b = there_and_back(16);
    let least = b.plan(Limits::default(), 0).bytes();
    assert_eq!(b.plan(Limits::default(), 1000).bytes(), least);
    for room in (least..least + 20_000).step_by(700) {
        assert!(b.plan(Limits::default(), room).bytes() <= room);
    }
}

#[test]
fn a_streamed_value_moves_once_each_way_and_transfers_overlap_kernels() {
    let plan = streamed_update();
    for is_fetch in [true, false] {
        let transfers = plan.transfers.iter().enumerate().filter(|(_, t)| t.is_fetch == is_fetch);
        assert_eq!(transfers.clone().map(|(_, t)| t.region.bytes).sum::<u64>(), 4 << 20);
        let position =
            |command| body(&plan).commands.iter().position(|&other| other == command).unwrap();
        let spans =
            transfers.map(|(id, _)| position(Command::Start(id))..position(Command::Wait(id)));
        let overlapped = spans.clone().filter(|span| {
            body(&plan).commands[span.clone()].iter().any(|c| matches!(c, Command::Launch(_)))
        });
        assert!(overlapped.count() + 1 >= spans.count().max(2), "{:?}", body(&plan).commands);
    }
}
