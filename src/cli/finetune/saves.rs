//! What a run saves: a model or an adapter for other tools, and the state from which it resumes.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tightrope::Result;
use tightrope::io::Safetensors;

use super::trainee::Trainee;
use crate::folder::{self, Folder};
use crate::hub::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, STATE, WEIGHTS};
use crate::invalid;
use crate::model::{COMPANIONS, Source, read_state};
use crate::output::Output;
use crate::state::State;

/// It is in safetensors format, but some servers take every file with that extension for weights.
const OPTIMIZER: &str = "optimizer.state";

/// A run's last complete save.
pub struct Saved {
    pub state: State,
    pub optimizer: PathBuf,
}

impl Saved {
    pub fn open(folder: &Path) -> Result<Self> {
        let find = |file: &str| {
            folder::find(folder, file).ok_or_else(|| {
                invalid(format!(
                    "cannot resume from {}: there is no {file} in it; to train a model that has no \
                     saved run, give it to --model",
                    folder.display()
                ))
            })
        };
        Ok(Self { state: read_state(&find(STATE)?)?, optimizer: find(OPTIMIZER)? })
    }
}

/// Takes `path` for this run's saves.
pub fn claim(path: &Path, may_be_replaced: bool) -> Result<Folder> {
    // A config is what makes a folder a model to other tools, so it arrives last.
    let own = [OPTIMIZER, STATE, INDEX, WEIGHTS, ADAPTER_WEIGHTS, CONFIG, ADAPTER_CONFIG];
    Folder::claim(path, [&COMPANIONS[..], &own].concat(), may_be_replaced)
}

pub struct Saver {
    pub folder: Folder,
    base_name: String,
    config: Value,
    companions: Vec<(&'static str, Vec<u8>)>,
}

impl Saver {
    pub fn new(folder: Folder, source: &Source, output: Output) -> Result<Self> {
        // `transformers` would otherwise round the weights to the type that they came in.
        let mut config = source.config.clone();
        config["dtype"] = "float32".into();
        if let Some(older_name) = config.get_mut("torch_dtype") {
            *older_name = "float32".into();
        }
        let (base_name, companions) = (source.base.lasting_name(), source.companions(output)?);
        Ok(Self { folder, base_name, config, companions })
    }

    pub fn save(&mut self, trainee: &Trainee, state: &State) -> Result<()> {
        self.folder.save(|folder| {
            match &trainee.adapter {
                Some(adapter) => adapter.save(folder, &self.base_name)?,
                None => {
                    Safetensors::save_module(folder.join(WEIGHTS), &trainee.model)?;
                    let config = format!("{:#}\n", self.config);
                    folder::write_file(&folder.join(CONFIG), config.as_bytes())?;
                }
            }
            for (name, contents) in &self.companions {
                folder::write_file(&folder.join(name), contents)?;
            }
            trainee.optimizer.save(folder.join(OPTIMIZER))?;
            folder::write_file(&folder.join(STATE), state.to_json().as_bytes())
        })
    }
}
