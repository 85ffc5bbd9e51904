//! Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them to it.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use hf_hub::{HFClientSync, HFError};
use tightrope::io::Safetensors;
use tightrope::{Error, ErrorKind, Result};

use crate::output::Output;
use crate::{folder, invalid, unreadable};

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// Real configs are a few kilobytes, or a megabyte with a classifier's labels.
const MAX_CONFIG_BYTES: u64 = 1 << 24;

#[derive(Clone)]
pub enum ModelFiles {
    Folder(PathBuf),
    /// A config under any name, with the other files beside it.
    Config(PathBuf),
    Hub {
        owner: String,
        name: String,
    },
}

impl ModelFiles {
    pub fn new(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(model.into()));
        }
        if path.is_file() && path.extension().is_some_and(|extension| extension == "json") {
            return Ok(Self::Config(model.into()));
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

    /// The folder that holds the files, as an absolute path, unless they come from Hugging Face.
    pub fn folder(&self) -> Option<PathBuf> {
        match self {
            Self::Folder(folder) => folder.canonicalize().ok(),
            Self::Config(config) => config.with_file_name(".").canonicalize().ok(),
            Self::Hub { .. } => None,
        }
    }

    /// A name by which the model is found from any working directory.
    pub fn lasting_name(&self) -> String {
        let path = match (self, self.folder()) {
            (Self::Config(config), Some(folder)) if !config.ends_with(CONFIG) => {
                folder.join(config.file_name().unwrap_or_default())
            }
            (_, Some(folder)) => folder,
            (_, None) => return self.to_string(),
        };
        path.display().to_string()
    }

    pub fn config(&self, output: Output) -> Result<String> {
        read_config(&self.path(CONFIG, output)?)
    }

    /// The weights, whole or in shards.
    pub fn weights(&self, output: Output) -> Result<Safetensors> {
        match self.first_of(&[WEIGHTS, INDEX], output)? {
            (WEIGHTS, path) => Safetensors::open(path),
            (_, index) => {
                for shard in Safetensors::shard_names(&index)? {
                    self.path(&shard, output)?;
                }
                Safetensors::open(index)
            }
        }
    }

    /// Whether [`weights`](Self::weights) would find everything without a download.
    pub fn has_weights(&self) -> bool {
        let has_shards = |index: PathBuf| {
            let shards = Safetensors::shard_names(index).unwrap_or_default();
            shards.iter().all(|shard| self.at_hand(shard).is_some())
        };
        self.at_hand(WEIGHTS).is_some() || self.at_hand(INDEX).is_some_and(has_shards)
    }

    pub fn path(&self, file: &str, output: Output) -> Result<PathBuf> {
        self.first_of(&[file], output).map(|(_, path)| path)
    }

    /// The first of `files` that is at hand, or else the first that can be downloaded.
    pub fn first_of<'a>(&self, files: &[&'a str], output: Output) -> Result<(&'a str, PathBuf)> {
        if let Some(found) = files.iter().find_map(|&file| Some((file, self.at_hand(file)?))) {
            return Ok(found);
        }
        for &file in files {
            if let Some(path) = self.optional(file, output)? {
                return Ok((file, path));
            }
        }
        Err(invalid(format!("the model `{self}` has no {}", files.join(" and no "))))
    }

    /// A file that the model may not have.
    pub fn optional(&self, file: &str, output: Output) -> Result<Option<PathBuf>> {
        let Self::Hub { owner, name } = self else { return Ok(self.at_hand(file)) };
        let failed = |cause: &dyn fmt::Display| {
            let message = format!(
                "cannot get {file} of {self} from Hugging Face: {cause}; check the name and the \
                 connection, or give --model a folder"
            );
            Error::new(ErrorKind::Io, message)
        };
        // The cache comes first, so that a second run needs no network and gets the same weights.
        match fetch(owner, name, file, true) {
            Ok(path) => return Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(_) => {}
        }
        if std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        {
            return Err(failed(&"it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        if file.ends_with(".safetensors") {
            output.note(format_args!("downloading {file} of {self}"));
        }
        match fetch(owner, name, file, false) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. }) => {
                Err(failed(&"it does not exist, or needs HF_TOKEN"))
            }
            Err(other) => Err(failed(&other)),
        }
    }

    /// A file that is in the folder or in the cache.
    pub fn at_hand(&self, file: &str) -> Option<PathBuf> {
        match self {
            Self::Folder(path) => folder::find(path, file),
            Self::Config(config) if file == CONFIG => Some(config.clone()),
            Self::Config(config) => folder::find(&config.with_file_name("."), file),
            Self::Hub { owner, name } => fetch(owner, name, file, true).ok(),
        }
    }
}

impl fmt::Display for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) | Self::Config(path) => path.display().fmt(f),
            Self::Hub { owner, name } => write!(f, "{owner}/{name}"),
        }
    }
}

fn fetch(owner: &str, name: &str, file: &str, only_cached: bool) -> Result<PathBuf, HFError> {
    let repository = HFClientSync::new()?.model(owner, name);
    repository.download_file().filename(file).local_files_only(only_cached).send()
}

/// A small JSON file's text, without a byte-order mark.
pub fn read_config(path: &Path) -> Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| unreadable(path, error))?;
    if text.len() as u64 > MAX_CONFIG_BYTES {
        return Err(unreadable(path, "it is too large to be a config"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_config(path)?)
        .map_err(|error| invalid(format!("{} is malformed: {error}", path.display())))
}
