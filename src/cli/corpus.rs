//! A text file as batches of token windows.
//!
//! Window `i` is tokens `i * length ..= (i + 1) * length`: all but its last are the input, and all
//! but its first the targets.

use std::path::Path;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use tightrope::{Device, Result, Tensor};
use tokenizers::Tokenizer;

use crate::{invalid, unreadable};

/// Text is tokenized about this many bytes at a time, because the tokenizer takes a hundred times
/// the memory of its input.
const CHUNK_BYTES: usize = 1 << 16;

pub struct Corpus {
    tokens: Vec<i32>,
    batch: usize,
    length: usize,
}

/// Reads UTF-8 text. As in Python, a byte-order mark is dropped and line ends become `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| unreadable(path, error))?;
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        invalid(format!("{} is not UTF-8 at line {line}; save it as UTF-8", path.display()))
    })?;
    if text.contains('\0') {
        return Err(invalid(format!(
            "{} has zero bytes, as UTF-16 does; save it as UTF-8",
            path.display()
        )));
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Tokenizes without special tokens, and checks that the model knows each token.
pub fn tokenize(text: &str, tokenizer_file: &Path, vocabulary: usize) -> Result<Vec<i32>> {
    let mut tokenizer =
        Tokenizer::from_file(tokenizer_file).map_err(|error| unreadable(tokenizer_file, error))?;
    let failed = |error| invalid(format!("cannot tokenize the text: {error}"));
    tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
    let encode =
        |text: &str| Ok(tokenizer.encode_fast(text, false).map_err(failed)?.get_ids().to_vec());

    let mut tokens = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let chunk;
        (chunk, rest) = rest.split_at(seam(rest, CHUNK_BYTES, &encode)?);
        for token in encode(chunk)? {
            if token as usize >= vocabulary {
                return Err(invalid(format!(
                    "the tokenizer gives token {token}, but the model has only {vocabulary}"
                )));
            }
            tokens.push(token.cast_signed());
        }
    }
    Ok(tokens)
}

/// A place after `least` bytes where cutting the text does not change its tokens, or else its end.
fn seam(text: &str, least: usize, encode: &impl Fn(&str) -> Result<Vec<u32>>) -> Result<usize> {
    const CONTEXT: usize = 256;
    const TRIES: usize = 64;
    let bytes = text.as_bytes();
    let word_ends = (least..text.len())
        .filter(|&at| bytes[at].is_ascii_whitespace() && !bytes[at - 1].is_ascii_whitespace());
    for at in word_ends.take(TRIES) {
        let (from, to) = (
            text.floor_char_boundary(at.saturating_sub(CONTEXT)),
            text.ceil_char_boundary(at + CONTEXT),
        );
        if encode(&text[from..to])? == [encode(&text[from..at])?, encode(&text[at..to])?].concat() {
            return Ok(at);
        }
    }
    Ok(text.len())
}

impl Corpus {
    pub fn new(tokens: Vec<i32>, batch: usize, length: usize, path: &Path) -> Result<Self> {
        let needed = batch.saturating_mul(length).saturating_add(1);
        if tokens.len() < needed {
            return Err(invalid(format!(
                "{} has {} tokens, but one batch of {batch} × {length} needs {needed}; use more text, \
                 or lower --batch or --seq",
                path.display(),
                tokens.len(),
            )));
        }
        Ok(Self { tokens, batch, length })
    }

    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    fn windows(&self) -> usize {
        (self.tokens.len() - 1) / self.length
    }

    pub fn batches_per_epoch(&self) -> usize {
        self.windows() / self.batch
    }

    /// Inputs and targets without end. Each epoch leaves out the windows that do not fill a batch.
    pub fn batches(
        &self,
        device: &Device,
        shuffle_seed: Option<u64>,
    ) -> impl Iterator<Item = [Tensor; 2]> {
        let mut random = shuffle_seed.map(rand::rngs::ChaCha8Rng::seed_from_u64);
        let epochs = std::iter::repeat_with(move || {
            let mut windows: Vec<usize> = (0..self.windows()).collect();
            if let Some(random) = &mut random {
                windows.shuffle(random);
            }
            windows.chunks_exact(self.batch).map(<[usize]>::to_vec).collect::<Vec<_>>()
        });
        epochs.flatten().map(move |windows| {
            [0, 1].map(|shift| {
                let rows = windows
                    .iter()
                    .map(|window| &self.tokens[window * self.length + shift..][..self.length]);
                Tensor::from_vec(
                    device,
                    rows.flatten().copied().collect(),
                    [self.batch, self.length],
                )
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seam_never_splits_a_token() {
        // A tokenizer in which "New York" is one token.
        let encode =
            |text: &str| Ok(text.replace("New York", "N").bytes().map(u32::from).collect());
        let text = "née in New York in May";
        assert_eq!(&text[..seam(text, 9, &encode).unwrap()], "née in New York");
        assert_eq!(seam(text, 21, &encode).unwrap(), text.len());
    }
}
