//! `tightrope inspect`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use tightrope::Result;
use tightrope::trace::Trace;

use crate::output::Output;

#[derive(Args)]
pub struct Inspect {
    /// A trace
    file: PathBuf,

    /// Also export it for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
}

impl Inspect {
    pub fn run(&self, output: Output) -> Result<()> {
        let trace = Trace::open(&self.file)?;
        if let Some(path) = &self.perfetto {
            trace.save_perfetto(path)?;
        }
        output.text(&trace)?;
        output.record(json!({
            "events": trace.events.len(),
            "reserved_bytes": trace.reserved_bytes().last(),
            "peak_requested_bytes": trace.requested_bytes().iter().max(),
        }))
    }
}
