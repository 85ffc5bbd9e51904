//! A user's text file as batches of tokens, in bounded memory whatever its size.

mod corpus;
mod decode;
mod encode;
mod order;
mod records;

use std::path::Path;

pub use corpus::{Batch, Corpus};
use decode::Text;
pub use encode::Vocabulary;
use encode::{Encoder, Summary};
pub use order::Order;
use tightrope::Result;

use crate::output::Output;
use crate::state::Format;

/// How files become tokens.
pub struct Reader<'a> {
    pub vocabulary: Vocabulary,
    pub format: Format,
    /// The field that holds the text in JSON Lines.
    pub field: &'a str,
    /// Whether the user has named it, and so expects JSON Lines.
    pub is_field_given: bool,
    /// The model's longest sequence.
    pub context: usize,
    /// Where tokens go that are too many to keep in memory.
    pub scratch: &'a Path,
    pub output: Output,
}

impl Reader<'_> {
    pub fn read(&self, path: &Path) -> Result<Corpus> {
        let mut text = Text::open(path, self.output)?;
        let mut corpus = Corpus::new(path, self.scratch);
        let mut encoder = Encoder::new(&self.vocabulary, self.context, &mut corpus);
        match self.format.resolve(&text)? {
            Format::Jsonl => records::read_json_lines(&mut text, self.field, &mut encoder)?,
            _ => {
                if self.is_field_given {
                    self.output.note(format_args!(
                        "note: {} is read as plain text, so --field does not apply to it; for \
                         JSON Lines, give --format jsonl",
                        path.display()
                    ));
                }
                records::read_plain(&mut text, &mut encoder)?;
            }
        }
        let Summary { long_records, first_long } = encoder.finish()?;
        corpus.lines = text.finish();
        if let Some((line, tokens)) = first_long {
            self.output.note(format_args!(
                "note: the text at line {line} of {} has {tokens} tokens, more than the model's \
                 context of {}; such texts ({long_records} in all) are spread over several sequences",
                path.display(),
                self.context,
            ));
        }
        Ok(corpus)
    }
}
