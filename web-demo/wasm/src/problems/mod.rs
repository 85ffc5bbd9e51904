//! The workloads of the demo. The page shows each file, so they are written as a user would.

mod entropy;
mod expand;
mod holders;
mod offload;
mod ownership;
mod transformer;

use serde::Deserialize;
use tightrope::optim::{AdamW, Sgd};
use tightrope::{Device, Plan, Result, Step, Tensor};

pub const SOURCES: &[(&str, &str)] = &[
    ("problems/entropy.rs", include_str!("entropy.rs")),
    ("problems/expand.rs", include_str!("expand.rs")),
    ("problems/holders.rs", include_str!("holders.rs")),
    ("problems/offload.rs", include_str!("offload.rs")),
    ("problems/ownership.rs", include_str!("ownership.rs")),
    ("problems/transformer.rs", include_str!("transformer.rs")),
    ("models/gpt2.rs", include_str!("../../../../src/models/gpt2.rs")),
];

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Problem {
    Entropy,
    Expand,
    Holders,
    Offload,
    Ownership,
    Transformer,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Size {
    /// As in the benchmarks.
    Full,
    /// Small enough to run on a GPU that is emulated in software.
    Small,
}

impl Problem {
    pub fn build(self, device: &Device, size: Size) -> Result<Workload> {
        Ok(match self {
            Self::Entropy => entropy::build(device, size),
            Self::Expand => expand::build(device, size),
            Self::Holders => holders::build(device, size),
            Self::Offload => offload::build(device, size),
            Self::Ownership => ownership::build(device, size),
            Self::Transformer => transformer::build(device, size)?,
        })
    }
}

pub struct Workload {
    /// The loss of the n-th step.
    loss: Box<dyn Fn(usize) -> Tensor>,
    backward: Backward,
}

enum Backward {
    /// The gradients of these tensors are computed and stored, and nothing is updated.
    Gradients(Vec<Tensor>),
    AdamW(AdamW),
    Sgd(Sgd),
}

impl Workload {
    fn new(backward: Backward, loss: impl Fn(usize) -> Tensor + 'static) -> Self {
        Self { loss: Box::new(loss), backward }
    }

    pub fn plan(&self) -> Result<Plan> {
        let loss = || (self.loss)(0);
        match &self.backward {
            Backward::Gradients(inputs) => with_gradients(&loss(), inputs)?.plan(),
            Backward::AdamW(optimizer) => optimizer.plan(loss),
            Backward::Sgd(optimizer) => optimizer.plan(loss),
        }
    }

    pub async fn step(&mut self, number: usize) -> Result<Tensor> {
        let loss = || (self.loss)(number);
        match &mut self.backward {
            Backward::Gradients(inputs) => {
                Ok(with_gradients(&loss(), inputs)?.run_async().await?.remove(0))
            }
            Backward::AdamW(optimizer) => optimizer.step_async(loss).await,
            Backward::Sgd(optimizer) => optimizer.step_async(loss).await,
        }
    }
}

fn with_gradients(loss: &Tensor, inputs: &[Tensor]) -> Result<Step> {
    let step = Step::new(loss.device()).output(loss);
    Ok(loss.grad(inputs)?.iter().fold(step, |step, gradient| step.output(gradient)))
}

/// A number in `[0, 1)` that looks random, for inputs that are made only when a step runs.
fn noise(position: usize) -> f32 {
    let mixed = (position as u32).wrapping_mul(0x9E37_79B9);
    ((mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B) >> 8) as f32 / (1 << 24) as f32
}
