//! The recurrences of the case format, and the CTC loss.

use tightrope::nn::{Gru, Lstm, Module, RecurrentConfig};
use tightrope::{Ctc, Recurrence, Reduction, Tensor};

use super::Operation;

pub fn apply(operation: &Operation, values: &[Tensor]) -> Option<Tensor> {
    let optional = |n: usize| operation.optional(n, values);
    let operand = |n: usize| optional(n).unwrap();
    let (o, x) = (operation, operand(0));
    // After the input come the lengths, `h`, `c` and the parameters.
    let recurrence = || {
        let options = optional(1).into_iter().fold(Recurrence::new(), Recurrence::lengths);
        let options = optional(8).into_iter().fold(options, Recurrence::projection);
        optional(6).into_iter().fold(options, |options, bias| options.bias(bias, operand(7)))
    };
    let config = || {
        let config = RecurrentConfig::new().num_layers(o.get("num_layers")).bias(o.get("bias"));
        config.bidirectional(o.get("bidirectional")).proj_size(o.get("proj_size"))
    };
    let load = |layer: &dyn Module| {
        let (names, params): (Vec<String>, Vec<_>) = layer.named_params().into_iter().unzip();
        assert_eq!(names, o.get::<Vec<String>>("names"));
        params.iter().zip(4..).for_each(|(param, n)| param.set(operand(n).clone()));
    };

    Some(match &*o.op {
        "lstm" => {
            let (y, [h, c]) = x.lstm(operand(4), operand(5), [2, 3].map(operand), recurrence());
            in_a_row(&[y, h, c])
        }
        "gru" => {
            let (y, h) = x.gru(operand(4), operand(5), operand(2), recurrence());
            in_a_row(&[y, h])
        }
        "lstm_layers" => {
            let layer = Lstm::new(x.device(), x.size(-1), o.get("hidden_size"), config());
            load(&layer);
            let state = optional(2).zip(optional(3)).map(Into::into);
            let (y, [h, c]) = layer.forward_with(x, state, optional(1));
            in_a_row(&[y, h, c])
        }
        "gru_layers" => {
            let layer = Gru::new(x.device(), x.size(-1), o.get("hidden_size"), config());
            load(&layer);
            let (y, h) = layer.forward_with(x, optional(2), optional(1));
            in_a_row(&[y, h])
        }
        "log_softmax_ctc_loss" => {
            let reduction = match &*o.get::<String>("reduction") {
                "mean" => Reduction::Mean,
                "sum" => Reduction::Sum,
                "none" => Reduction::None,
                other => panic!("the reduction `{other}` is unknown"),
            };
            let options = Ctc::new().blank(o.get("blank")).reduction(reduction);
            let options = options.zero_infinity(o.get("zero_infinity"));
            x.log_softmax(-1).ctc_loss(operand(1), operand(2), operand(3), options)
        }
        _ => return None,
    })
}

/// A case has one output.
fn in_a_row(results: &[Tensor]) -> Tensor {
    Tensor::cat(&Vec::from_iter(results.iter().map(|result| result.flatten(0, -1))), 0)
}
