//! The options that save a trace of a plan or a run.

use std::path::{Path, PathBuf};
use std::slice;

use clap::Args;
use tightrope::trace::{Trace, write_report};
use tightrope::{Device, Result};

use crate::invalid;

#[derive(Args)]
pub struct TraceOptions {
    /// Write a trace of the last steps, or of a dry run's plan, as JSON
    #[arg(long, value_name = "FILE", value_parser = writable)]
    trace: Option<PathBuf>,

    /// Write the same as a page that shows it in a browser, and works offline
    #[arg(long, value_name = "FILE", value_parser = writable)]
    report: Option<PathBuf>,
}

/// Found out at the start, a wrong path does not cost a long run its trace.
fn writable(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    let directory = path.parent().filter(|parent| *parent != Path::new(""));
    match directory.filter(|directory| !directory.is_dir()) {
        Some(missing) => Err(invalid(format!("there is no directory {}", missing.display()))),
        None if path.is_dir() => Err(invalid("it is a directory".into())),
        None => Ok(path.to_owned()),
    }
}

impl TraceOptions {
    /// Saves the steps that `run` takes, even if it then fails.
    pub fn record<T>(&self, device: &Device, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let recording = (self.trace.is_some() || self.report.is_some()).then(|| device.record());
        let outcome = run();
        let trace = recording.map(|recording| recording.finish());
        let saved = trace.filter(|trace| !trace.steps.is_empty()).map(|trace| self.save(&trace));
        outcome.and_then(|value| saved.transpose().map(|_| value))
    }

    pub fn save(&self, trace: &Trace) -> Result<()> {
        self.trace.iter().try_for_each(|path| trace.save(path))?;
        self.report.iter().try_for_each(|path| write_report(slice::from_ref(trace), path))
    }
}
