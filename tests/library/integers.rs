//! Integer arithmetic at the ends of its range, exact remainders, and `scatter_reduce`.

use tightrope::{DType, Device, ScatterReduce, Tensor, grad};

use crate::mistakes::assert_panics;
use crate::support::*;

const MIN: i32 = i32::MIN;
const MAX: i32 = i32::MAX;
/// The first integer that `f32` lacks.
const ODD: i32 = (1 << 24) + 1;
const EDGES: [i32; 17] =
    [MIN, MIN + 1, -ODD, -33, -7, -2, -1, 0, 1, 2, 3, 31, 32, ODD - 1, ODD, MAX - 1, MAX];

type Binary = (&'static str, fn(&Tensor, &Tensor) -> Tensor, fn(i64, i64) -> i64);

fn floor_divide(a: i64, b: i64) -> i64 {
    (a * b.signum()).checked_div_euclid(b.abs()).unwrap_or(0)
}

fn power(base: i64, exponent: i64) -> i64 {
    match (base, exponent) {
        (-1, _) => 1 - 2 * (exponent & 1),
        (1, _) => 1,
        (_, ..0) => 0,
        _ => base.wrapping_pow(exponent as u32),
    }
}

/// Checks every pair of [`EDGES`] against 64-bit arithmetic, wrapped. All share one kernel.
fn assert_exact(operators: &[Binary]) {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let b = integers(&device, &EDGES, [EDGES.len()]);
        let a = b.unsqueeze(1);
        let results = operators.iter().map(|(_, ours, _)| ours(&a, &b).cast(DType::I32));
        let got = Tensor::stack(&Vec::from_iter(results), 0).to_vec::<i32>().unwrap();
        let mut got = got.into_iter();
        for (name, _, exact) in operators {
            for (a, b) in EDGES.iter().flat_map(|&a| EDGES.map(|b| (a, b))) {
                let want = exact(a.into(), b.into()) as i32;
                assert_eq!(got.next(), Some(want), "{kind}: {name} of {a} and {b}");
            }
        }
    }
}

#[test]
fn divisions_and_powers_have_a_result_for_all_operands() {
    assert_exact(&[
        ("floor_divide", |a, b| a.floor_divide(b), floor_divide),
        ("trunc_divide", |a, b| a.trunc_divide(b), |a, b| a.checked_div(b).unwrap_or(0)),
        ("fmod", |a, b| a.fmod(b), |a, b| a.checked_rem(b).unwrap_or(0)),
        (
            "remainder",
            |a, b| a.remainder(b),
            |a, b| (a - b * floor_divide(a, b)) * i64::from(b != 0),
        ),
        ("wrapping_pow", |a, b| a.wrapping_pow(b), power),
    ]);
}

#[test]
fn bit_operations_have_a_result_for_all_operands() {
    assert_exact(&[
        ("&", |a, b| a & b, |a, b| a & b),
        ("|", |a, b| a | b, |a, b| a | b),
        ("^ and !", |a, b| a ^ !b, |a, b| a ^ !b),
        ("<<", |a, b| a << b, |a, b| if (0..32).contains(&b) { a << b } else { 0 }),
        (">>", |a, b| a >> b, |a, b| a >> if (0..32).contains(&b) { b } else { 31 }),
    ]);
}

#[test]
fn arithmetic_and_comparisons_never_pass_through_floats() {
    assert_exact(&[
        ("+", |a, b| a + b + ODD, |a, b| a + b + i64::from(ODD)),
        ("-", |a, b| -a - b, |a, b| -a - b),
        ("*", |a, b| a * b, |a, b| a * b),
        ("abs and sign", |a, b| a.abs() + b.sign(), |a, b| a.abs() + b.signum()),
        ("rounding", |a, b| a.floor().ceil() + b.round().trunc(), |a, b| a + b),
        ("maximum", |a, b| a.maximum(b), i64::max),
        ("minimum", |a, b| a.minimum(b), i64::min),
        ("clamp", |a, b| a.clamp(b, ODD), |a, b| a.max(b).min(ODD.into())),
        ("eq", |a, b| a.eq(b), |a, b| (a == b).into()),
        ("ne", |a, b| a.ne(b), |a, b| (a != b).into()),
        ("lt", |a, b| a.lt(b), |a, b| (a < b).into()),
        ("ge", |a, b| a.ge(b), |a, b| (a >= b).into()),
    ]);
}

