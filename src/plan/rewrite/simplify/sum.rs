//! Moves sums inward to meet scatters.
//!
//! The gradient of a gather from a broadcast is a scatter into the broadcast's shape, and then a
//! sum. A scatter that does the sum itself never takes that shape.

use super::Rewriter;
use crate::graph::{BinaryOp, Node, NodeId, Op, ReduceOp, UnaryOp, shape};

/// How many operators may lie between a sum and its scatter.
const MAX_DISTANCE: usize = 8;

const SUM: Op = Op::Reduce(ReduceOp::Sum);

/// What becomes of an operator's input when a sum moves from after the operator to before it.
enum Input {
    /// It is summed to this shape.
    Summed(Vec<usize>),
    /// It is constant along the summed axes, and only shrinks.
    Constant,
}

impl Rewriter {
    pub(super) fn move_sum_in(&mut self, node: &Node) -> Option<NodeId> {
        let Node { op, inputs, shape, dtype } = node;
        if *op != SUM || !self.sum_reaches_scatter(inputs[0], shape, MAX_DISTANCE) {
            return None;
        }
        let summand = self.summand(inputs[0]).clone();
        if let Op::Scatter { axis, reduce: ReduceOp::Sum, .. } = summand.op {
            return Some(match shape[axis] == summand.shape[axis] {
                true => self.add(summand.op, &summand.inputs, shape, *dtype),
                false => self.unary(SUM, summand.inputs[1], shape),
            });
        }
        let mut moved = Vec::new();
        for (&id, input) in summand.inputs.iter().zip(self.commute(&summand, shape)?) {
            moved.push(match input {
                Input::Summed(shape) => self.unary(SUM, id, &shape),
                Input::Constant => self.shrink(id, shape),
            });
        }
        Some(self.add(summand.op, &moved, shape, *dtype))
    }

    fn summand(&self, id: NodeId) -> &Node {
        self.former_scatters.get(&id).unwrap_or_else(|| self.node(id))
    }

    fn sum_reaches_scatter(&self, id: NodeId, shape: &[usize], distance: usize) -> bool {
        let node = self.summand(id);
        if matches!(node.op, Op::Scatter { reduce: ReduceOp::Sum, .. }) {
            return true;
        }
        let inputs = (distance > 0).then(|| self.commute(node, shape)).flatten();
        node.inputs.iter().zip(inputs.unwrap_or_default()).any(|(&id, input)| {
            matches!(input, Input::Summed(shape) if self.sum_reaches_scatter(id, &shape, distance - 1))
        })
    }

    /// How a sum of `node` to `shape` applies to its inputs instead, if the node is linear enough.
    fn commute(&self, node: &Node, shape: &[usize]) -> Option<Vec<Input>> {
        let summed_axes = || (0..shape.len()).filter(|&axis| shape[axis] != node.shape[axis]);
        let input_shape = &self.node(*node.inputs.first()?).shape;
        let is_constant = |n: usize| {
            let varying = self.varying_shape(node.inputs[n]);
            summed_axes().all(|axis| varying[axis] == 1)
        };
        let summed = || Input::Summed(shape.to_vec());
        // Sums the only input over the axis that `find` gives for each summed axis.
        let beneath = |find: &dyn Fn(usize) -> Option<usize>| {
            let mut inner = input_shape.clone();
            for axis in summed_axes() {
                inner[find(axis).filter(|&found| input_shape[found] == node.shape[axis])?] = 1;
            }
            Some(vec![Input::Summed(inner.to_vec())])
        };
        match &node.op {
            Op::Unary(UnaryOp::Neg) => Some(vec![summed()]),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) => Some(vec![summed(), summed()]),
            Op::Binary(BinaryOp::Mul | BinaryOp::Div) if is_constant(1) => {
                Some(vec![summed(), Input::Constant])
            }
            Op::Binary(BinaryOp::Mul) if is_constant(0) => Some(vec![Input::Constant, summed()]),
            Op::Select if is_constant(0) => Some(vec![Input::Constant, summed(), summed()]),
            Op::Permute(order) => beneath(&|axis| Some(order[axis])),
            Op::Expand | Op::Reduce(ReduceOp::Sum) => beneath(&Some),
            Op::Slice { axis: own, .. } | Op::Pad { axis: own, .. } => {
                beneath(&|axis| (axis != *own).then_some(axis))
            }
            Op::Reshape => {
                let [outer, inner] = [&node.shape, input_shape].map(|shape| shape::strides(shape));
                beneath(&|axis| {
                    (0..inner.len()).find(|&own| inner[own] == outer[axis] && input_shape[own] > 1)
                })
            }
            _ => None,
        }
    }
}
