//! A small training run, and how a user recovers from a failure at any stage of it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use futures::FutureExt;
use tempfile::TempDir;

use super::support::tiny::Tiny;
use super::wrappers::INJECTED;
use crate::io::Safetensors;
use crate::optim::AdamW;
use crate::{Device, Error, ErrorKind, Result, Step, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Makes a tensor that the steps have to evict.
    Hold,
    Step,
    ReadLoss,
    Evaluate,
    Accumulate,
    Apply,
    ReadHeld,
}

pub const STAGES: [Stage; 7] = [
    Stage::Hold,
    Stage::Step,
    Stage::ReadLoss,
    Stage::Evaluate,
    Stage::Accumulate,
    Stage::Apply,
    Stage::ReadHeld,
];

#[derive(Debug)]
pub enum Failure {
    Error(Error),
    Dropped,
    Panicked,
}

pub struct Run {
    device: Device,
    pub model: Tiny,
    optimizer: AdamW,
    held: Option<Tensor>,
    loss: Option<Tensor>,
    /// All that the stages have read.
    numbers: Vec<f32>,
}

impl Run {
    pub fn new(device: &Device) -> Self {
        let (model, (held, loss, numbers)) = (Tiny::new(device), Default::default());
        Self { device: device.clone(), optimizer: model.optimizer(), model, held, loss, numbers }
    }

    async fn stage(&mut self, stage: Stage) -> Result<()> {
        let Self { device, model, optimizer, held, loss, numbers } = self;
        match stage {
            Stage::Hold => {
                let tensor = Tensor::from_fn(device, [1000], |at| at as f32);
                *held = Step::new(device).output(&tensor).run_async().await?.pop();
            }
            Stage::Step => *loss = Some(optimizer.step_async(|| model.loss(12)).await?),
            Stage::ReadLoss => numbers.push(loss.as_ref().unwrap().item_async().await?),
            Stage::Evaluate => numbers.push(model.loss(9).item_async().await?),
            Stage::Accumulate => optimizer.accumulate_async(|| model.loss(12)).await.map(drop)?,
            Stage::Apply => optimizer.apply_async().await?,
            Stage::ReadHeld => numbers.extend(held.as_ref().unwrap().to_vec_async::<f32>().await?),
        }
        Ok(())
    }

    /// Outside a browser, a future waits only if it is made to stall. It is then dropped.
    pub fn attempt(&mut self, stage: Stage) -> Result<(), Failure> {
        match catch_unwind(AssertUnwindSafe(|| self.stage(stage).now_or_never())) {
            Ok(Some(result)) => result.map_err(Failure::Error),
            Ok(None) => Err(Failure::Dropped),
            Err(panic) if panic.downcast_ref() == Some(&INJECTED) => Err(Failure::Panicked),
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }

    /// Repeats a stage that has failed, and returns whether that needed the last save.
    pub fn recover(&mut self, stage: Stage, clean: &Clean) -> bool {
        let mut before = &clean.weights[stage as usize][..];
        for weight in self.model.0.iter().map(|param| param.tensor()) {
            let own = before.split_off(..weight.numel()).unwrap();
            match weight.to_vec::<f32>() {
                Ok(now) => assert!(now == own, "a failed {stage:?} changed a weight"),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Poisoned, "{error}"),
            }
        }
        match self.attempt(stage) {
            Ok(()) => false,
            Err(Failure::Error(error)) if error.kind() == ErrorKind::Poisoned => {
                self.load(stage, clean);
                self.attempt(stage).unwrap();
                true
            }
            Err(other) => panic!("{stage:?} fails again: {other:?}"),
        }
    }

    fn save(&self, stage: Stage, folder: &Path) {
        Safetensors::save_module(folder.join(format!("{stage:?}")), &self.model.0).unwrap();
        self.optimizer.save(folder.join(format!("{stage:?}.state"))).unwrap();
    }

    /// Takes the state that the clean run had before `stage`.
    pub fn load(&mut self, stage: Stage, clean: &Clean) {
        let folder = clean.saves.path();
        let weights = Safetensors::open(folder.join(format!("{stage:?}"))).unwrap();
        weights.load_into(&self.model.0).unwrap();
        self.optimizer.load(folder.join(format!("{stage:?}.state"))).unwrap();
    }

    pub fn numbers(&self) -> &[f32] {
        &self.numbers
    }

    /// All that was read, and then the weights.
    pub fn finish(self) -> Vec<f32> {
        [self.numbers, self.model.weights()].concat()
    }
}

/// A run without faults.
pub struct Clean {
    /// Before each stage.
    weights: Vec<Vec<f32>>,
    saves: TempDir,
    pub result: Vec<f32>,
}

impl Clean {
    pub fn on(device: &Device) -> Self {
        let (mut run, mut weights) = (Run::new(device), Vec::new());
        let saves = tempfile::tempdir().unwrap();
        for stage in STAGES {
            weights.push(run.model.weights());
            run.save(stage, saves.path());
            run.attempt(stage).unwrap();
        }
        Self { weights, saves, result: run.finish() }
    }
}
