//! Saves and restores what an optimizer has learned.
//!
//! The file is in safetensors format, with a [`Progress`] as JSON in its metadata. It is a stored
//! format: a change needs a new version, and the old ones must still open.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rule::Tracked;
use super::{Optimizer, Rule};
use crate::io::Safetensors;
use crate::{Param, Result};

const VERSION_KEY: &str = "tightrope.optimizer.version";
const VERSION: u64 = 1;
const PROGRESS_KEY: &str = "tightrope.optimizer";

#[derive(Serialize, Deserialize)]
struct Progress {
    steps: u64,
    /// The names of the tensors that the rule keeps for a parameter.
    state: Vec<String>,
    /// By path. A parameter that has had no gradient is left out.
    params: BTreeMap<String, ParamProgress>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct ParamProgress {
    steps: u64,
    is_accumulating: bool,
}

impl<R: Rule> Optimizer<R> {
    /// Writes its state, its counts of steps and any accumulated gradients, as
    /// [`Safetensors::save`] does. Parameters and settings are not included.
    ///
    /// ```
    /// use tightrope::{Device, Tensor, nn::Linear, optim::AdamW};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("optimizer.state");
    /// let device = Device::cpu();
    /// let (model, x) = (Linear::new(&device, 4, 1), Tensor::randn(&device, [16, 4]));
    /// let mut optimizer = AdamW::new(&model);
    /// let loss = optimizer.step(|| model.forward(&x).square().mean(..))?;
    /// optimizer.save(&path)?;
    ///
    /// let mut resumed = AdamW::new(&model);
    /// resumed.load(&path)?;
    /// assert_eq!(resumed.steps(), 1);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (mut params, mut tensors) = (BTreeMap::new(), Vec::new());
        for tracked in &self.tracked {
            let progress =
                ParamProgress { steps: tracked.steps, is_accumulating: tracked.is_accumulating };
            if progress != ParamProgress::default() {
                params.insert(tracked.path.clone(), progress);
            }
            let used = self.cells(tracked, progress).filter(|&(_, is_used)| is_used);
            tensors.extend(used.map(|(cell, _)| (name(cell).to_owned(), cell.tensor())));
        }
        let progress = Progress { steps: self.steps, state: self.state_names(), params };
        let progress = serde_json::to_string(&progress).expect("its keys are strings");
        let version = VERSION.to_string();
        Safetensors::save(path, tensors, &[(VERSION_KEY, &version), (PROGRESS_KEY, &progress)])
    }

    /// Takes what [`save`](Self::save) wrote, on any device. Values stay in the file until a step
    /// needs them.
    ///
    /// # Errors
    /// If the file is of a later version, another rule or another model. Nothing is then changed.
    #[track_caller]
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let file = Safetensors::open(path)?;
        let Progress { steps, state, mut params } = Progress::read(&file)?;
        if state != self.state_names() {
            let own = self.state_names();
            return Err(
                file.invalid(format_args!("it keeps {state:?}, but this optimizer {own:?}"))
            );
        }
        let (mut progresses, mut values) = (Vec::new(), Vec::new());
        for tracked in &self.tracked {
            let progress = params.remove(&tracked.path).unwrap_or_default();
            for (cell, is_used) in self.cells(tracked, progress) {
                let value = match is_used {
                    true => file.checked(&cell.tensor(), name(cell), true)?,
                    false => cell.tensor().zeros_like(),
                };
                values.push((cell.clone(), value));
            }
            progresses.push(progress);
        }
        if let Some(path) = params.keys().next() {
            return Err(
                file.invalid(format_args!("it has state for `{path}`, which the model lacks"))
            );
        }
        values.into_iter().for_each(|(cell, value)| cell.set(value));
        for (tracked, progress) in self.tracked.iter_mut().zip(progresses) {
            (tracked.steps, tracked.is_accumulating) = (progress.steps, progress.is_accumulating);
        }
        self.steps = steps;
        Ok(())
    }

    fn state_names(&self) -> Vec<String> {
        R::STATE.iter().filter(|_| self.rule.has_state()).map(|&name| name.to_owned()).collect()
    }

    /// All that is kept for a parameter, each with whether it can be other than zero.
    fn cells<'a>(
        &self,
        tracked: &'a Tracked,
        progress: ParamProgress,
    ) -> impl Iterator<Item = (&'a Param, bool)> {
        let has_state = self.rule.has_state() && progress.steps > 0;
        let state = tracked.state.iter().map(move |cell| (cell, has_state));
        state.chain([(&tracked.accumulated, progress.is_accumulating)])
    }
}

fn name(cell: &Param) -> &str {
    cell.name().expect("an optimizer names its state")
}

impl Progress {
    fn read(file: &Safetensors) -> Result<Self> {
        let version = file.metadata(VERSION_KEY).and_then(|version| version.parse::<u64>().ok());
        match (version, file.metadata(PROGRESS_KEY)) {
            (Some(1..=VERSION), Some(text)) => serde_json::from_str(text)
                .map_err(|error| file.invalid(format_args!("its counts are malformed: {error}"))),
            (None | Some(..=VERSION), _) => Err(file.invalid("this is not an optimizer's state")),
            (Some(version), _) => Err(file.invalid(format_args!(
                "it has version {version}, and this tightrope reads up to {VERSION}; upgrade it"
            ))),
        }
    }
}
