//! The options that save a trace of a plan or a run.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::slice;

use clap::Args;
use tightrope::trace::{Trace, write_report};
use tightrope::{Device, Result};

use crate::{invalid, unwritable};

#[derive(Args)]
pub struct TraceOptions {
    /// Write a trace of the last steps, or of a dry run's plan, as JSON
    #[arg(long, value_name = "FILE", value_parser = writable)]
    trace: Option<PathBuf>,

    /// Write the same as a page that shows it in a browser, and works offline
    #[arg(long, value_name = "FILE", value_parser = writable)]
    report: Option<PathBuf>,
}

/// Found out at the start, a wrong path does not cost a long run its trace. Folders that are missing,
/// such as a new `--out`, are made when the file is written.
fn writable(text: &str) -> Result<PathBuf> {
    let path = std::path::absolute(text).map_err(|error| unwritable(Path::new(text), error))?;
    if path.is_dir() || text.ends_with(std::path::is_separator) {
        return Err(invalid("it is a directory".into()));
    }
    if let Some(nearest) = path.ancestors().find(|above| above.exists()).filter(|&at| at != path) {
        tempfile::tempfile_in(nearest).map_err(|error| unwritable(Path::new(text), error))?;
    }
    keep_foreign(Path::new(text)).map(|()| text.into())
}

pub fn is_trace_or_report(path: &Path) -> bool {
    const OWN: [&str; 3] =
        [r#"{"format":"tightrope-trace""#, r#"{"traceEvents":"#, "<!doctype html>"];
    let mut head = Vec::new();
    if path.is_file() {
        _ = File::open(path).and_then(|file| file.take(2048).read_to_end(&mut head));
    }
    let head = String::from_utf8_lossy(&head);
    OWN.iter().any(|start| head.starts_with(start))
        && (head.starts_with('{') || head.contains("<title>tightrope"))
}

/// Refuses to replace a file, unless it is empty or an earlier trace, export or report.
pub fn keep_foreign(path: &Path) -> Result<()> {
    let has_contents = path.metadata().is_ok_and(|about| about.is_file() && about.len() > 0);
    if has_contents && !is_trace_or_report(path) {
        return Err(invalid(format!(
            "{} is not a trace or a report; remove it, or name another file",
            path.display()
        )));
    }
    Ok(())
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
        for path in self.trace.iter().chain(&self.report) {
            // The run itself may have saved a file of that name since the start.
            keep_foreign(path)?;
            let folder = path.parent().unwrap_or(path);
            std::fs::create_dir_all(folder).map_err(|error| unwritable(path, error))?;
        }
        self.trace.iter().try_for_each(|path| trace.save(path))?;
        self.report.iter().try_for_each(|path| write_report(slice::from_ref(trace), path))
    }
}