#[test]
fn reductions_of_integers_are_exact() {
    for device in devices() {
        let x = Tensor::from_fn(&device, [300], |at| ODD + (at % 2) as i32);
        let sum = ODD.wrapping_mul(300).wrapping_add(150);
        let scattered = x.narrow(0, 0, 1).scatter_add(0, &x.zeros_like(), &x) - ODD;
        let all =
            [x.sum(0), x.cumsum(0).select(0, -1), scattered.squeeze(0), x.min(0), x.argmax(0)];
        assert_eq!(Tensor::stack(&all, 0).to_vec::<i32>().unwrap(), [sum, sum, sum, ODD, 1]);
    }
}

#[test]
fn remainders_of_floats_are_exact_at_any_ratio() {
    let edges =
        [0.0, 1e-30, 0.1, -0.3, 1.0, 3.0, -41.0, 123.0, 1e9, -3e38, f32::INFINITY, f32::NAN];
    for &kind in kinds() {
        let b = floats(&on(kind).open().unwrap(), &edges, [edges.len()]);
        let pairs = edges.iter().flat_map(|&a| edges.map(|b| (a, b)));
        for (got, (a, b)) in values(&b.unsqueeze(1).fmod(&b)).into_iter().zip(pairs) {
            let agrees = got.to_bits() == (a % b).to_bits() || (got.is_nan() && (a % b).is_nan());
            assert!(agrees, "{kind}: {a} % {b} is {}, not {got}", a % b);
        }
    }
}

#[test]
fn floats_divide_and_round_as_in_pytorch() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let a = floats(&device, &[1.0, 123.0, -2.5, 0.5, 1.5], [5]);
        let b = floats(&device, &[0.1, 41.0, 0.0, f32::INFINITY, -1.0], [5]);
        assert_eq!(values(&a.floor_divide(&b)), [9.0, 3.0, f32::NEG_INFINITY, 0.0, -2.0]);
        assert_eq!(values(&a.trunc_divide(&b))[1..], [3.0, f32::NEG_INFINITY, 0.0, -1.0]);
        assert_eq!(values(&a.round()), [1.0, 123.0, -2.0, 0.0, 2.0]);
    }
}

#[test]
fn types_follow_the_operands() {
    let device = Device::cpu();
    let (whole, real) = (integers(&device, &[3], [1]), floats(&device, &[2.0], [1]));
    let truth = whole.gt(0);
    assert_eq!([(&truth & &truth).dtype(), (!&truth).dtype()], [DType::Bool; 2]);
    assert_eq!([(&truth | &whole).dtype(), (&truth << &truth).dtype()], [DType::I32; 2]);
    assert_eq!([whole.pow(2).dtype(), whole.remainder(&real).dtype()], [DType::F32; 2]);
    assert_panics("&: the operands must be bool or i32, not f32[1]", || &whole & &real);
    assert_panics("!: the operand must be bool or i32, not f32[1]", || !&real);
    assert_panics("wrapping_pow: the operands must be bool or i32", || whole.wrapping_pow(0.5));
    assert_panics("scatter_reduce: index [2] must fit source [1], and [1] off axis 0", || {
        real.scatter_reduce(0, &whole.expand([2]), &real, ScatterReduce::max())
    });
}

const REDUCTIONS: [fn() -> ScatterReduce; 5] = [
    ScatterReduce::sum,
    ScatterReduce::mean,
    ScatterReduce::max,
    ScatterReduce::min,
    ScatterReduce::prod,
];

