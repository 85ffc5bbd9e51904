//! The JSON form of a trace.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Trace, snapshot};
use crate::file::{replace_file, unwritable};
use crate::{Bytes, Error, ErrorKind, Result};

const FORMAT: &str = "tightrope-trace";
const VERSION: u64 = 1;

/// Several million events. A browser cannot hold a much longer string.
const MAX_FILE_BYTES: u64 = 500 << 20;

/// The most bytes in all tables, so that sums cannot overflow.
const MAX_TOTAL_BYTES: u64 = 1 << 62;

#[derive(Serialize)]
struct Versioned<'a> {
    format: &'static str,
    version: u64,
    #[serde(flatten)]
    trace: &'a Trace,
}

#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

impl Trace {
    /// Writes the trace as JSON.
    pub fn write(&self, writer: impl Write) -> Result<()> {
        write_json(writer, &Versioned { format: FORMAT, version: VERSION, trace: self })
    }

    /// Writes the trace to a JSON file. A failure leaves an earlier file as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_to(path.as_ref(), |file| self.write(file))
    }

    /// Reads a trace's JSON, of this version or an earlier one.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if it is cut short, is something else, or contradicts itself.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let malformed = |error: serde_json::Error| {
            Error::invalid(match error.is_eof() {
                true => format!("the trace is cut short: {error}"),
                false => format!("this is not a tightrope trace: {error}"),
            })
        };
        let header: Header = serde_json::from_slice(json).map_err(malformed)?;
        let problem = match (header.format.as_deref(), header.version) {
            (Some(FORMAT), Some(1..=VERSION)) => {
                let trace: Self = serde_json::from_slice(json).map_err(malformed)?;
                return trace.validate().map(|()| trace);
            }
            (Some(FORMAT), Some(version @ 1..)) => format!(
                "the trace has version {version}, and this tightrope reads up to {VERSION}; upgrade it"
            ),
            (Some(FORMAT), _) => "the trace has no valid `version`".to_owned(),
            _ => format!("this is not a tightrope trace: its `format` is not \"{FORMAT}\""),
        };
        Err(Error::invalid(problem))
    }

    /// Reads a trace's JSON, or the pickle of PyTorch's `torch.cuda.memory._dump_snapshot`, which gives
    /// one trace for each device. Nothing in a pickle is ever executed.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] as for [`from_json`](Self::from_json), and
    /// [`ErrorKind::TooLarge`] for a snapshot of more than several million events.
    pub fn from_any(file: &[u8]) -> Result<Vec<Self>> {
        let foreign = match file {
            [] => "empty",
            [b'P', b'K', 3, 4, ..] => "a zip archive, such as `torch.save` writes",
            [0x1f, 0x8b, ..] => "compressed with gzip; unpack it first",
            _ if snapshot::is_pickle(file) => return snapshot::read(file),
            _ => return Self::from_json(file).map(|trace| vec![trace]),
        };
        Err(Error::invalid(format!("this is not a trace or a snapshot: the file is {foreign}")))
    }

    /// Reads a file that [`save`](Self::save) wrote, of at most 500 MiB.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        read_file(path.as_ref(), Self::from_json)
    }

    /// [`from_any`](Self::from_any) for a file of at most 500 MiB.
    pub fn open_any(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        read_file(path.as_ref(), Self::from_any)
    }

    /// Checks all that the other methods rely on.
    pub(crate) fn validate(&self) -> Result<()> {
        fn each<T>(name: &str, rows: &[T], is_valid: impl Fn(usize, &T) -> bool) -> Result<()> {
            match rows.iter().enumerate().position(|(at, row)| !is_valid(at, row)) {
                None => Ok(()),
                Some(at) => Err(Error::invalid(format!(
                    "the trace is damaged: entry {at} of `{name}` points outside the trace"
                ))),
            }
        }
        let within = |index: Option<usize>, len: usize| index.is_none_or(|index| index < len);
        let is_span = |start: usize, end: usize| start <= end && end <= self.moments();
        let (sites, operators) = (self.sites.len(), self.operators.len());
        each("sites", &self.sites, |at, site| within(site.caller, at))?;
        each("operators", &self.operators, |_, operator| operator.site < sites)?;
        each("kernels", &self.kernels, |_, k| k.operators.iter().all(|&id| id < operators))?;
        each("steps", &self.steps, |_, step| step.site < sites && is_span(step.start, step.end))?;
        each("segments", &self.segments, |_, segment| is_span(segment.start, segment.end))?;
        each("values", &self.values, |_, value| {
            within(value.site, sites)
                && value.uses.iter().all(|u| u.operator < operators && u.last < self.moments())
        })?;
        each("events", &self.events, |at, event| {
            within(event.kernel, self.kernels.len())
                && within(event.buffer, self.buffers.len())
                && within(event.site, sites)
                && event.end.is_none_or(|end| is_span(at + 1, end))
        })?;
        each("buffers", &self.buffers, |_, buffer| {
            let room = self.segments.get(buffer.segment).map(|segment| segment.bytes);
            buffer.value < self.values.len()
                && is_span(buffer.start, buffer.end)
                && room.is_some_and(|room| buffer.offset.saturating_add(buffer.bytes) <= room)
        })?;
        let sizes =
            self.segments.iter().map(|s| s.bytes).chain(self.buffers.iter().map(|b| b.bytes));
        if sizes.fold(0, u64::saturating_add) > MAX_TOTAL_BYTES {
            return Err(Error::invalid("the trace is damaged: its sizes are impossibly large"));
        }
        Ok(())
    }
}

fn read_file<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let about = |kind, cause: &dyn std::fmt::Display| {
        Error::new(kind, format!("{}: {cause}", path.display()))
    };
    let unreadable = |error: std::io::Error| about(ErrorKind::Io, &error);
    let (file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
    let stated = file.metadata().map_err(unreadable)?.len();
    if stated <= MAX_FILE_BYTES {
        bytes.reserve_exact(stated as usize + 1);
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    }
    if stated.max(bytes.len() as u64) > MAX_FILE_BYTES {
        let cause =
            format!("it is too large: a trace may be at most {}", Bytes::new(MAX_FILE_BYTES));
        return Err(about(ErrorKind::TooLarge, &cause));
    }
    parse(&bytes).map_err(|error| about(error.kind(), &error))
}

pub(super) fn write_json(writer: impl Write, value: &impl Serialize) -> Result<()> {
    let mut writer = BufWriter::new(writer);
    (serde_json::to_writer(&mut writer, value).map_err(std::io::Error::from))
        .and_then(|()| writer.flush())
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot write the trace: {error}")))
}

/// Replaces the file that `path` leads to. A pipe or a device is written to as it is.
pub(super) fn write_to(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return write(&File::create(path).map_err(|error| unwritable(path, &error))?);
    }
    replace_file(path.canonicalize().as_deref().unwrap_or(path), |file| write(file))
}
