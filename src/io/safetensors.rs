//! Reads safetensors files in pieces.
//!
//! The file is not mapped, because mapped pages count as resident memory.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::lock;
use crate::nn::Module;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// The format's own limit on its header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open safetensors file. Its tensors stay in it until a step needs them.
pub struct Safetensors {
    source: Arc<Source>,
    metadata: Metadata,
    data_start: u64,
}

struct Source {
    path: PathBuf,
    file: Mutex<File>,
}

impl Source {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let mut file = lock(&self.file);
        (file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes)))
            .map_err(|error| unreadable(&self.path, &error))
    }

    fn invalid(&self, problem: impl fmt::Display) -> Error {
        Error::invalid(format!("{}: {problem}", self.path.display()))
    }
}

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display()))
}

impl Safetensors {
    /// Opens a file and checks its header against its length.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|error| unreadable(path, &error))?;
        let file_bytes = file.metadata().map_err(|error| unreadable(path, &error))?.len();
        let source = Arc::new(Source { path: path.to_owned(), file: Mutex::new(file) });

        let mut prefix = [0xff; 8];
        if file_bytes >= 8 {
            source.read(0, &mut prefix)?;
        }
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES.min(file_bytes.saturating_sub(8)) {
            return Err(source.invalid("not a safetensors file, or one cut short in its header"));
        }
        let mut header = vec![0; header_bytes as usize];
        source.read(8, &mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| {
            source.invalid(format_args!("the safetensors header is invalid: {error}"))
        })?;

        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        if file_bytes < expected {
            return Err(source
                .invalid(format_args!("the file is cut short: {file_bytes} of {expected} bytes")));
        }
        Ok(Self { source, metadata, data_start })
    }

    /// The names of the tensors, in the file's order.
    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// Whether the file has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.metadata.info(name).is_some()
    }

    /// One tensor. Floats of any width become `f32`, and 64-bit integers `i32` if they fit.
    #[track_caller]
    pub fn tensor(&self, device: &Device, name: &str) -> Result<Tensor> {
        let source = self.source.clone();
        let Some(info) = self.metadata.info(name) else {
            return Err(source.invalid(format_args!("there is no tensor `{name}`")));
        };
        let Some((dtype, decode)) = decoder(info.dtype) else {
            return Err(
                source.invalid(format_args!("`{name}` is {}, which is not supported", info.dtype))
            );
        };
        if !Tensor::is_addressable(&info.shape) {
            return Err(
                source.invalid(format_args!("`{name}` has an impossible shape, {:?}", info.shape))
            );
        }
        let (width, name) = (info.dtype.bitsize() / 8, name.to_owned());
        let first_byte = self.data_start + info.data_offsets.0 as u64;
        Ok(Tensor::from_loader(
            device,
            &info.shape,
            dtype,
            move |start: usize, words: &mut [u32]| {
                let mut bytes = vec![0; words.len() * width];
                source.read(first_byte + (start * width) as u64, &mut bytes)?;
                decode(&bytes, words)
                    .ok_or_else(|| source.invalid(format_args!("`{name}` does not fit in i32")))
            },
        ))
    }

    /// Gives each of the module's parameters the tensor named `prefix` plus its path.
    ///
    /// # Errors
    /// If one is missing or has another shape or type. No parameter is then changed.
    #[track_caller]
    pub fn load_into(&self, module: &(impl Module + ?Sized), prefix: &str) -> Result<()> {
        let mut loaded = Vec::new();
        for (path, param) in module.named_params() {
            let (own, name) = (param.tensor(), format!("{prefix}{path}"));
            let stored = self.tensor(own.device(), &name)?;
            let [found, needed] = [&stored, &own].map(|t| format!("{}{:?}", t.dtype(), t.shape()));
            if found != needed {
                return Err(self
                    .source
                    .invalid(format_args!("`{name}` is {found}, but the model needs {needed}")));
            }
            loaded.push((path, param, stored));
        }
        for (path, param, stored) in loaded {
            param.name_once(&path);
            param.set(stored);
        }
        Ok(())
    }
}

impl fmt::Debug for Safetensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Safetensors").field(&self.source.path).finish()
    }
}

/// Converts little-endian elements, which need not be aligned. `None` if one does not fit.
type Decode = fn(&[u8], &mut [u32]) -> Option<()>;

fn decoder(stored: Dtype) -> Option<(DType, Decode)> {
    fn each<const N: usize>(
        bytes: &[u8],
        words: &mut [u32],
        word: impl Fn([u8; N]) -> Option<u32>,
    ) -> Option<()> {
        for (out, &element) in words.iter_mut().zip(bytes.as_chunks().0) {
            *out = word(element)?;
        }
        Some(())
    }
    let same: Decode = |b, w| each(b, w, |x| Some(u32::from_le_bytes(x)));
    Some(match stored {
        Dtype::F32 => (DType::F32, same),
        Dtype::F64 => {
            (DType::F32, |b, w| each(b, w, |x| Some((f64::from_le_bytes(x) as f32).to_bits())))
        }
        Dtype::F16 => (DType::F32, |b, w| {
            each(b, w, |x| Some(half::f16::from_le_bytes(x).to_f32().to_bits()))
        }),
        Dtype::BF16 => {
            (DType::F32, |b, w| each(b, w, |x| Some(u32::from(u16::from_le_bytes(x)) << 16)))
        }
        Dtype::I32 => (DType::I32, same),
        Dtype::I64 => (DType::I32, |b, w| {
            each(b, w, |x| Some(i32::try_from(i64::from_le_bytes(x)).ok()?.cast_unsigned()))
        }),
        Dtype::U8 => (DType::I32, |b, w| each(b, w, |[x]| Some(x.into()))),
        Dtype::BOOL => (DType::Bool, |b, w| each(b, w, |[x]| Some((x != 0).into()))),
        _ => return None,
    })
}
