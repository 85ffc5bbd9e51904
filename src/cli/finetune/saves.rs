//! What a run saves: a model or an adapter for other tools, and the state from which it resumes.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tightrope::Result;
use tightrope::io::Safetensors;

use super::settings::Settings;
use super::trainee::Trainee;
use crate::data::Fingerprint;
use crate::folder::{self, Folder};
use crate::hub::{self, CONFIG, INDEX, WEIGHTS};
use crate::invalid;
use crate::model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, Source};
use crate::output::Output;

const STATE: &str = "training_state.json";
/// It is in safetensors format, but some servers take every file with that extension for weights.
const OPTIMIZER: &str = "optimizer.state";
const FORMAT: &str = "tightrope-training";
const VERSION: u64 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    /// The `--model` from which the run began.
    pub model: String,
    /// The steps that are done.
    pub step: u64,
    /// The batches that they took.
    pub batches: u64,
    pub text_fingerprint: Fingerprint,
    /// That of the frozen model under an adapter.
    pub base_fingerprint: Option<Fingerprint>,
    pub settings: Settings,
}

#[derive(Serialize)]
struct Versioned<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    state: &'a State,
}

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
        let path = find(STATE)?;
        let wrong = |problem: String| invalid(format!("{} {problem}", path.display()));
        let stored: Value = hub::read_json(&path)?;
        if stored["format"] != FORMAT {
            return Err(wrong("is not tightrope's training state".into()));
        }
        if stored["version"] != VERSION {
            let version = &stored["version"];
            return Err(wrong(format!(
                "is of version {version}, and this tightrope reads version {VERSION}"
            )));
        }
        let state =
            State::deserialize(stored).map_err(|error| wrong(format!("is malformed: {error}")))?;
        if !(state.step..u64::MAX / 2).contains(&state.batches) {
            return Err(wrong(format!(
                "is malformed: {} steps cannot take {} batches",
                state.step, state.batches
            )));
        }
        Ok(Self { state, optimizer: find(OPTIMIZER)? })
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

    pub fn save(&self, trainee: &Trainee, state: &State) -> Result<()> {
        self.folder.save(|folder| {
            match &trainee.adapter {
                Some(adapter) => adapter.save(folder, &self.base_name)?,
                None => {
                    Safetensors::save_module(folder.join(WEIGHTS), &trainee.model)?;
                    write_json(&folder.join(CONFIG), &self.config)?;
                }
            }
            for (name, contents) in &self.companions {
                folder::write_file(&folder.join(name), contents)?;
            }
            trainee.optimizer.save(folder.join(OPTIMIZER))?;
            write_json(&folder.join(STATE), &Versioned { format: FORMAT, version: VERSION, state })
        })
    }
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).expect("its keys are strings") + "\n";
    folder::write_file(path, text.as_bytes())
}
