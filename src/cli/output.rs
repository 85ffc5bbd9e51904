//! Results go to standard output, as text or as JSON lines. Everything else goes to standard error.

use std::fmt::Display;
use std::io::Write;

use tightrope::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a result for people, unless JSON was asked for.
    pub fn text(self, line: impl Display) -> Result<()> {
        if self.json { Ok(()) } else { print(line) }
    }

    /// Prints a result for programs, if JSON was asked for.
    pub fn record(self, record: serde_json::Value) -> Result<()> {
        if self.json { print(record) } else { Ok(()) }
    }

    pub fn note(self, line: impl Display) {
        _ = writeln!(std::io::stderr(), "{line}");
    }
}

/// `println!` would panic on a closed pipe.
fn print(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| {
        Error::new(ErrorKind::Io, format!("cannot write to standard output: {error}"))
    })
}
