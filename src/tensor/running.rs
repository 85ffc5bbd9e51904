//! Running statistics: updates that a forward pass asks for, and that commit once with its step.

use super::{Param, Tensor};
use crate::graph::{Derivative, Op};
use crate::runtime::{Handle, Node};

struct RunningMean {
    param: Param,
    momentum: f64,
}

impl Tensor {
    /// The same tensor. An optimizer's step that uses it also moves `param` toward `sample`, by
    /// `momentum` of the distance. That happens once, however often the planner recomputes it.
    ///
    /// # Panics
    /// If `sample` does not have the parameter's shape, type and device. Floats may differ in
    /// width.
    #[track_caller]
    pub fn with_running_mean(&self, param: &Param, sample: &Self, momentum: f64) -> Self {
        param.assert_accepts_any_width("with_running_mean", sample);
        let carrier = self.derive(
            Op::Alias(Derivative::Identity),
            &[self, sample],
            self.shape(),
            self.dtype(),
        );
        carrier
            .node
            .attachment
            .get_or_init(|| Box::new(RunningMean { param: param.clone(), momentum }));
        carrier
    }
}

/// The new value of each running mean that `outputs` carry. A layer that ran twice moves twice.
#[track_caller]
pub(crate) fn running_updates(outputs: &[Tensor]) -> Vec<(Param, Tensor)> {
    let nodes = Node::ancestors(outputs.iter().map(|output| &**output.node));
    let carriers =
        nodes.into_iter().filter_map(|node| Some((node, node.attachment.get()?.downcast_ref()?)));

    let mut updates: Vec<(Param, Tensor)> = Vec::new();
    for (node, RunningMean { param, momentum }) in carriers {
        let earlier = updates.iter().position(|(other, _)| other.identity() == param.identity());
        let mean = earlier.map_or_else(|| param.tensor(), |at| updates.remove(at).1);
        let sample = Tensor { node: Handle::to(&node.inputs[1]) };
        let moved = &mean * (1.0 - momentum) + sample * *momentum;
        updates.push((param.clone(), moved.cast(mean.dtype())));
    }
    updates
}
