//! Reverse-mode differentiation. There is no tape: a gradient is more graph.

use std::f64::consts::FRAC_2_SQRT_PI;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::inverse::Rebuilt;
use super::{Tensor, custom};
use crate::graph::{BinaryOp, DType, Derivative, Op, ReduceOp, UnaryOp, shape};
use crate::runtime::{Node, Recipe};
use crate::{Error, ErrorKind, Result};

/// The gradients of `loss` with respect to `inputs`.
///
/// They are ordinary lazy `f32` tensors, so they can be used, evaluated together with
/// [`Device::eval`](crate::Device::eval), or differentiated again.
///
/// ```
/// use tightrope::{Device, Tensor, grad};
///
/// let x = Tensor::from_vec(&Device::cpu(), vec![1.0, 2.0], [2]);
/// let [dx] = grad(&x.square().sum(0), [&x])?;
/// assert_eq!(dx.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
///
/// # Errors
/// [`ErrorKind::NoGradient`] if no differentiable path leads from an input to the loss.
///
/// # Panics
/// If the loss is not a single float.
#[track_caller]
pub fn grad<const N: usize>(loss: &Tensor, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
    let mut all = loss.grad(inputs)?.into_iter();
    Ok(inputs.map(|_| all.next().expect("each input has a gradient")))
}

impl Tensor {
    /// [`grad`] of this loss, for any number of inputs.
    #[track_caller]
    pub fn grad<'a>(&self, inputs: impl IntoIterator<Item = &'a Self>) -> Result<Vec<Self>> {
        let inputs: Vec<&Self> = inputs.into_iter().collect();
        let missing = |input: &Self| {
            let message = format!(
                "the loss made at {} has no gradient with respect to the {}{:?} tensor made at {}: it \
                 does not depend on it, or only through `detach`, integers or comparisons",
                self.node.origin,
                input.dtype(),
                input.shape(),
                input.node.origin,
            );
            Error::new(ErrorKind::NoGradient, message)
        };
        let found = gradients(self, &inputs)?.into_iter().zip(&inputs);
        found.map(|(gradient, input)| gradient.ok_or_else(|| missing(input))).collect()
    }
}

/// The gradient of each input that the loss depends on.
#[track_caller]
pub(crate) fn gradients<'a>(loss: &'a Tensor, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
    let is_scalar = loss.dtype().is_float() && loss.numel() == 1;
    assert!(is_scalar, "grad: the loss must be one float, not {}{:?}", loss.dtype(), loss.shape());
    let wanted: FxHashSet<u64> = inputs.iter().map(|input| input.node.id).collect();
    let path = between(&wanted, &loss.node);
    let on_path: FxHashSet<u64> = path.iter().map(|node| node.id).collect();

    let mut sums: FxHashMap<u64, Tensor> = FxHashMap::default();
    let mut rebuilt = Rebuilt::default();
    sums.insert(loss.node.id, loss.ones_like());
    // The outputs of a custom operator go together, and any other node alone.
    for nodes in path.chunk_by(|a, b| custom::same_call(a, b)).rev() {
        let take = |&node: &&'a Arc<Node>| {
            let sum = if wanted.contains(&node.id) {
                sums.get(&node.id).cloned()
            } else {
                sums.remove(&node.id)
            };
            Some((&**node, sum?))
        };
        let (node, upstream) = (nodes[0], Vec::from_iter(nodes.iter().filter_map(take)));
        let (Some((_, g)), Recipe::Op(op)) = (upstream.first(), &node.recipe) else { continue };
        node.origin.backward(op.name()).pin(|| {
            rebuilt.learn_from(node);
            let output = rebuilt.get(node);
            let operands: Vec<Tensor> =
                node.inputs.iter().map(|input| rebuilt.get(input)).collect();
            let mut declared = None;
            for (position, input) in
                differentiable_inputs(node).filter(|(_, input)| on_path.contains(&input.id))
            {
                let part = match op {
                    Op::Custom { definition, .. } => {
                        let all = declared.get_or_insert_with(|| {
                            custom::gradients(definition, &operands, &upstream)
                        });
                        all[position].take().ok_or_else(|| {
                            custom::missing_gradient(definition, position, &node.origin)
                        })?
                    }
                    _ => input_gradient(op, position, &operands, &output, g),
                };
                let sum = sums.remove(&input.id).map_or(part.clone(), |sum| sum + part);
                sums.insert(input.id, sum);
            }
            Ok::<(), Error>(())
        })?;
    }
    let found = |input: &&Tensor| {
        sums.get(&input.node.id)
            .filter(|_| on_path.contains(&input.node.id))
            .map(|sum| sum.node.origin.pin(|| sum.cast(DType::F32)))
    };
    Ok(inputs.iter().map(found).collect())
}

