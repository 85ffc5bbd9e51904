//! Each pass, by its printed form before and after.

use super::*;

/// Compares lines without their indentation, so that a test can indent its text.
#[track_caller]
fn assert_lines(got: &str, want: &str) {
    let lines = |text: &str| Vec::from_iter(text.trim().lines().map(|line| line.trim().to_owned()));
    assert!(lines(got) == lines(want), "it printed:\n{got}");
}

impl Builder {
    #[track_caller]
    fn assert_pass(&self, passes: [&str; 2], limits: Limits, room: u64, want: [&str; 2]) {
        let got = self.printed(passes, limits, room);
        assert_lines(&got.join("--\n"), &want.map(str::trim).join("\n--\n"));
    }
}

const AMPLE: u64 = u64::MAX;

fn attention_of_one_head(attention: Option<Native>) -> Builder {
    let mut b = Builder { attention, ..Builder::default() };
    let x = b.source(&[1, 32, 4]);
    let y = b.attention(x);
    b.graph.outputs.push(y);
    b
}

#[test]
fn legalize_keeps_a_composite_that_has_a_kernel() {
    let b = attention_of_one_head(KERNEL);
    let before = "
        %0 = source(0) : f32[1, 32, 4]
        %1 = argument(0) : f32[]
        %2 = neg %0 : f32[1, 32, 4]
        %3 = fill(0) : f32[1, 32, 2]
        %4 = call attention(Forward) %0 %0 %0 %1 %2 %3
        %5 = result(0) %4 : f32[1, 32, 4]
        output %5";
    let after = "
        %0 = source(0) : f32[1, 32, 4]
        %1 = argument(0) : f32[]
        %4 = call attention(Forward) %0 %0 %0 %1
        %5 = result(0) %4 : f32[1, 32, 4]
        output %5";
    b.assert_pass(["capture", "legalize"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn legalize_decomposes_what_the_device_lacks() {
    let narrow = Some(Native { widest_row: 3, most_terms: usize::MAX });
    for (kernel, limits) in
        [(None, Limits::default()), (narrow, Limits::default()), (KERNEL, Limits::tiny())]
    {
        let [legal] = attention_of_one_head(kernel).printed(["legalize"], limits, AMPLE);
        assert_lines(
            &legal,
            "%0 = source(0) : f32[1, 32, 4]\n%2 = neg %0 : f32[1, 32, 4]\noutput %2",
        );
    }
}

#[test]
fn simplify_merges_duplicates_and_moves_broadcasts_out() {
    let mut b = Builder::default();
    let x = b.source(&[1, 4]);
    let wide = b.add(Op::Expand, &[x], &[3, 4]);
    let twice = [(); 2].map(|()| b.like(Op::Unary(UnaryOp::Exp), &[wide]));
    let sum = b.like(Op::Binary(BinaryOp::Add), &twice);
    b.graph.outputs.push(sum);
    let before = "
        %0 = source(0) : f32[1, 4]
        %1 = expand %0 : f32[3, 4]
        %2 = exp %1 : f32[3, 4]
        %3 = exp %1 : f32[3, 4]
        %4 = add %2 %3 : f32[3, 4]
        output %4";
    let after = "
        %0 = source(0) : f32[1, 4]
        %2 = exp %0 : f32[1, 4]
        %4 = add %2 %2 : f32[1, 4]
        %5 = expand %4 : f32[3, 4]
        output %5";
    b.assert_pass(["legalize", "simplify"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn a_composite_reads_and_writes_through_transposes() {
    let mut b = Builder { attention: KERNEL, ..Builder::default() };
    let (x, swap) = (b.source(&[8, 2, 4]), Op::Permute(vec![1, 0, 2]));
    let heads = b.add(swap.clone(), &[x], &[2, 8, 4]);
    let y = b.attention(heads);
    let tokens = b.add(swap, &[y], &[8, 2, 4]);
    let negated = b.like(Op::Unary(UnaryOp::Neg), &[tokens]);
    b.graph.outputs.push(negated);
    let before = "
        %0 = source(0) : f32[8, 2, 4]
        %1 = permute[1, 0, 2] %0 : f32[2, 8, 4]
        %2 = argument(0) : f32[]
        %3 = call attention(Forward) %1 %1 %1 %2
        %4 = result(0) %3 : f32[8, 2, 4]
        %8 = neg %4 : f32[8, 2, 4]
        output %8";
    let after = "
        v1 v2 = attention(Forward) [2, 1, 8, 8] v0[4, 0, 8, 0] v0[4, 0, 0, 8] v0[4, 0, 0, 8] : f32[8, 2, 4] : f32[8, 2, 2]; attention
        v3 = map [64] v1[1] : f32[8, 2, 4], output 0; neg";
    b.assert_pass(["simplify", "fuse"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn fuse_folds_views_and_pointwise_operators_into_their_users() {
    let before = "
        %0 = source(0) : f32[1024, 64]
        %1 = sum %0 : f32[1024, 1]
        %2 = expand %1 : f32[1024, 64]
        %3 = div %0 %2 : f32[1024, 64]
        output %3";
    let after = "
        v1 = sum [1024 | 64] v0[64, 1] : f32[1024, 1]; sum
        v2 = map [1024, 64] v0[64, 1] v1[1, 0] : f32[1024, 64], output 0; div";
    row_scaling().assert_pass(["simplify", "fuse"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn stage_gives_a_long_sum_many_results() {
    let mut b = Builder::default();
    let x = b.source(&[1 << 17]);
    let sum = b.add(Op::Reduce(ReduceOp::Sum), &[x], &[1]);
    b.graph.outputs.push(sum);
    let before = "
        v1 = sum [ | 131072] v0[1] : f32[1], output 0; sum";
    let after = "
        v2 = sum [8 | 16384] v0[16384, 1] : f32[8]; sum
        v1 = sum [ | 8] v2[1] : f32[1], output 0; sum";
    b.assert_pass(["fuse", "stage"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn sequence_swaps_through_a_temporary() {
    let mut b = Builder::default();
    let [x, y] = [(); 2].map(|()| b.source(&[4]));
    for (target, other) in [(x, y), (y, x)] {
        let value = b.like(Op::Unary(UnaryOp::Neg), &[other]);
        b.graph.updates.push(Update { target, value });
    }
    let before = "
        v2 = map [4] v1[1] : f32[4], updates source 0; neg
        v3 = map [4] v0[1] : f32[4], updates source 1; neg";
    let after = "
        v2 = map [4] v1[1] : f32[4]; neg
        v3 = map [4] v0[1] : f32[4], updates source 1; neg
        v4 = map [4] v2[1] : f32[4], updates source 0; copy";
    b.assert_pass(["stage", "sequence"], Limits::default(), AMPLE, [before, after]);
}

/// Three products in a row, of two pieces each, and then the sum of the last.
fn products_in_two_pieces() -> (Builder, Limits) {
    let mut b = Builder::default();
    let [x, weight] = [[16, 8], [8, 8]].map(|shape| b.source(&shape));
    let last = (0..3).fold(x, |x, _| b.like(Op::Matmul, &[x, weight]));
    let sum = b.add(Op::Reduce(ReduceOp::Sum), &[last], &[1, 8]);
    b.graph.outputs.push(sum);
    (b, Limits { binding_bytes: 256, ..Limits::default() })
}

#[test]
fn tile_solves_alike_operations_once() {
    let (b, limits) = products_in_two_pieces();
    let before = "
        v2 = matmul [16, 8 | 8] v0[8, 0, 1] v1[0, 1, 8] : f32[16, 8]; matmul
        v3 = matmul [16, 8 | 8] v2[8, 0, 1] v1[0, 1, 8] : f32[16, 8]; matmul
        v4 = matmul [16, 8 | 8] v3[8, 0, 1] v1[0, 1, 8] : f32[16, 8]; matmul
        v5 = sum [8 | 16] v4[1, 8] : f32[1, 8], output 0; sum";
    let after = "
        v2: pattern 0
          v2.0 = [0..8, 0..8, 0..8] v0.0 v1.0
          v2.1 = [8..16, 0..8, 0..8] v0.1 v1.0
        v3: pattern 1
          v3.0 = [0..8, 0..8, 0..8] v2.0 v1.0
          v3.1 = [8..16, 0..8, 0..8] v2.1 v1.0
        v4: pattern 1
        v5: pattern 2
          v5.0 = [0..8, 0..8] v4.0
          v5.0 += [0..8, 8..16] v4.1";
    b.assert_pass(["sequence", "tile"], limits, AMPLE, [before, after]);
}

#[test]
fn tile_leaves_out_the_blocks_that_attention_never_sees() {
    let limits = Limits { binding_bytes: 256, ..Limits::default() };
    let before = "
        v1 v2 = attention(Forward) [1, 1, 32, 32] v0[0, 0, 4, 0] v0[0, 0, 0, 4] v0[0, 0, 0, 4] : f32[1, 32, 4] : f32[1, 32, 2]; attention
        v3 = map [128] v1[1] : f32[1, 32, 4], output 0; copy";
    let after = "
        v1: pattern 0
          v1.0 v2.0 = [0..1, 0..1, 0..16, 0..16] v0.0
          v1.1 v2.1 = [0..1, 0..1, 16..32, 0..16] v0.1 v0.0
          v1.1 v2.1 += [0..1, 0..1, 16..32, 16..32] v0.1
        v3: pattern 1
          v3.0 = [0..64] v1.0
          v3.1 = [64..128] v1.1";
    attention_of_one_head(KERNEL).assert_pass(["sequence", "tile"], limits, AMPLE, [before, after]);
}

#[test]
fn order_takes_one_piece_through_all_operations() {
    let (b, limits) = products_in_two_pieces();
    let before = "
        v2: pattern 0
          v2.0 = [0..8, 0..8, 0..8] v0.0 v1.0
          v2.1 = [8..16, 0..8, 0..8] v0.1 v1.0
        v3: pattern 1
          v3.0 = [0..8, 0..8, 0..8] v2.0 v1.0
          v3.1 = [8..16, 0..8, 0..8] v2.1 v1.0
        v4: pattern 1
        v5: pattern 2
          v5.0 = [0..8, 0..8] v4.0
          v5.0 += [0..8, 8..16] v4.1";
    let after = "
        v2.0 = [0..8, 0..8, 0..8] v0.0 v1.0
        v3.0 = [0..8, 0..8, 0..8] v2.0 v1.0
        v4.0 = [0..8, 0..8, 0..8] v3.0 v1.0
        v5.0 = [0..8, 0..8] v4.0
        v2.1 = [8..16, 0..8, 0..8] v0.1 v1.0
        v3.1 = [8..16, 0..8, 0..8] v2.1 v1.0
        v4.1 = [8..16, 0..8, 0..8] v3.1 v1.0
        v5.0 += [0..8, 8..16] v4.1";
    b.assert_pass(["tile", "order"], limits, AMPLE, [before, after]);
}

/// Two layers over the columns of `[2, 512]`, and the gradient of the second's weight.
fn layers_over_columns() -> Builder {
    let mut b = Builder::default();
    let [weight, x] = [[2, 2], [2, 512]].map(|shape| b.source(&shape));
    let hidden = b.add(Op::Matmul, &[weight, x], &[2, 512]);
    let last = b.add(Op::Matmul, &[weight, hidden], &[2, 512]);
    let turned = b.add(Op::Permute(vec![1, 0]), &[hidden], &[512, 2]);
    let gradient = b.add(Op::Matmul, &[last, turned], &[2, 2]);
    b.graph.outputs.push(gradient);
    b
}

#[test]
fn strip_finds_the_columns_and_order_takes_each_strip_through() {
    let b = layers_over_columns();
    let room = b.plan(Limits::default(), AMPLE).bytes() - (4 << 10);
    let before = "
        v2 = matmul [2, 512 | 2] v0[2, 0, 1] v1[0, 1, 512] : f32[2, 512], strips of 2 x 512 in 512 steps; matmul
        v3 = matmul [2, 512 | 2] v0[2, 0, 1] v2[0, 1, 0]@[0, 0, 1] : f32[2, 512], strips of 2 x 512 in 512 steps; matmul
        v4 = matmul [2, 2 | 512] v3[0, 0, 1]@[1, 0, 0] v2[0, 0, 1]@[0, 1, 0] : f32[2, 2], output 0; matmul";
    let after = "
        v2.0 = [0..2, 0..256, 0..2] v0.0 v1.0
        v3.0 = [0..2, 0..256, 0..2] v2.0 v0.0
        v4.0 = [0..2, 0..2, 0..256] v3.0 v2.0

        v2.1 = [0..2, 256..512, 0..2] v0.0 v1.0
        v3.1 = [0..2, 256..512, 0..2] v2.1 v0.0
        v4.0 += [0..2, 0..2, 256..512] v3.1 v2.1";
    b.assert_pass(["strip", "order"], Limits::default(), room, [before, after]);
}

#[test]
fn evict_makes_a_piece_again_rather_than_keep_it() {
    let b = there_and_back(4);
    let room = b.plan(Limits::default(), AMPLE).bytes() - ACTIVATION_BYTES;
    let before = "
        v2.0 = [0..1, 0..256, 0..256] v1.0 v0.0

        v3.0 = [0..1, 0..256, 0..256] v2.0 v0.0

        v4.0 = [0..1, 0..256, 0..256] v3.0 v0.0

        v5.0 = [0..1, 0..256, 0..256] v4.0 v0.0

        v6.0 = [0..256] v5.0 v4.0

        v7.0 = [0..1, 0..256, 0..256] v6.0 v0.0

        v8.0 = [0..256] v7.0 v3.0

        v9.0 = [0..1, 0..256, 0..256] v8.0 v0.0

        v10.0 = [0..256] v9.0 v2.0

        v11.0 = [0..1, 0..256, 0..256] v10.0 v0.0

        v12.0 = [0..256] v11.0 v1.0

        v13.0 = [0..1, 0..256, 0..256] v12.0 v0.0

        v14.0 = [0..256, 0..256] v13.0 v0.0";
    let after = "
        0: v2.0 = [0..1, 0..256, 0..256] v1.0 v0.0 in s0
        1: v3.0 = [0..1, 0..256, 0..256] v2.0 v0.0 in s1
        2: v4.0 = [0..1, 0..256, 0..256] v3.0 v0.0 in s2
        3: v5.0 = [0..1, 0..256, 0..256] v4.0 v0.0 in s3
        4: v6.0 = [0..256] v5.0 v4.0 in s3
        5: v7.0 = [0..1, 0..256, 0..256] v6.0 v0.0 in s4
        6: v8.0 = [0..256] v7.0 v3.0 in s4
        7: v9.0 = [0..1, 0..256, 0..256] v8.0 v0.0 in s5
        8: v2.0 = [0..1, 0..256, 0..256] v1.0 v0.0 in s6, again
        9: v10.0 = [0..256] v9.0 v2.0 in s5
        10: v11.0 = [0..1, 0..256, 0..256] v10.0 v0.0 in s7
        11: v12.0 = [0..256] v11.0 v1.0 in s7
        12: v13.0 = [0..1, 0..256, 0..256] v12.0 v0.0 in s8
        13: v14.0 = [0..256, 0..256] v13.0 v0.0
        peak 3072";
    b.assert_pass(["order", "evict"], Limits::default(), room, [before, after]);
}

#[test]
fn overlap_stretches_transfers_under_kernels() {
    let mut b = Builder { tier: Some(TierCosts::HOST), ..Builder::default() };
    let target = b.source(&[6, 256]);
    let value = b.like(Op::Unary(UnaryOp::Neg), &[target]);
    b.graph.updates.push(Update { target, value });
    let limits = Limits { binding_bytes: 2048, ..Limits::default() };
    let before = "
        0: v1.0 = [0..256] v0.0 in s0
        1: v1.1 = [256..512] v0.1 in s1
        2: v1.2 = [512..768] v0.2 in s2
        3: v1.3 = [768..1024] v0.3 in s3
        4: v1.4 = [1024..1280] v0.4 in s4
        5: v1.5 = [1280..1536] v0.5 in s5
        0..0: fetch v0.0 to s0
        1..1: store v1.0 from s0
        1..1: fetch v0.1 to s1
        2..2: store v1.1 from s1
        2..2: fetch v0.2 to s2
        3..3: store v1.2 from s2
        3..3: fetch v0.3 to s3
        4..4: store v1.3 from s3
        4..4: fetch v0.4 to s4
        5..5: store v1.4 from s4
        5..5: fetch v0.5 to s5
        6..6: store v1.5 from s5
        peak 1024";
    let after = "
        0: v1.0 = [0..256] v0.0 in s0
        1: v1.1 = [256..512] v0.1 in s1
        2: v1.2 = [512..768] v0.2 in s2
        3: v1.3 = [768..1024] v0.3 in s3
        4: v1.4 = [1024..1280] v0.4 in s4
        5: v1.5 = [1280..1536] v0.5 in s5
        0..0: fetch v0.0 to s0
        1..2: store v1.0 from s0
        0..1: fetch v0.1 to s1
        2..3: store v1.1 from s1
        0..2: fetch v0.2 to s2
        3..4: store v1.2 from s2
        2..3: fetch v0.3 to s3
        4..6: store v1.3 from s3
        3..4: fetch v0.4 to s4
        5..6: store v1.4 from s4
        4..5: fetch v0.5 to s5
        6..6: store v1.5 from s5
        peak 3072";
    b.assert_pass(["evict", "overlap"], limits, 5 << 10, [before, after]);
}

#[test]
fn assign_gives_slots_that_never_meet_one_address() {
    let (b, limits) = products_in_two_pieces();
    let before = "
        0: v2.0 = [0..8, 0..8, 0..8] v0.0 v1.0 in s0
        1: v3.0 = [0..8, 0..8, 0..8] v2.0 v1.0 in s1
        2: v4.0 = [0..8, 0..8, 0..8] v3.0 v1.0 in s2
        3: v5.0 = [0..8, 0..8] v4.0
        4: v2.1 = [8..16, 0..8, 0..8] v0.1 v1.0 in s3
        5: v3.1 = [8..16, 0..8, 0..8] v2.1 v1.0 in s4
        6: v4.1 = [8..16, 0..8, 0..8] v3.1 v1.0 in s5
        7: v5.0 += [0..8, 8..16] v4.1
        peak 512";
    let after = "
        s0 at b0[0]
        s1 at b0[256]
        s2 at b0[0]
        s3 at b0[0]
        s4 at b0[256]
        s5 at b0[0]
        buffers [512]";
    b.assert_pass(["evict", "assign"], limits, AMPLE, [before, after]);
}

#[test]
fn emit_puts_the_check_before_the_first_update() {
    let before = "
        0: v2.0 = [0..1, 0..256, 0..256] v1.0 v0.0 in s0
        1: v3.0 = [0..256] v2.0 v1.0 in s0
        2: v4.0 = [0..1, 0..256, 0..256] v3.0 v0.0 in s1
        3: v5.0 = [0..256, 0..256] v4.0 v0.0
        peak 2048";
    let after = "
        matmul [1, 256, 256] b0[0..1024] b2[0..1024] b1[0..262144]
        map [256] b0[0..1024] b2[0..1024]
        matmul [1, 256, 256] b0[1024..2048] b0[0..1024] b1[0..262144]
        check
        map [256, 256] b1[0..262144] b0[1024..2048]";
    there_and_back(1).assert_pass(["evict", "emit"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn chain_joins_launches_over_the_same_rows() {
    let before = "
        sum [1024, 64] b0[0..4096] b1[0..262144]
        map [1024, 64] b2[0..262144] b1[0..262144] b0[0..4096]
        check";
    let after = "
        sum [1024, 64] b0[0..4096] b1[0..262144], chain of 2 in 1024 rows
        map [1024, 64] b2[0..262144] b1[0..262144] b0[0..4096]
        check";
    row_scaling().assert_pass(["emit", "chain"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn epilogue_joins_a_product_and_the_map_that_overwrites_it() {
    let before = "
        matmul [8, 8, 8] b0[0..256] b1[0..256]
        map [8, 8] b0[0..256] b2[0..256]
        matmul [8, 8, 8] b3[0..256] b0[0..256] b1[0..256]
        check";
    let after = "
        matmul [8, 8, 8] b0[0..256] b1[0..256], with the next as its epilogue
        map [8, 8] b0[0..256] b2[0..256]
        matmul [8, 8, 8] b3[0..256] b0[0..256] b1[0..256]
        check";
    biased_layers().assert_pass(["emit", "epilogue"], Limits::default(), AMPLE, [before, after]);
}

#[test]
fn roll_keeps_one_trip_of_a_tiled_region() {
    let (b, limits) = paged_negation(1026);
    let [flat, rolled] = b.printed(["emit", "roll"], limits, AMPLE);
    let [flat, rolled] = [&flat, &rolled].map(|text| Vec::from_iter(text.lines().map(str::trim)));
    assert_eq!(flat.len(), 1026 + 1);
    // Two buffers and two pieces in each launch, and the two gates that are open in the very first.
    assert_eq!(rolled[0], "8 times, changing 514 numbers:");
    assert_eq!(rolled[1..], [&flat[..128], &flat[1024..]].concat());
}
