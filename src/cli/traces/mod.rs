//! The subcommands that read traces.

mod inspect;

use clap::Subcommand;
use tightrope::Result;

use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// Summarise a trace: its peak, and who holds the memory then
    Inspect(inspect::Inspect),
}

impl Command {
    pub fn run(&self, output: Output) -> Result<()> {
        match self {
            Self::Inspect(inspect) => inspect.run(output),
        }
    }
}
