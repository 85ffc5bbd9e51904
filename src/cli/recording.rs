//! The options that save a trace of a plan or a run.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::slice;

use clap::Args;
use tightrope::trace::{Trace, write_report};
use tightrope::{Device, Result};

use crate::{invalid, unreadable};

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
        None => keep_foreign(path).map(|()| path.to_owned()),
    }
}

/// Refuses to replace a file, unless it is empty or an earlier trace, export or report.
pub fn keep_foreign(path: &Path) -> Result<()> {
    const OWN: [&str; 3] =
        [r#"{"format":"tightrope-trace""#, r#"{"traceEvents":"#, "<!doctype html>"];
    let mut head = Vec::new();
    if path.is_file() {
        File::open(path)
            .and_then(|file| file.take(2048).read_to_end(&mut head))
            .map_err(|error| unreadable(path, error))?;
    }
    let head = String::from_utf8_lossy(&head);
    let is_own = OWN.iter().any(|start| head.starts_with(start))
        && (head.starts_with('{') || head.contains("<title>tightrope"));
    match head.is_empty() || is_own {
        true => Ok(()),
        false => Err(invalid(format!(
            "{} is not a trace or a report; remove it, or name another file",
            path.display()
        ))),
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
