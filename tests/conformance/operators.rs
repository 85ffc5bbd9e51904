//! The operators of the case format, as calls to the public API.

#[path = "integers.rs"]
mod integers;
#[path = "selection.rs"]
mod selection;
#[path = "sequences.rs"]
mod sequences;
#[path = "spatial.rs"]
mod spatial;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tightrope::{Attention, Conv, CrossEntropy, Pool, Reduction, Tensor};

#[derive(Deserialize)]
pub struct Operation {
    pub op: String,
    #[serde(rename = "in")]
    operands: Vec<Option<usize>>,
    #[serde(flatten)]
    attributes: serde_json::Map<String, serde_json::Value>,
}

impl Operation {
    fn get<T: DeserializeOwned>(&self, name: &str) -> T {
        let value = self.attributes.get(name).cloned().unwrap_or_default();
        serde_json::from_value(value)
            .unwrap_or_else(|error| panic!("`{name}` of {}: {error}", self.op))
    }

    fn optional<'a>(&self, n: usize, values: &'a [Tensor]) -> Option<&'a Tensor> {
        self.operands.get(n).copied().flatten().map(|value| &values[value])
    }

    fn lengths(&self, name: &str) -> Vec<usize> {
        self.get(name)
    }
}

pub fn apply(operation: &Operation, values: &[Tensor]) -> Result<Tensor, String> {
    let optional = |n: usize| operation.optional(n, values);
    let operand = |n: usize| optional(n).unwrap();
    let all = || (0..operation.operands.len()).map(operand);
    let (o, x) = (operation, operand(0));
    // To PyTorch's reductions, no axes means all.
    let axes = || {
        let listed = o.get::<Option<Vec<isize>>>("dims").filter(|axes| !axes.is_empty());
        listed.unwrap_or_else(|| (0..x.rank() as isize).collect())
    };
    let reduced =
        |kept: Tensor, axes: Vec<isize>| if o.get("keepdim") { kept } else { kept.squeeze(axes) };
    let last_axes = || (-o.get::<isize>("last_dims")..0).collect::<Vec<_>>();
    // Applies the optional weight and bias, which have `trailing` axes of the result after them.
    let affine = |y: Tensor, first: usize, trailing: usize| {
        let lift = |t: &Tensor| t.reshape([t.shape(), &vec![1; trailing]].concat());
        let y = optional(first).map_or(y.clone(), |weight| y * lift(weight));
        optional(first + 1).map_or(y.clone(), |bias| y + lift(bias))
    };
    let conv = || {
        let options = Conv::new().stride(o.lengths("stride")).padding(o.lengths("padding"));
        let options = options.dilation(o.lengths("dilation")).groups(o.get("groups"));
        optional(2).into_iter().fold(options, Conv::bias)
    };
    let pool = || {
        Pool::new(o.lengths("kernel_size"))
            .stride(o.lengths("stride"))
            .padding(o.lengths("padding"))
    };

    Ok(match &*o.op {
        "abs" => x.abs(),
        "neg" => -x,
        "exp" => x.exp(),
        "log" => x.log(),
        "log1p" => x.log1p(),
        "sqrt" => x.sqrt(),
        "rsqrt" => x.rsqrt(),
        "tanh" => x.tanh(),
        "sigmoid" => x.sigmoid(),
        "sin" => x.sin(),
        "cos" => x.cos(),
        "erf" => x.erf(),
        "relu" => x.relu(),
        "silu" => x.silu(),
        "gelu" if o.get("tanh") => x.gelu_tanh(),
        "gelu" => x.gelu(),
        "leaky_relu" => x.leaky_relu(o.get("slope")),
        "add" => x + operand(1),
        "sub" => x - operand(1),
        "mul" => x * operand(1),
        "div" => x / operand(1),
        "pow" => x.pow(operand(1)),
        "maximum" => x.maximum(operand(1)),
        "minimum" => x.minimum(operand(1)),
        "eq" => x.eq(operand(1)),
        "ne" => x.ne(operand(1)),
        "lt" => x.lt(operand(1)),
        "le" => x.le(operand(1)),
        "gt" => x.gt(operand(1)),
        "ge" => x.ge(operand(1)),
        "matmul" => x.matmul(operand(1)),
        "where" => x.where_cond(operand(1), operand(2)),
        "sum" => reduced(x.sum_keepdim(axes()), axes()),
        "mean" => reduced(x.mean_keepdim(axes()), axes()),
        "max" => reduced(x.max_keepdim(axes()), axes()),
        "min" => reduced(x.min_keepdim(axes()), axes()),
        "logsumexp" => reduced(x.logsumexp_keepdim(axes()), axes()),
        "var" => reduced(x.var_keepdim(axes(), o.get("correction")), axes()),
        "argmax" => {
            let axes = o.get::<Option<isize>>("dim").map_or_else(axes, |axis| vec![axis]);
            reduced(x.argmax_keepdim(&axes), axes)
        }
        "cumsum" => x.cumsum(o.get("dim")),
        "softmax" => x.softmax(o.get("dim")),
        "log_softmax" => x.log_softmax(o.get("dim")),
        "permute" => x.permute(o.get::<Vec<isize>>("dims")),
        "flip" => x.flip(o.get::<Vec<isize>>("dims")),
        "expand" => x.expand(o.get::<Vec<isize>>("shape")),
        "reshape" => x.reshape(o.get::<Vec<isize>>("shape")),
        "narrow" => x.narrow(o.get("dim"), o.get::<isize>("start"), o.get("length")),
        "tril" => x.tril(o.get("diagonal")),
        "triu" => x.triu(o.get("diagonal")),
        "cat" => Tensor::cat(all(), o.get("dim")),
        "einsum" => Tensor::einsum(&o.get::<String>("equation"), all()),
        "gather" => x.gather(o.get("dim"), operand(1)),
        "index_select" => x.index_select(o.get("dim"), operand(1)),
        "scatter_add" => x.scatter_add(o.get("dim"), operand(1), operand(2)),
        "embedding" => x.embedding(operand(1)),
        "conv1d" => x.conv1d(operand(1), conv()),
        "conv2d" => x.conv2d(operand(1), conv()),
        "conv3d" => x.conv3d(operand(1), conv()),
        "avg_pool2d" => x.avg_pool2d(pool()),
        "max_pool2d" => {
            x.max_pool2d(pool().dilation(o.lengths("dilation")).ceil_mode(o.get("ceil_mode")))
        }
        "layer_norm" => affine(x.layer_norm(last_axes(), o.get("eps")), 1, 0),
        "rms_norm" => affine(
            x.rms_norm(last_axes(), o.get::<Option<f64>>("eps").unwrap_or(f64::EPSILON)),
            1,
            0,
        ),
        "group_norm" => affine(x.group_norm(o.get("groups"), o.get("eps")), 1, x.rank() - 2),
        "batch_norm" => {
            let statistics = optional(1).zip(optional(2)).filter(|_| !o.get::<bool>("training"));
            affine(
                x.batch_norm(statistics.map(Into::into), o.get("eps")),
                3,
                x.rank().saturating_sub(2),
            )
        }
        "cross_entropy" => {
            let reduction = match &*o.get::<String>("reduction") {
                "mean" => Reduction::Mean,
                "sum" => Reduction::Sum,
                "none" => Reduction::None,
                other => return Err(format!("the reduction `{other}` is unknown")),
            };
            let options =
                CrossEntropy::new().ignore_index(o.get("ignore_index")).reduction(reduction);
            x.cross_entropy_with(
                operand(1),
                optional(2).into_iter().fold(options, CrossEntropy::weight),
            )
        }
        "attention" => {
            let options = optional(3)
                .into_iter()
                .fold(Attention::new().causal(o.get("causal")), Attention::mask);
            let options =
                o.get::<Option<usize>>("window").into_iter().fold(options, Attention::window);
            let options = o.get::<Option<f64>>("scale").into_iter().fold(options, Attention::scale);
            let options = optional(4).into_iter().fold(options, Attention::documents);
            x.attention(operand(1), operand(2), options)
        }
        other => [integers::apply, selection::apply, sequences::apply, spatial::apply]
            .iter()
            .find_map(|apply| apply(operation, values))
            .ok_or_else(|| format!("the operator `{other}` is unknown"))?,
    })
}
