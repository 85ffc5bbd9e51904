//! The operators of the case format that sort, select, write at indices, scan and repeat.

use tightrope::{IndexPut, Lookup, Sort, Tensor, TopK};

use super::Operation;

pub fn apply(operation: &Operation, values: &[Tensor]) -> Option<Tensor> {
    let optional = |n: usize| operation.optional(n, values);
    let operand = |n: usize| optional(n).unwrap();
    let (o, x) = (operation, operand(0));
    let flag = |name: &str| o.get::<Option<bool>>(name);
    let sort = || Sort::new().descending(flag("descending").unwrap_or(false));
    // A case has one output, so it says which of a pair it means.
    let either = |(values, indices)| if flag("indices") == Some(true) { indices } else { values };
    let indices_from = |first: usize| (first..o.operands.len()).map(optional);

    Some(match &*o.op {
        "sort" => either(x.sort_with(o.get("dim"), sort())),
        "argsort" => x.argsort_with(o.get("dim"), sort()),
        "topk" => {
            let options = TopK::new().largest(flag("largest").unwrap_or(true));
            either(x.topk_with(o.get("k"), o.get("dim"), options))
        }
        "index_add" => match o.get::<Option<f64>>("alpha") {
            Some(alpha) if !x.dtype().is_float() => {
                x.index_add_with(o.get("dim"), operand(1), operand(2), alpha as i32)
            }
            Some(alpha) => x.index_add_with(o.get("dim"), operand(1), operand(2), alpha),
            None => x.index_add(o.get("dim"), operand(1), operand(2)),
        },
        "index_copy" => x.index_copy(o.get("dim"), operand(1), operand(2)),
        "scatter" => match optional(2) {
            Some(source) => x.scatter(o.get("dim"), operand(1), source),
            None => x.scatter(o.get("dim"), operand(1), o.get::<f64>("value")),
        },
        "index" => x.index(indices_from(1)),
        "index_put" => {
            let options = IndexPut::new().accumulate(o.get("accumulate"));
            x.index_put_with(indices_from(2), operand(1), options)
        }
        "bincount" => match optional(1) {
            Some(weights) => x.bincount_with(o.get("minlength"), weights),
            None => x.bincount(o.get("minlength")),
        },
        "padded_embedding" => {
            x.embedding_with(operand(1), Lookup::new().padding_idx(o.get::<isize>("padding_idx")))
        }
        "grouped_mm" => x.grouped_mm(operand(1), operand(2)),
        "prod" if o.get("keepdim") => x.prod_keepdim(o.get::<isize>("dim")),
        "prod" => x.prod(o.get::<isize>("dim")),
        "cumprod" => x.cumprod(o.get("dim")),
        "logcumsumexp" => x.logcumsumexp(o.get("dim")),
        "cummax" => either(x.cummax(o.get("dim"))),
        "cummin" => either(x.cummin(o.get("dim"))),
        "roll" => {
            let moves = o.get::<Vec<isize>>("shifts").into_iter().zip(o.get::<Vec<isize>>("dims"));
            moves.fold(x.clone(), |x, (shift, axis)| x.roll(shift, axis))
        }
        "repeat" => x.repeat(o.lengths("repeats")),
        "tile" => x.tile(o.lengths("dims")),
        "repeat_interleave" => x.repeat_interleave(o.get("repeats"), o.get("dim")),
        _ => return None,
    })
}