#[test]
fn a_long_scatter_with_few_rows_combines_its_copies_in_its_own_way() {
    // A prime, so that the last copy's run of terms overshoots.
    const LEN: usize = 1031;
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let index = Tensor::from_fn(&device, [LEN], |at| at as i32 % 2);
        let source = Tensor::from_fn(&device, [LEN], |at| -1 - i32::from(at % 100 == 0));
        let reduce = |how: ScatterReduce| {
            let base = integers(&device, &[7; 3], [3]);
            base.scatter_reduce(0, &index, &source, how.include_self(false))
                .to_vec::<i32>()
                .unwrap()
        };
        assert_eq!(reduce(ScatterReduce::max()), [-1, -1, 7]);
        assert_eq!(reduce(ScatterReduce::prod()), [2048, -1, 7]);
    }
}

#[test]
fn a_sum_does_not_merge_with_a_scatter_of_products() {
    let device = Device::cpu();
    let index = integers(&device, &[0; 4], [2, 2]);
    let source = floats(&device, &[1.0, 4.0, 3.0, 2.0], [2, 2]);
    let y = Tensor::ones(&device, [1, 2]).scatter_reduce(0, &index, &source, ScatterReduce::prod());
    assert_eq!(values(&y.sum(..)), [11.0]);
}

#[test]
fn an_expanded_index_gives_what_a_stored_one_does() {
    let device = Device::cpu();
    let expanded = integers(&device, &[2, 0, 2, 2], [4, 1]).expand([4, 3]);
    let stored = integers(&device, &expanded.to_vec::<i32>().unwrap(), [4, 3]);
    let base = Tensor::from_fn(&device, [3, 3], |at| at as f32 - 3.0);
    let source = Tensor::from_fn(&device, [4, 3], |at| (at * at % 5) as f32);
    for how in REDUCTIONS.iter().flat_map(|how| [true, false].map(|own| how().include_self(own))) {
        let [got, want] = [&expanded, &stored].map(|index| {
            let y = base.scatter_reduce(0, index, &source, how);
            let [of_base, of_source] = grad(&y.square().sum(..), [&base, &source]).unwrap();
            values(&Tensor::cat([&y, &of_base, &of_source], 0))
        });
        assert_eq!(got, want, "{how:?}");
    }
}

#[test]
fn a_nan_reaches_the_extreme_unless_it_is_left_out() {
    for &kind in kinds() {
        let device = on(kind).open().unwrap();
        let base = floats(&device, &[f32::NAN, 0.0], [2]);
        let source = floats(&device, &[1.0, f32::NAN, 2.0], [3]);
        let how = ScatterReduce::max().include_self(false);
        let y = base.scatter_reduce(0, &integers(&device, &[0, 1, 1], [3]), &source, how);
        assert!(matches!(values(&y)[..], [1.0, second] if second.is_nan()));
        assert_eq!(values(&grad(&y.sum(0), [&source]).unwrap()[0]), [1.0, 1.0, 0.0]);
    }
}

#[test]
fn messages_along_two_million_edges_are_never_whole() {
    const SIZES: [usize; 3] = [100_000, 2_000_000, 128];
    let [nodes, edges, channels] = SIZES;
    for &kind in kinds() {
        let device = with_budget(kind, 1 << 40);
        let x = Tensor::from_fn(&device, [nodes, channels], |_| 1.0);
        let [from, to] = [(); 2].map(|()| Tensor::from_fn(&device, [edges], |_| 0));
        let (messages, to) =
            (x.index_select(0, &from).tanh(), to.unsqueeze(1).expand([edges, channels]));
        for how in REDUCTIONS.map(|how| how().include_self(false)) {
            let loss = x.zeros_like().scatter_reduce(0, &to, &messages, how).square().sum(..);
            let plan = device.plan([&loss, &grad(&loss, [&x]).unwrap()[0]]).unwrap();
            // The messages would be twenty times the nodes' features.
            assert!(plan.peak_bytes() < 8 * 4 * x.numel() as u64, "{kind}, {how:?}:\n{plan}");
        }
    }
}