/// The nodes on a differentiable path from one of `wanted` to `loss`, in the program's order.
fn between<'a>(wanted: &FxHashSet<u64>, loss: &'a Arc<Node>) -> Vec<&'a Arc<Node>> {
    let oldest = wanted.iter().copied().min().unwrap_or(u64::MAX);
    let (mut nodes, mut seen, mut stack) = (Vec::new(), FxHashSet::default(), vec![loss]);
    while let Some(node) = stack.pop() {
        if node.id >= oldest && seen.insert(node.id) {
            nodes.push(node);
            stack.extend(differentiable_inputs(node).map(|(_, input)| input));
        }
    }
    nodes.sort_unstable_by_key(|node| node.id);
    let mut reached = wanted.clone();
    nodes.retain(|node| {
        if differentiable_inputs(node).any(|(_, input)| reached.contains(&input.id)) {
            reached.insert(node.id);
        }
        reached.contains(&node.id)
    });
    nodes
}

fn differentiable_inputs(node: &Node) -> impl Iterator<Item = (usize, &Arc<Node>)> {
    let (first, count) = match node.recipe {
        Recipe::Op(Op::Alias(Derivative::Identity | Derivative::Inverse { .. })) => (0, 1),
        Recipe::Op(Op::Alias(Derivative::Convolution(_))) => (1, 2),
        Recipe::Op(Op::Alias(_)) => (1, 1),
        _ => (0, node.inputs.len()),
    };
    node.inputs
        .iter()
        .enumerate()
        .skip(first)
        .take(count)
        .filter(|(_, input)| input.dtype.is_float())
}

/// The gradient of one input of `y = op(inputs)`, given the gradient `g` of `y`.
fn input_gradient(op: &Op, position: usize, inputs: &[Tensor], y: &Tensor, g: &Tensor) -> Tensor {
    let x = &inputs[position];
    // The axes along which one shape is a broadcast of the other.
    let repeated =
        || (0..x.rank()).filter(|&axis| x.shape()[axis] != y.shape()[axis]).collect::<Vec<_>>();
    match *op {
        Op::Unary(op) => unary_gradient(op, x, y, g),
        Op::Binary(op) => binary_gradient(op, position == 0, x, &inputs[1 - position], y, g),
        Op::Select if position == 1 => inputs[0].where_cond(g, g.zeros_like()),
        Op::Select => inputs[0].where_cond(g.zeros_like(), g),
        Op::Alias(Derivative::Softmax { axis }) => y * (g - (g * y).sum_keepdim(axis)),
        Op::Alias(Derivative::Windows(ref steps)) => g.overlap_windows(steps, x.shape()),
        Op::Alias(Derivative::Convolution(ref axes)) if position == 1 => {
            g.convolution_input_gradient(x, &inputs[2], axes)
        }
        Op::Alias(Derivative::Convolution(ref axes)) => {
            g.convolution_weight_gradient(&inputs[1], x, axes)
        }
        Op::Alias(Derivative::Identity | Derivative::Inverse { .. }) => g.clone(),
        Op::Ensure(ref message) => g.ensure(&inputs[1], message),
        Op::Transient => g.transient(),
        Op::Alias(Derivative::Unrounded) => g.clone(),
        Op::Reshape => g.reshape(x.shape()),
        Op::Permute(ref order) => g.permute(shape::inverse(order)),
        Op::Expand => g.sum_keepdim(repeated()),
        Op::Slice { axis, start, step } => slice_gradient(axis, start, step, x, g),
        Op::Shear { axis, by, start, slope } => g.unshear(axis, by, start, slope, x.shape()[axis]),
        Op::Pad { axis, before } => g.narrow(axis as isize, before, x.shape()[axis]),
        // A step may want only the gradient, so that checks the indices too.
        Op::Gather { axis, checked } => g.scatter_aligned(axis, &inputs[1], x.shape(), checked),
        Op::Scatter { axis, checked } => {
            let table = g.broadcast_to(&shape::with_axis(x.shape(), axis, y.shape()[axis]));
            table.gather_aligned(axis, &inputs[0], checked)
        }
        Op::Reduce(ReduceOp::Sum) => g.broadcast_to(x.shape()),
        Op::Reduce(extreme) => {
            let winners = x.is_extreme(extreme, &repeated());
            winners.where_cond(g / winners.sum_keepdim(repeated()), x.zeros_like())
        }
        Op::Matmul if position == 0 => g.product(&inputs[1].t()),
        Op::Matmul => inputs[0].t().product(g),
        Op::Custom { .. } => unreachable!("it declares its own gradients"),
        Op::Source(_)
        | Op::Scalar(_)
        | Op::Literal(_)
        | Op::Size(_)
        | Op::Iota
        | Op::Alias(Derivative::None) => {
            unreachable!("{op:?} has no differentiable input")
        }
    }
}

