//! A file's tokens, and the batches that are cut from them.
//!
//! Window `i` is tokens `i * length ..= (i + 1) * length`: all but its last are the input, and all
//! but its first the targets.

use std::cell::RefCell;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::SpooledTempFile;
use tightrope::{Device, Error, ErrorKind, Result, Tensor};

use super::Order;
use crate::invalid;
use crate::state::Fingerprint;

/// More tokens than fill this go to a temporary file.
const MAX_BYTES_IN_MEMORY: usize = 1 << 22;

/// The target that a loss leaves out.
const IGNORED: i32 = -100;

pub struct Corpus {
    path: PathBuf,
    scratch: PathBuf,
    store: RefCell<SpooledTempFile>,
    pub tokens: u64,
    pub fingerprint: Fingerprint,
    pub(super) lines: u64,
}

pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
    /// How many of the targets count.
    pub tokens: usize,
}

impl Corpus {
    pub(super) fn new(path: &Path, scratch: &Path) -> Self {
        Self {
            path: path.to_owned(),
            scratch: scratch.to_owned(),
            store: SpooledTempFile::new_in(MAX_BYTES_IN_MEMORY, scratch).into(),
            tokens: 0,
            fingerprint: Fingerprint::EMPTY,
            lines: 0,
        }
    }

    pub(super) fn append(&mut self, tokens: &[u32]) -> Result<()> {
        self.tokens += tokens.len() as u64;
        self.fingerprint = tokens.iter().copied().fold(self.fingerprint, Fingerprint::and);
        let written = self.store.get_mut().write_all(bytemuck::cast_slice(tokens));
        written.map_err(|error| self.failure(&error))
    }

    /// Fails unless there are `needed` tokens. `purpose` says what for, and what to do about it.
    pub fn require(&self, needed: u64, purpose: impl std::fmt::Display) -> Result<()> {
        if self.tokens >= needed {
            return Ok(());
        }
        let Self { path, lines, tokens, .. } = self;
        Err(invalid(format!(
            "{} has {tokens} tokens when it ends at line {lines}, but {needed} are needed for {purpose}",
            path.display(),
        )))
    }

    pub fn batches_per_epoch(&self, [rows, length]: [usize; 2]) -> u64 {
        self.windows(length) / rows as u64
    }

    /// The batch that follows `index` others. Each epoch leaves out windows that do not fill one.
    pub fn batch(
        &self,
        device: &Device,
        shape: [usize; 2],
        order: Order,
        index: u64,
    ) -> Result<Batch> {
        let (per_epoch, rows) = (self.batches_per_epoch(shape), shape[0] as u64);
        let (windows, first) = (self.windows(shape[1]), index % per_epoch * rows);
        let chosen = (first..first + rows).map(|at| order.window(windows, index / per_epoch, at));
        self.gather(device, shape, chosen)
    }

    /// Batches of at most `rows` in which every token but the first is a target once.
    pub fn cover(
        &self,
        device: &Device,
        [rows, length]: [usize; 2],
    ) -> impl Iterator<Item = Result<Batch>> {
        let windows = self.tokens.saturating_sub(1).div_ceil(length as u64);
        let rows = windows.clamp(1, rows as u64);
        (0..windows.div_ceil(rows)).map(move |index| {
            self.gather(device, [rows as usize, length], index * rows..(index + 1) * rows)
        })
    }

    fn windows(&self, length: usize) -> u64 {
        self.tokens.saturating_sub(1) / length as u64
    }

    /// What lies beyond the last token is padding, whose targets are ignored.
    fn gather(
        &self,
        device: &Device,
        shape: [usize; 2],
        windows: impl Iterator<Item = u64>,
    ) -> Result<Batch> {
        let (mut inputs, mut targets, length) = (Vec::new(), Vec::new(), shape[1]);
        for window in windows {
            let tokens = self.read(window * length as u64, length + 1)?;
            inputs.extend((0..length).map(|at| tokens.get(at).copied().unwrap_or(0)));
            targets.extend((1..=length).map(|at| tokens.get(at).copied().unwrap_or(IGNORED)));
        }
        let tokens = targets.iter().filter(|&&target| target != IGNORED).count();
        let [inputs, targets] = [inputs, targets].map(|data| Tensor::from_vec(device, data, shape));
        Ok(Batch { inputs, targets, tokens })
    }

    /// Up to `count` tokens from `start` on.
    pub(super) fn read(&self, start: u64, count: usize) -> Result<Vec<i32>> {
        let mut tokens = vec![0; self.tokens.saturating_sub(start).min(count as u64) as usize];
        let mut store = self.store.borrow_mut();
        (store.seek(SeekFrom::Start(start * size_of::<i32>() as u64)))
            .and_then(|_| store.read_exact(bytemuck::cast_slice_mut(&mut tokens)))
            .map_err(|error| self.failure(&error))?;
        Ok(tokens)
    }

    fn failure(&self, error: &std::io::Error) -> Error {
        let message = format!(
            "cannot keep the tokens of {} in {}: {error}; choose another place with --offload-dir",
            self.path.display(),
            self.scratch.display(),
        );
        Error::new(ErrorKind::Io, message)
    }
}
