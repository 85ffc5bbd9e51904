//! Tells the files that a folder's last save wrote from everyone else's.
//!
//! A record is only ever asked about a name. No path is built from it, so it cannot lead elsewhere.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use flate2::CrcWriter;

use crate::hub::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, OPTIMIZER, STATE, WEIGHTS};
use crate::json::read_config;
use crate::state::{Contents, Record};

/// A file's size and time of change.
type Stamp = (u64, SystemTime);

pub struct Ownership {
    folder: PathBuf,
    /// The files that are known to be ours, which spares reading gigabytes again at each save.
    taken: HashMap<String, Stamp>,
}

impl Ownership {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), taken: HashMap::new() }
    }

    /// Whether something has that name, and a save may not destroy it.
    pub fn is_foreign(&mut self, name: &str) -> bool {
        self.folder.join(name).symlink_metadata().is_ok() && !self.is_own(name)
    }

    /// Whether the file is as the last save wrote it, or as it was when it was [taken](Self::take).
    pub fn is_own(&mut self, name: &str) -> bool {
        let path = self.folder.join(name);
        let Some(stamp) = stamp_of(&path) else { return false };
        if self.taken.get(name) == Some(&stamp) {
            return true;
        }
        let Some(record) = self.record() else { return false };
        let is_as_recorded = |recorded: &Contents| {
            !path.is_symlink()
                && recorded.bytes == stamp.0
                && contents_of(&path).is_ok_and(|found| found == *recorded)
        };
        let is_own = name == STATE
            || record.files.is_some_and(|files| files.get(name).is_some_and(is_as_recorded));
        if is_own {
            self.taken.insert(name.into(), stamp);
        }
        is_own
    }

    /// Counts the file as ours until it changes.
    pub fn take(&mut self, name: &str) {
        self.taken.extend(stamp_of(&self.folder.join(name)).map(|stamp| (name.into(), stamp)));
    }

    /// The names that the last save must have written, if it is from release 0.1 and lists none.
    /// Someone may have changed those files since, so they are replaced but never removed.
    pub fn presumed(&self) -> &'static [&'static str] {
        match self.record() {
            Some(Record { files: None, is_adapter: true }) => {
                &[ADAPTER_CONFIG, ADAPTER_WEIGHTS, OPTIMIZER]
            }
            Some(Record { files: None, .. }) => &[CONFIG, WEIGHTS, OPTIMIZER],
            _ => &[],
        }
    }

    fn record(&self) -> Option<Record> {
        read_record(&self.folder.join(STATE))
    }
}

/// `None` unless the file is a training state of tightrope's.
pub fn read_record(state: &Path) -> Option<Record> {
    Record::from_json(&state.is_file().then(|| read_config(state))?.ok()?)
}

pub fn contents_of(path: &Path) -> io::Result<Contents> {
    let mut sum = CrcWriter::new(io::sink());
    let bytes = io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut sum)?;
    Ok(Contents { bytes, crc32: sum.crc().sum() })
}

fn stamp_of(path: &Path) -> Option<Stamp> {
    let about = path.symlink_metadata().ok().filter(|about| !about.is_dir())?;
    Some((about.len(), about.modified().ok()?))
}
