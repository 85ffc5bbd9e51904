//! `tightrope finetune`.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::json;
use tightrope::models::{Gpt2, Gpt2Config};
use tightrope::optim::AdamW;
use tightrope::{Bytes, Device, Result};

use crate::corpus::{self, Corpus};
use crate::hub::ModelFiles;
use crate::invalid;
use crate::options::{self, DeviceOptions};
use crate::output::Output;

const DEFAULT_SEQ: usize = 512;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Finetune {
    /// The UTF-8 text to train on
    #[arg(long, value_name = "FILE")]
    text: PathBuf,

    /// A GPT-2 model: a Hugging Face ID, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, value_name = "ID|DIR", default_value = "distilbert/distilgpt2")]
    model: String,

    #[command(flatten)]
    device: DeviceOptions,

    /// Sequences in a step
    #[arg(long, default_value = "4", value_parser = options::positive)]
    batch: usize,

    /// Tokens in a sequence [default: 512, or the model's context if that is shorter]
    #[arg(long, value_parser = options::positive)]
    seq: Option<usize>,

    /// Steps to take [default: one pass over the text]
    #[arg(long, value_parser = options::positive)]
    steps: Option<usize>,

    /// AdamW's learning rate
    #[arg(long, default_value = "5e-5", value_parser = options::rate)]
    lr: f64,

    /// The probability of every dropout [default: the model's own]
    #[arg(long, value_parser = options::probability)]
    dropout: Option<f64>,

    /// The seed of shuffling and dropout
    #[arg(long, default_value = "0")]
    seed: u64,

    /// Take the text in order
    #[arg(long)]
    no_shuffle: bool,

    /// Plan a step and stop, without fetching or loading any weights
    #[arg(long)]
    dry_run: bool,
}

impl Finetune {
    pub fn run(&self, output: Output) -> Result<()> {
        let text = corpus::read_text(&self.text)?;
        let device = self.device.open()?;
        let files = ModelFiles::new(&self.model)?;
        let config = self.dropout.into_iter().fold(files.config(output)?, Gpt2Config::with_dropout);
        let model = Gpt2::new(&device, config)?;
        let seq = self.seq(model.config())?;
        let tokens = corpus::tokenize(
            &text,
            &files.path("tokenizer.json", output)?,
            model.config().vocab_size,
        )?;
        drop(text);
        let corpus = Corpus::new(tokens, self.batch, seq, &self.text)?;
        let steps = self.steps.unwrap_or(corpus.steps_per_epoch());
        output.text(format_args!(
            "{} on {device}: {steps} steps of {} × {seq}, from {} tokens",
            self.model,
            self.batch,
            corpus.tokens(),
        ))?;

        // Planning needs only shapes, so a step that cannot fit is refused before the download.
        let optimizer = AdamW::new(&model).lr(self.lr);
        let started = Instant::now();
        let [x, y] = corpus.batches(&device, None).next().expect("batches never end");
        let plan = optimizer.plan(|| model.loss(&x, &y))?;
        let plan_seconds = started.elapsed().as_secs_f64();
        output.text(format_args!("planned in {plan_seconds:.2} s: {plan}"))?;
        if self.dry_run {
            return output.record(json!({
                "planned_bytes": plan.peak_bytes(),
                "flops": plan.flops(),
                "recomputed_flops": plan.recomputed_flops(),
                "uploaded_bytes": plan.uploaded_bytes(),
                "plan_seconds": plan_seconds,
            }));
        }

        model.load(&files.weights(output)?)?;
        output.text("the trained weights will not be saved")?;
        Training { device, model, optimizer, corpus, steps }.run(self, output)
    }

    fn seq(&self, config: &Gpt2Config) -> Result<usize> {
        let context = config.n_positions;
        match self.seq {
            Some(seq) if seq > context => Err(invalid(format!(
                "--seq {seq} is longer than the model's context of {context} tokens"
            ))),
            seq => Ok(seq.unwrap_or(DEFAULT_SEQ.min(context))),
        }
    }
}

struct Training {
    device: Device,
    model: Gpt2,
    optimizer: AdamW,
    corpus: Corpus,
    steps: usize,
}

impl Training {
    fn run(self, options: &Finetune, output: Output) -> Result<()> {
        let Self { device, model, mut optimizer, corpus, steps } = self;
        device.set_seed(options.seed);
        let batches = corpus.batches(&device, (!options.no_shuffle).then_some(options.seed));
        for (step, [x, y]) in (1..=steps).zip(batches) {
            let started = Instant::now();
            let loss = model.loss(&x, &y);
            let planned_bytes = optimizer.plan(|| loss.clone())?.peak_bytes();
            device.reset_peak();
            let loss: f32 = optimizer.step(|| loss)?.item()?;
            let (seconds, memory) = (started.elapsed().as_secs_f64(), device.memory());
            if !loss.is_finite() {
                return Err(invalid(format!(
                    "the loss of step {step} is {loss}; lower --lr, or check the weights"
                )));
            }
            output.text(format_args!(
                "step {step}/{steps}  loss {loss:.4}  {:.0} tokens/s  peak {} of {}",
                x.numel() as f64 / seconds,
                Bytes::new(memory.peak_bytes),
                Bytes::new(memory.budget_bytes),
            ))?;
            output.record(json!({
                "step": step,
                "loss": loss,
                "seconds": seconds,
                "planned_bytes": planned_bytes,
                "peak_bytes": memory.peak_bytes,
            }))?;
        }
        Ok(())
    }
}
