//! `tightrope inspect`.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use serde_json::json;
use tightrope::Result;
use tightrope::trace::Trace;

use super::keep_apart;
use crate::artifact::Artifact;
use crate::invalid;
use crate::output::Output;

#[derive(Args)]
pub struct Inspect {
    /// A trace, or a snapshot from PyTorch's torch.cuda.memory._dump_snapshot
    file: PathBuf,

    /// Take only this device of a snapshot, such as cuda:1
    #[arg(long, value_name = "NAME")]
    device: Option<String>,

    /// Also export it for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
}

#[derive(Serialize)]
struct Figures<'a> {
    device: &'a str,
    events: u64,
    reserved_bytes: u64,
    peak_requested_bytes: u64,
}

impl<'a> Figures<'a> {
    fn of(trace: &'a Trace) -> Self {
        Self {
            device: &trace.device,
            events: trace.events.len() as u64,
            reserved_bytes: trace.reserved_bytes().pop().unwrap_or(0),
            peak_requested_bytes: trace.requested_bytes().into_iter().max().unwrap_or(0),
        }
    }
}

impl Inspect {
    pub fn run(&self, output: Output) -> Result<()> {
        let mut traces = Trace::open_any(&self.file)?;
        let names = Vec::from_iter(traces.iter().map(|trace| trace.device.as_str())).join(", ");
        traces.retain(|trace| self.device.as_ref().is_none_or(|name| *name == trace.device));
        match (&traces[..], &self.perfetto) {
            ([], _) => return Err(invalid(format!("the file has no such device; it has {names}"))),
            (_, None) => {}
            ([trace], Some(path)) => {
                keep_apart(&self.file, path)?;
                Artifact::Export.check_place(path)?;
                trace.save_perfetto(path)?;
            }
            _ => return Err(invalid(format!("choose one of {names} with --device to export it"))),
        }
        for (position, trace) in traces.iter().enumerate() {
            output.text(format_args!("{}{trace}", if position > 0 { "\n" } else { "" }))?;
        }
        let devices: Vec<Figures> = traces.iter().map(Figures::of).collect();
        let total =
            |figure: fn(&Figures) -> u64| devices.iter().map(figure).fold(0, u64::saturating_add);
        output.record(json!({
            "events": total(|device| device.events),
            "reserved_bytes": total(|device| device.reserved_bytes),
            "peak_requested_bytes": total(|device| device.peak_requested_bytes),
            "devices": devices,
        }))
    }
}
