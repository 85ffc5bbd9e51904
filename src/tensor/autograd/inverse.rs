//! Declared inverses: the backward pass rebuilds a function's inputs from its outputs.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{Derivative, Op};
use crate::runtime::{Handle, Node, Origin, Recipe};
use crate::tensor::Tensor;

/// Applies `forward`, and has the backward pass get its inputs from `inverse` instead of keeping
/// them. Whatever `forward` computes on the way is computed again from those.
///
/// Other users of an input that come before this call still keep it, so put them inside `forward`.
/// In a stack of such functions only the last outputs are kept, whatever its depth. It is opt-in
/// because rebuilt values differ by rounding, and nothing checks that `inverse` is right. Guard a
/// division with [`Tensor::ensure`].
///
/// ```
/// use tightrope::{Device, Tensor, grad, invertible};
///
/// let x = Tensor::from_vec(&Device::cpu(), vec![0.5, 2.0], [2]);
/// let [y] = invertible([&x], |[x]| [x.square()], |[y]| [y.sqrt()]);
/// assert_eq!(grad(&y.sum(0), [&x])?[0].to_vec::<f32>()?, [1.0, 4.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
///
/// # Panics
/// If `inverse` gives other shapes or types than the inputs have, or if it draws random numbers,
/// which would not be those that `forward` drew. Make a mask outside, and use it in both.
#[track_caller]
pub fn invertible<const N: usize, const M: usize>(
    inputs: [&Tensor; N],
    forward: impl FnOnce([&Tensor; N]) -> [Tensor; M],
    inverse: impl FnOnce([&Tensor; M]) -> [Tensor; N],
) -> [Tensor; M] {
    let origin = Origin::caller();
    let outputs = forward(inputs);
    let stand_ins = origin
        .pin(|| outputs.each_ref().map(|y| y.apply(Op::Alias(Derivative::Identity), y.shape())));
    let random_states = || inputs.map(|x| x.device().random_state());
    let before = random_states();
    let mut rebuilt = inverse(stand_ins.each_ref());
    assert!(
        random_states() == before,
        "invertible: the inverse draws random numbers, as dropout does"
    );
    for (x, back) in inputs.iter().zip(&mut rebuilt) {
        let fits = x.shape() == back.shape() && x.dtype().mixes_with(back.dtype());
        assert!(fits, "invertible: the inverse gives {back:?} for {x:?}");
        *back = back.cast(x.dtype());
    }

    let op = Op::Alias(Derivative::Inverse { inputs: N, outputs: M });
    let declaration: Vec<&Tensor> =
        inputs.into_iter().chain(&outputs).chain(&stand_ins).chain(&rebuilt).collect();
    let declare =
        |y: &Tensor| y.derive(op.clone(), &[&[y], &declaration[..]].concat(), y.shape(), y.dtype());
    origin.pin(|| outputs.each_ref().map(declare))
}

/// The forward values that a backward pass sees in place of the originals, by node.
#[derive(Default)]
pub(in crate::tensor) struct Rebuilt {
    values: FxHashMap<u64, Tensor>,
    /// The first stand-in of each declaration that has been dealt with.
    learned: FxHashSet<u64>,
}

impl Rebuilt {
    pub fn get(&self, node: &Arc<Node>) -> Tensor {
        self.values.get(&node.id).cloned().unwrap_or_else(|| Tensor { node: Handle::to(node) })
    }

    /// Rebuilds a function's inputs and inner values, if `node` is the first of its outputs that
    /// the backward pass has reached. Later functions have rebuilt its outputs by then.
    pub fn learn_from(&mut self, node: &Node) {
        let Recipe::Op(Op::Alias(Derivative::Inverse { inputs, outputs })) = node.recipe else {
            return;
        };
        let (xs, rest) = node.inputs[1..].split_at(inputs);
        let (ys, rest) = rest.split_at(outputs);
        let (stand_ins, inverses) = rest.split_at(outputs);
        if !self.learned.insert(stand_ins[0].id) {
            return;
        }
        for (stand_in, y) in stand_ins.iter().zip(ys) {
            self.values.insert(stand_in.id, self.get(y));
        }
        self.repeat(inverses, stand_ins);
        for (x, inverse) in xs.iter().zip(inverses) {
            let value = self.get(inverse);
            if matches!(x.recipe, Recipe::Op(Op::Alias(Derivative::Inverse { .. }))) {
                self.values.insert(x.inputs[0].id, value.clone());
            }
            self.values.insert(x.id, value);
        }
        let kept: Vec<Tensor> = ys.iter().map(|y| self.get(y)).collect();
        self.repeat(ys, xs);
        self.values.extend(ys.iter().map(|y| y.id).zip(kept));
    }

    /// Makes anew, from the rebuilt `starts`, every node between those and `ends`.
    fn repeat(&mut self, ends: &[Arc<Node>], starts: &[Arc<Node>]) {
        let mut changed: FxHashSet<u64> = starts.iter().map(|start| start.id).collect();
        let oldest = changed.iter().copied().min().unwrap_or(u64::MAX);
        let (mut seen, mut between, mut stack) =
            (changed.clone(), Vec::new(), Vec::from_iter(ends));
        while let Some(node) = stack.pop() {
            if node.id > oldest && seen.insert(node.id) {
                between.push(node);
                stack.extend(&node.inputs);
            }
        }
        between.sort_unstable_by_key(|node| node.id);
        for node in between {
            if let Recipe::Op(op) = &node.recipe
                && node.inputs.iter().any(|input| changed.contains(&input.id))
            {
                let inputs: Vec<Tensor> = node.inputs.iter().map(|input| self.get(input)).collect();
                let again =
                    inputs[0].derive(op.clone(), &Vec::from_iter(&inputs), &node.shape, node.dtype);
                self.values.insert(node.id, again);
                changed.insert(node.id);
            }
        }
    }
}
