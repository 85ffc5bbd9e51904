//! Moves broadcasts outward, so that work is done at the small shape.

use super::Rewriter;
use crate::graph::shape::{self, with_axis};
use crate::graph::{BinaryOp, Node, NodeId, Op, ReduceOp};

impl Rewriter {
    pub(super) fn unexpanded(&self, id: NodeId) -> NodeId {
        if self.node(id).op == Op::Expand { self.node(id).inputs[0] } else { id }
    }

    /// The node's shape, with length one along the axes where it is known to be constant.
    pub(super) fn varying_shape(&self, id: NodeId) -> Vec<usize> {
        let node = self.node(self.unexpanded(id));
        if node.op.is_fill() { vec![1; node.shape.len()] } else { node.shape.to_vec() }
    }

    /// The node at `shape`, which lies between its varying shape and its own.
    pub(super) fn shrink(&mut self, id: NodeId, shape: &[usize]) -> NodeId {
        let Node { op, dtype, .. } = self.node(id).clone();
        if op.is_fill() {
            return self.add(op, &[], shape, dtype);
        }
        self.unary(Op::Expand, self.unexpanded(id), shape)
    }

    /// Applies the operator before a broadcast instead of after it.
    pub(super) fn move_broadcast_out(&mut self, node: &Node) -> Option<NodeId> {
        let Node { op, inputs, shape, dtype } = node;
        let varying: Vec<Vec<usize>> = inputs.iter().map(|&id| self.varying_shape(id)).collect();
        let joint = |shapes: &[Vec<usize>]| {
            shapes.iter().try_fold(Vec::new(), |all, one| shape::broadcast(&all, one))
        };
        let expanded = inputs.first().is_some_and(|&id| self.node(id).op == Op::Expand);
        let small = match op {
            _ if op.is_pointwise() => {
                let small = joint(&varying).filter(|small| small[..] != shape[..])?;
                let inputs: Vec<NodeId> =
                    inputs.iter().map(|&id| self.shrink(id, &small)).collect();
                self.add(op.clone(), &inputs, &small, *dtype)
            }
            Op::Gather { axis, .. } => {
                let small = joint(&[with_axis(&varying[0], *axis, 1), varying[1].clone()])
                    .filter(|small| small[..] != shape[..])?;
                let table_shape = with_axis(&small, *axis, self.node(inputs[0]).shape[*axis]);
                let inputs = [self.shrink(inputs[0], &table_shape), self.shrink(inputs[1], &small)];
                self.add(op.clone(), &inputs, &small, *dtype)
            }
            Op::Reduce(reduce) if expanded => {
                let small: Vec<usize> =
                    varying[0].iter().zip(shape).map(|(a, b)| *a.min(b)).collect();
                let whole = &self.node(inputs[0]).shape;
                let repeated =
                    (0..shape.len()).filter(|&axis| varying[0][axis] == 1 && shape[axis] == 1);
                let repeats: usize = repeated.map(|axis| whole[axis]).product();
                let once = self.unary(op.clone(), self.unexpanded(inputs[0]), &small);
                if *reduce == ReduceOp::Sum && repeats > 1 {
                    let count = self.add(Op::Size(repeats), &[], &small, *dtype);
                    self.add(Op::Binary(BinaryOp::Mul), &[once, count], &small, *dtype)
                } else {
                    once
                }
            }
            Op::Permute(order) if expanded => self.permute(self.unexpanded(inputs[0]), order),
            Op::Slice { axis, .. } if expanded && varying[0][*axis] == 1 => {
                self.unexpanded(inputs[0])
            }
            Op::Slice { axis, .. } if expanded => {
                let small = with_axis(&varying[0], *axis, shape[*axis]);
                self.unary(op.clone(), self.unexpanded(inputs[0]), &small)
            }
            _ => return None,
        };
        Some(self.unary(Op::Expand, small, shape))
    }
}