fn unary_gradient(op: UnaryOp, x: &Tensor, y: &Tensor, g: &Tensor) -> Tensor {
    match op {
        UnaryOp::Neg => -g,
        UnaryOp::Abs => g * x.sign(),
        UnaryOp::Exp => g * y,
        UnaryOp::Log => g / x,
        UnaryOp::Log1p => g / (x + x.ones_like()),
        UnaryOp::Sqrt => g / (y + y),
        UnaryOp::Rsqrt => g * (y.literal(-0.5) * y * y * y),
        UnaryOp::Tanh => g * (y.ones_like() - y.square()),
        UnaryOp::Sigmoid => g * (y * (y.ones_like() - y)),
        UnaryOp::Sin => g * x.cos(),
        UnaryOp::Cos => -(g * x.sin()),
        UnaryOp::Erf => g * ((-x.square()).exp() * x.literal(FRAC_2_SQRT_PI)),
        UnaryOp::Floor => g.zeros_like(),
        UnaryOp::ToBf16 => g.cast(DType::BF16),
        // Gradients are often too small for f16.
        UnaryOp::ToF16 | UnaryOp::Widen => g.clone(),
        UnaryOp::IsNan | UnaryOp::ToFloat | UnaryOp::ToInt | UnaryOp::Uniform => {
            unreachable!("{op:?} does not map floats to floats")
        }
    }
}

fn binary_gradient(
    op: BinaryOp,
    is_left: bool,
    x: &Tensor,
    other: &Tensor,
    y: &Tensor,
    g: &Tensor,
) -> Tensor {
    let zero = || g.zeros_like();
    let shared_unless =
        |loses: Tensor| loses.where_cond(zero(), x.eq(other).where_cond(g * g.literal(0.5), g));
    match (op, is_left) {
        (BinaryOp::Add, _) | (BinaryOp::Sub, true) => g.clone(),
        (BinaryOp::Sub, false) => -g,
        (BinaryOp::Mul, _) => g * other,
        (BinaryOp::Div, true) => g / other,
        (BinaryOp::Div, false) => -(g * y) / x,
        // The limits at zero are PyTorch's.
        (BinaryOp::Pow, true) => {
            other.eq(zero()).where_cond(zero(), g * other * x.pow(other - g.ones_like()))
        }
        (BinaryOp::Pow, false) => {
            (other.eq(zero()) & x.ge(zero())).where_cond(zero(), g * y * other.log())
        }
        (BinaryOp::Max, _) => shared_unless(x.lt(other)),
        (BinaryOp::Min, _) => shared_unless(x.gt(other)),
        (
            BinaryOp::Eq
            | BinaryOp::Ne
            | BinaryOp::Lt
            | BinaryOp::Le
            | BinaryOp::Below
            | BinaryOp::Mix,
            _,
        ) => {
            unreachable!("{op:?} does not give a float")
        }
    }
}

/// Puts `g` back where the slice came from, with zeros around and between.
fn slice_gradient(axis: usize, start: usize, step: isize, x: &Tensor, g: &Tensor) -> Tensor {
    let (count, along) = (g.shape()[axis], axis as isize);
    if count == 0 {
        return x.zeros_like();
    }
    let span = (count - 1) * step.unsigned_abs() + 1;
    let (mut spread, first) =
        if step < 0 { (g.flip(axis), start + 1 - span) } else { (g.clone(), start) };
    if span > count {
        let gaps = spread.unsqueeze(along + 1).pad(along + 1, 0, step.unsigned_abs() - 1);
        spread = gaps.flatten(along, along + 1).narrow(along, 0, span);
    }
    spread.pad(along, first, x.shape()[axis] - first - span)
}
