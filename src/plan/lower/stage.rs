//! Stage: do a long reduction or scatter with few results in two steps.
//!
//! The first step has many results, so it fills the device, and no sum runs on for so long that
//! rounding swallows its terms.

use std::sync::Arc;

use super::{Access, Operation, Program, Reason, Storage, Strip, Value, ValueId};
use crate::graph::kernel::{Body, Bounds, Instruction, KernelKind, RESULT, Scalar};
use crate::graph::{BinaryOp, Costs, DType, ReduceOp, shape};

/// The terms that one partial result aims to combine.
const TERMS_PER_PART: usize = 1 << 14;

/// With this many terms for each result, a reduction is staged however many results it has.
const MAX_TERMS: usize = 1 << 20;

/// The fewest terms that one copy of a scatter's result is worth.
const TERMS_PER_SCATTER: usize = 256;

/// About the most elements of a transient value that are in memory at once.
const MOST_TRANSIENT: usize = 1 << 22;

pub(in crate::plan) fn stage(program: &mut Program, costs: &Costs) {
    // A strip would reach only one of a scatter's copies.
    let copies_scatters = !program.is_stripped();
    for mut operation in std::mem::take(&mut program.operations) {
        while let KernelKind::Reduce(reduce) = operation.kind
            && program.values[operation.result()].rows() == 1
        {
            let (results, terms) = operation.extents.split_at(operation.parallel);
            let [results, terms] = [results, terms].map(|axes| axes.iter().product::<usize>());
            let most =
                if results < costs.parallel_results { 4 * TERMS_PER_PART } else { MAX_TERMS };
            if terms <= most {
                break;
            }
            let merge = split_off_parts(program, &mut operation, reduce, terms / TERMS_PER_PART);
            program.operations.push(std::mem::replace(&mut operation, merge));
        }
        if operation.kind == KernelKind::Scatter
            && copies_scatters
            && let Some(merge) = split_off_scatters(program, &mut operation, costs)
        {
            program.operations.push(std::mem::replace(&mut operation, merge));
        }
        program.operations.push(operation);
    }
}

/// Gives a long scatter with few rows a few copies of its result to write to, and returns their merge.
fn split_off_scatters(
    program: &mut Program,
    first: &mut Operation,
    costs: &Costs,
) -> Option<Operation> {
    let result = program.values[first.result()].clone();
    let (rows, terms) = first.extents.split_at(first.parallel);
    let [rows, terms] = [rows, terms].map(|axes| axes.iter().product::<usize>());
    // The copies stay small beside what the scatter reads, of which a transient input is never whole.
    let held =
        |value: &Value| if value.transient { value.len().min(MOST_TRANSIENT) } else { value.len() };
    let room = first.inputs().map(|input| held(&program.values[input])).max()? / 4;
    let (axis, len) = (first.parallel, result.len());
    let parts = (costs.parallel_rows / rows)
        .min(terms / TERMS_PER_SCATTER)
        .min(room / len)
        .min(*first.extents.get(axis)?);
    if parts < 2 {
        return None;
    }
    let reduce = first.body.reduce;
    divide_axis(first, axis, parts, reduce.identity(result.dtype));
    first.parallel += 1;
    let (parts, dtype, whole) = (first.extents[axis], result.dtype, first.result());
    let partial = add_partial(program, whole, vec![parts, len]);
    first.accesses[RESULT].value = Some(partial);
    first.accesses[RESULT].strides[axis] = len as i64;
    let accesses =
        vec![Access::plain(whole, vec![1, 0]), Access::plain(partial, vec![1, len as i64])];
    Some(merge(first, reduce, dtype, vec![len, parts], 1, accesses))
}

fn add_partial(program: &mut Program, result: ValueId, shape: Vec<usize>) -> ValueId {
    let reason = if program.checks.contains(&result) { Reason::Check } else { Reason::Partial };
    // The result's axes come first, so they keep their strips.
    let parts = shape.iter().product::<usize>() / program.values[result].len();
    let strip =
        program.values[result].strip.map(|strip| Strip { unit: strip.unit * parts, ..strip });
    program.add_value(Value {
        shape,
        strip,
        storage: Storage::Arena,
        transient: false,
        hint: None,
        reason,
        grain: 1,
        ..program.values[result].clone()
    })
}

