//! A folder whose files are replaced together, so that it always holds one complete save.
//!
//! A save passes through three hidden subfolders, and each step between them is one rename:
//!
//! 1. It is written in `.writing`, which readers ignore.
//! 2. As `.written` it is the save. Files of the last save that it lacks are removed.
//! 3. As `.moving` it lies over the folder, and its files move up one by one.
//!
//! Swapping the folder itself would fail on a mount point, and take the user's own files with it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tightrope::io::Safetensors;
use tightrope::{Error, ErrorKind, Result};

use crate::hub::{INDEX, STATE};
use crate::json::read_config;
use crate::lock::Lock;
use crate::recording::is_trace_or_report;
use crate::{invalid, unwritable};

const WRITING: &str = ".writing";
const WRITTEN: &str = ".written";
const MOVING: &str = ".moving";
const LOCK: &str = ".lock";

/// Where a file of the last complete save is, however the process that made it ended.
pub fn find(folder: &Path, file: &str) -> Option<PathBuf> {
    let places = match folder.join(WRITTEN) {
        written if written.is_dir() => vec![written],
        _ => vec![folder.join(MOVING), folder.to_owned()],
    };
    places.into_iter().map(|place| place.join(file)).find(|path| path.is_file())
}

/// Whether both are given, exist, and are one folder.
pub fn is_same(a: Option<&Path>, b: Option<&Path>) -> bool {
    let [a, b] = [a, b].map(|path| path?.canonicalize().ok());
    a.is_some() && a == b
}

/// A path as a shell has to be given it.
pub fn as_argument(path: &Path) -> String {
    let text = path.display().to_string();
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// A folder that this process alone saves to.
pub struct Folder {
    path: PathBuf,
    /// The files that a save replaces or removes. They arrive in this order.
    files: Vec<&'static str>,
    lock: Option<Lock>,
    /// The state of the last save that this process found there or made.
    known_state: Option<String>,
}

impl Folder {
    /// Fails if the folder holds anything but traces and reports, unless its files `may_be_replaced`.
    pub fn claim(path: &Path, files: Vec<&'static str>, may_be_replaced: bool) -> Result<Self> {
        let failed = |error| unwritable(path, error);
        let lock = Some(lock(path)?);
        let is_work = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            name != WRITING && name != LOCK && !is_trace_or_report(&entry.path())
        };
        if !may_be_replaced
            && fs::read_dir(path).map_err(failed)?.flatten().any(|entry| is_work(&entry))
        {
            return Err(invalid(format!(
                "{0} is not empty; continue its run with --resume {1}, choose another --out, or \
                 replace the model in it with --overwrite",
                path.display(),
                as_argument(path)
            )));
        }
        let folder = Self { path: path.to_owned(), files, lock, known_state: state_in(path) };
        folder.recover().map_err(failed)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the save by the files that `write` puts in the folder that it is given.
    pub fn save(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.hold()?;
        let (writing, failed) = (self.path.join(WRITING), |error| unwritable(&self.path, error));
        self.recover().and_then(|()| fs::create_dir_all(&writing)).map_err(failed)?;
        let committed = write(&writing).and_then(|()| {
            sync(&writing).and_then(|()| self.rename(WRITING, WRITTEN)).map_err(failed)
        });
        self.known_state = state_in(&self.path);
        committed.and(self.recover().map_err(failed))
    }

    /// Takes the folder again if it was moved or removed, unless another run has it by now.
    fn hold(&mut self) -> Result<()> {
        if self.lock.as_ref().is_some_and(Lock::is_current) {
            return Ok(());
        }
        self.lock = None;
        let lock = lock(&self.path)?;
        if state_in(&self.path).is_some_and(|state| Some(state) != self.known_state) {
            let message =
                format!("another run has saved to {}; move that away", self.path.display());
            return Err(Error::new(ErrorKind::Io, message));
        }
        self.lock = Some(lock);
        Ok(())
    }

    /// Takes a complete save the rest of its way, and clears away one that is not.
    fn recover(&self) -> io::Result<()> {
        let [written, moving] = [WRITTEN, MOVING].map(|name| self.path.join(name));
        unless_absent(fs::remove_dir_all(self.path.join(WRITING)))?;
        if written.is_dir() {
            self.remove_shards()?;
            for file in self.files.iter().rev().filter(|file| !written.join(file).exists()) {
                unless_absent(fs::remove_file(self.path.join(file)))?;
            }
            self.rename(WRITTEN, MOVING)?;
        }
        if moving.is_dir() {
            // A later version may have saved files that this one does not know.
            let mut names = fs::read_dir(&moving)?
                .map(|entry| Ok(entry?.file_name()))
                .collect::<io::Result<Vec<_>>>()?;
            names.sort_by_key(|name| self.files.iter().position(|file| name == file));
            for file in &names {
                unless_absent(fs::rename(moving.join(file), self.path.join(file)))?;
            }
            sync(&self.path)?;
            fs::remove_dir_all(moving)?;
        }
        Ok(())
    }

    /// A save has one file of weights, and some servers would load a replaced model's shards too.
    fn remove_shards(&self) -> io::Result<()> {
        let names = Safetensors::shard_names(self.path.join(INDEX)).unwrap_or_default();
        (names.iter().filter(|name| name.ends_with(".safetensors")))
            .try_for_each(|name| unless_absent(fs::remove_file(self.path.join(name))))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))?;
        sync(&self.path)
    }
}

fn lock(folder: &Path) -> Result<Lock> {
    let lock = fs::create_dir_all(folder).and_then(|()| Lock::take(&folder.join(LOCK)));
    lock.map_err(|error| unwritable(folder, error))?.ok_or_else(|| {
        Error::new(ErrorKind::Io, format!("another run is saving to {}", folder.display()))
    })
}

fn state_in(folder: &Path) -> Option<String> {
    read_config(&find(folder, STATE)?).ok()
}

/// Writes a small file of a save, through to the disk.
pub fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write =
        |mut file: File| io::Write::write_all(&mut file, contents).and_then(|()| file.sync_all());
    File::create(path).and_then(write).map_err(|error| unwritable(path, error))
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Makes a folder's entries survive a power cut, where the system has a way to.
fn sync(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if cfg!(unix) && ![InvalidInput, Unsupported].contains(&error.kind()) => {
            Err(error)
        }
        _ => Ok(()),
    }
}
