//! `tightrope devices`.

use clap::Args;
use serde_json::json;
use tightrope::{Bytes, Card, Device, DeviceKind, Result};

use crate::output::Output;

#[derive(Args)]
pub struct Devices {
    /// List instead the cards that a dry run can plan for with --card
    #[arg(long)]
    cards: bool,
}

impl Devices {
    pub fn run(&self, output: Output) -> Result<()> {
        if self.cards { list_cards(output) } else { list_devices(output) }
    }
}

fn list_devices(output: Output) -> Result<()> {
    let default = Device::builder().open()?.kind();
    for &kind in DeviceKind::ALL {
        match Device::builder().kind(kind).open() {
            Ok(device) => {
                let free_bytes = device.memory().budget_bytes;
                let remark = match (kind == default, device.is_software()) {
                    (true, _) => " (default)",
                    (false, true) => " (emulated on the CPU)",
                    (false, false) => "",
                };
                output.text(format_args!(
                    "{kind:<5} {}, {} usable{remark}",
                    device.name(),
                    Bytes::new(free_bytes)
                ))?;
                output.record(json!({
                    "device": kind.to_string(),
                    "name": device.name(),
                    "free_bytes": free_bytes,
                    "default": kind == default,
                }))?;
            }
            Err(error) => {
                output.text(format_args!("{kind:<5} absent: {error}"))?;
                output
                    .record(json!({ "device": kind.to_string(), "absent": error.to_string() }))?;
            }
        }
    }
    Ok(())
}

fn list_cards(output: Output) -> Result<()> {
    output.text("card           usable   memory    link     f32    tf32     f16    bf16")?;
    output.text("                  GiB     GB/s    GB/s TFLOP/s TFLOP/s TFLOP/s TFLOP/s")?;
    for card in Card::ALL {
        let rates = [
            Some(card.f32_flops_per_second()),
            card.tf32_flops_per_second(),
            card.f16_flops_per_second(),
            card.bf16_flops_per_second(),
        ];
        let column = |rate: Option<f64>| match rate {
            Some(rate) => format!("{:8.1}", rate / 1e12),
            None => format!("{:>8}", "none"),
        };
        output.text(format_args!(
            "{:<12} {:8.1} {:8.0} {:7.0}{}",
            card.id(),
            card.usable_bytes() as f64 / Bytes::gib(1).get() as f64,
            card.memory_bytes_per_second() / 1e9,
            card.link_bytes_per_second() / 1e9,
            rates.map(column).concat(),
        ))?;
        let [f32, tf32, f16, bf16] = rates;
        output.record(json!({
            "card": card.id(),
            "name": card.name(),
            "memory_bytes": card.memory_bytes(),
            "usable_bytes": card.usable_bytes(),
            "memory_bytes_per_second": card.memory_bytes_per_second(),
            "link_bytes_per_second": card.link_bytes_per_second(),
            "flops_per_second": { "f32": f32, "tf32": tf32, "f16": f16, "bf16": bf16 },
        }))?;
    }
    Ok(())
}