fn merge(
    first: &Operation,
    reduce: ReduceOp,
    dtype: DType,
    extents: Vec<usize>,
    parallel: usize,
    accesses: Vec<Access>,
) -> Operation {
    let body = Arc::new(Body::single(Instruction::Load { access: 1, displacement: None }, dtype));
    let mut merge = Operation {
        kind: KernelKind::Reduce(reduce),
        body,
        extents,
        parallel,
        accesses,
        scalars: Vec::new(),
        credit: first.credit.clone(),
        call: None,
    };
    merge.coalesce();
    merge
}

/// Makes `first` compute about `wanted` partial results for each result, and returns their merge.
fn split_off_parts(
    program: &mut Program,
    first: &mut Operation,
    reduce: ReduceOp,
    wanted: usize,
) -> Operation {
    let (result, result_axes) = (first.accesses[RESULT].clone(), first.parallel);
    let dtype = program.values[first.result()].dtype;

    // Outer serial axes become parallel: whole while they are short, and the last one in runs.
    let mut parts = 1;
    while parts * 2 <= wanted {
        let (axis, missing) = (first.parallel, wanted / parts);
        if first.extents[axis] > missing {
            divide_axis(first, axis, missing, reduce.identity(dtype));
        }
        parts *= first.extents[axis];
        first.parallel += 1;
    }

    let partial_shape = first.extents[..first.parallel].to_vec();
    let strides = shape::strides(&partial_shape);
    let partial = add_partial(program, first.result(), partial_shape.clone());
    let padded = |strides: &[i64], rank: usize| {
        strides.iter().copied().chain(std::iter::repeat(0)).take(rank).collect::<Vec<_>>()
    };
    first.accesses[RESULT] = Access::plain(partial, padded(&strides, first.extents.len()));
    first.coalesce();

    let result =
        Access { strides: padded(&result.strides[..result_axes], strides.len()), ..result };
    merge(
        first,
        reduce,
        dtype,
        partial_shape,
        result_axes,
        vec![result, Access::plain(partial, strides)],
    )
}

/// Replaces `axis` with about `parts` runs. A last run that overshoots contributes `identity`.
fn divide_axis(operation: &mut Operation, axis: usize, parts: usize, identity: u32) {
    let extent = operation.extents[axis];
    let even = (parts..=2 * parts).find(|&count| extent.is_multiple_of(count));
    let run = extent.div_ceil(even.unwrap_or(parts));
    if !extent.is_multiple_of(run) {
        for access in &mut operation.accesses[1..] {
            if access.value.is_some() && access.bounds == Bounds::Inside {
                access.bounds = Bounds::Clamped;
            }
        }
        // Counting from the axis's end keeps the test right where 32-bit positions would wrap.
        let mut strides = vec![0; operation.extents.len()];
        strides[axis] = 1;
        operation.accesses.push(Access::position(-(extent as i64), strides));
        operation.scalars.push(Scalar::Fixed(run as u32));

        let body = Arc::make_mut(&mut operation.body);
        let dtype = body.dtype(body.value);
        let mut integer = |instruction| body.push(instruction, DType::I32);
        let position = integer(Instruction::Index(operation.accesses.len() - 1));
        let zero = integer(Instruction::Literal(0));
        let run = integer(Instruction::Scalar(operation.scalars.len() - 1));
        let before = integer(Instruction::Binary(BinaryOp::Lt, position, zero));
        let wrapped = integer(Instruction::Binary(BinaryOp::Le, run, position));
        let inside = integer(Instruction::Binary(BinaryOp::Max, before, wrapped));
        let identity = body.push(Instruction::Literal(identity), dtype);
        body.value = body.push(Instruction::Select(inside, body.value, identity), dtype);
    }
    operation.extents.splice(axis..=axis, [extent.div_ceil(run), run]);
    for access in &mut operation.accesses {
        access.change_strides(&|strides| strides.insert(axis, strides[axis] * run as i64));
    }
}
