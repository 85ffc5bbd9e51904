//! The planner on graphs made by hand, with no device.

mod fit;
mod verify;

use std::cell::{Cell, RefCell};
use std::fmt::Display;

use super::{Block, Command, Observer, Plan, Storage, plan};
use crate::graph::composite::Native;
use crate::graph::{
    BinaryOp, Composites, Costs, DType, Graph, Large, Limits, Node, NodeId, Op, Profile, ReduceOp,
    TierCosts, UnaryOp, Update,
};

#[derive(Default)]
struct Builder {
    graph: Graph,
    sources: usize,
    tier: Option<TierCosts>,
    tier_bytes: Option<u64>,
    large: Option<Large>,
    chains: bool,
    attention: Option<Native>,
}

impl Builder {
    fn add(&mut self, op: Op, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        let node = Node { op, inputs: inputs.into(), shape: shape.into(), dtype: DType::F32 };
        self.graph.nodes.push(node);
        self.graph.nodes.len() - 1
    }

    fn source(&mut self, shape: &[usize]) -> NodeId {
        self.sources += 1;
        self.add(Op::Source(self.sources - 1), &[], shape)
    }

    fn plan(&self, limits: Limits, room: u64) -> Plan {
        self.watched(limits, room, &Log::default())
    }

    fn watched(&self, limits: Limits, room: u64, log: &Log) -> Plan {
        let profile = Profile {
            limits,
            costs: Costs { large: self.large, ..Costs::CPU },
            tier: self.tier,
            tier_bytes: self.tier_bytes.unwrap_or(u64::MAX),
            scrub: false,
            optimize: true,
            chains: self.chains,
            products: Default::default(),
            composites: Composites { attention: self.attention },
        };
        plan(&self.graph, &profile, room, log).unwrap()
    }
}

#[derive(Default)]
struct Log {
    /// The passes whose results are kept.
    wanted: &'static [&'static str],
    printed: RefCell<Vec<(String, String)>>,
    effort: Cell<u64>,
    allowance: Option<u64>,
}

impl Observer for Log {
    fn after(&self, pass: &str, result: &dyn Display) {
        if self.wanted.contains(&pass) {
            self.printed.borrow_mut().push((pass.into(), result.to_string()));
        }
    }

    fn worked(&self, effort: u64) {
        self.effort.set(self.effort.get() + effort);
    }

    fn allowance(&self) -> u64 {
        self.allowance.unwrap_or(u64::MAX)
    }
}

/// The commands of a plan that is too short for loops.
fn body(plan: &Plan) -> &Block {
    assert_eq!(plan.loops.len(), 1);
    &plan.loops[0].body
}

const ACTIVATION: [usize; 2] = [1, 256];
const ACTIVATION_BYTES: u64 = 1024;

/// Layers whose results are all needed again in reverse, as in a backward pass. The weight is
/// updated at the end.
fn there_and_back(layers: usize) -> Builder {
    let mut b = Builder::default();
    let weight = b.source(&[256, 256]);
    let mut forward = vec![b.source(&ACTIVATION)];
    for layer in 0..layers {
        forward.push(b.add(Op::Matmul, &[forward[layer], weight], &ACTIVATION));
    }
    let mut back = forward[layers];
    for &activation in forward.iter().rev().skip(1) {
        let product = b.add(Op::Binary(BinaryOp::Mul), &[back, activation], &ACTIVATION);
        back = b.add(Op::Matmul, &[product, weight], &ACTIVATION);
    }
    let repeated = b.add(Op::Expand, &[back], &[256, 256]);
    let value = b.add(Op::Binary(BinaryOp::Sub), &[weight, repeated], &[256, 256]);
    b.graph.updates.push(Update { target: weight, value });
    b
}

fn arena_bytes(plan: &Plan) -> u64 {
    plan.arena().iter().sum()
}

/// Doubles a source of 4 MiB in place, in 1 MiB.
fn streamed_update() -> Plan {
    let mut b = Builder { tier: Some(TierCosts::HOST), ..Builder::default() };
    let target = b.source(&[1024, 1024]);
    let value = b.add(Op::Binary(BinaryOp::Add), &[target, target], &[1024, 1024]);
    b.graph.updates.push(Update { target, value });
    b.plan(Limits::default(), 1 << 20)
}
