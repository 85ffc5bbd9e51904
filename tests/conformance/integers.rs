//! The case format's divisions, bit operations and `scatter_reduce`.

use tightrope::{ScatterReduce, Tensor};

use super::Operation;

pub fn apply(operation: &Operation, values: &[Tensor]) -> Option<Tensor> {
    let operand = |n: usize| operation.optional(n, values).unwrap();
    let x = operand(0);
    Some(match &*operation.op {
        "round" => x.round(),
        "trunc" => x.trunc(),
        "floor_divide" => x.floor_divide(operand(1)),
        "trunc_divide" => x.trunc_divide(operand(1)),
        "remainder" => x.remainder(operand(1)),
        "fmod" => x.fmod(operand(1)),
        "wrapping_pow" => x.wrapping_pow(operand(1)),
        "bitwise_and" => x & operand(1),
        "bitwise_or" => x | operand(1),
        "bitwise_xor" => x ^ operand(1),
        "bitwise_not" => !x,
        "bitwise_left_shift" => x << operand(1),
        "bitwise_right_shift" => x >> operand(1),
        "scatter_reduce" => {
            let how = match &*operation.get::<String>("reduce") {
                "sum" => ScatterReduce::sum(),
                "mean" => ScatterReduce::mean(),
                "amax" => ScatterReduce::max(),
                "amin" => ScatterReduce::min(),
                "prod" => ScatterReduce::prod(),
                _ => return None,
            };
            let how = how.include_self(operation.get("include_self"));
            x.scatter_reduce(operation.get("dim"), operand(1), operand(2), how)
        }
        _ => return None,
    })
}
