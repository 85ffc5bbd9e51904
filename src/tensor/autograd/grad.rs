//! Reverse-mode differentiation. There is no tape: a gradient is more graph.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::derivative::input_gradient;
use super::inverse::Rebuilt;
use crate::graph::{DType, Derivative, Op};
use crate::runtime::{Node, Recipe};
use crate::tensor::Tensor;
use crate::tensor::composites::custom;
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
