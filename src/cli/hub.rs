//! Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them to it.

use std::path::{Path, PathBuf};

use hf_hub::{HFClientSync, HFError};
use tightrope::io::Safetensors;

use tightrope::{Error, ErrorKind, Result};

use crate::output::Output;
use crate::{invalid, unreadable};

pub enum ModelFiles {
    Folder(PathBuf),
    Hub { owner: String, name: String },
}

impl ModelFiles {
    pub fn new(model: &str) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Ok(Self::Folder(model.into()));
        }
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        match model.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name)) {
            Some((owner, name)) => Ok(Self::Hub { owner: owner.into(), name: name.into() }),
            None => Err(invalid(format!(
                "the model `{model}` is neither a folder nor a Hugging Face ID such as distilbert/distilgpt2"
            ))),
        }
    }

    pub fn config(&self, output: Output) -> Result<String> {
        let path = self.path("config.json", output)?;
        std::fs::read_to_string(&path).map_err(|error| unreadable(&path, error))
    }

    pub fn weights(&self, output: Output) -> Result<Safetensors> {
        Safetensors::open(self.path("model.safetensors", output)?)
    }

    pub fn path(&self, file: &str, output: Output) -> Result<PathBuf> {
        let (owner, name) = match self {
            Self::Folder(folder) if folder.join(file).is_file() => return Ok(folder.join(file)),
            Self::Folder(folder) => {
                return Err(invalid(format!(
                    "the model folder {} has no {file}",
                    folder.display()
                )));
            }
            Self::Hub { owner, name } => (owner, name),
        };
        let failed = |cause: &dyn std::fmt::Display| {
            let message = format!(
                "cannot get {file} of {owner}/{name} from Hugging Face: {cause}; check the name and \
                 the connection, or give --model a folder"
            );
            Error::new(ErrorKind::Io, message)
        };
        let repository = HFClientSync::new().map_err(|error| failed(&error))?.model(owner, name);
        let fetch = |cached: bool| {
            repository.download_file().filename(file).local_files_only(cached).send()
        };
        // The cache comes first, so that a second run needs no network and gets the same weights.
        if let Ok(path) = fetch(true) {
            return Ok(path);
        }
        if std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        {
            return Err(failed(&"it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        output.note(format_args!("downloading {file} of {owner}/{name}"));
        fetch(false).map_err(|error| match error {
            HFError::AuthRequired { .. } => failed(&"it does not exist, or needs HF_TOKEN"),
            other => failed(&other),
        })
    }
}
