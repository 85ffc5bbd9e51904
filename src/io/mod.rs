//! Files of weights: safetensors, whole or in shards, and PEFT's adapters.

mod elements;
mod load;
mod peft;
mod safetensors;
mod save;
mod shard;

use std::io::Read;
use std::path::Path;

pub use safetensors::Safetensors;

use crate::{Error, ErrorKind, Result};

/// The most that a JSON file may hold. It is the safetensors format's own limit on its header.
const MAX_JSON_BYTES: u64 = 100_000_000;

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display()))
}

fn invalid(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    (std::fs::File::open(path).and_then(|file| file.take(MAX_JSON_BYTES).read_to_end(&mut bytes)))
        .map_err(|error| unreadable(path, &error))?;
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| invalid(path, format_args!("it is malformed: {error}")))
}
