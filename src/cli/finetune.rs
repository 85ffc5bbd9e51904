//! `tightrope finetune`.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::json;
use tightrope::models::LanguageModel;
use tightrope::optim::AdamW;
use tightrope::{Bytes, Device, Plan, Result, Tensor};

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

    /// A Llama or GPT-2 model: a Hugging Face ID, or a folder with config.json, tokenizer.json and model.safetensors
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

    /// Batches whose gradients are averaged for each step
    #[arg(long, value_name = "N", default_value = "1", value_parser = options::positive)]
    accumulate: usize,

    /// Scale the gradients down to this global norm if it is larger
    #[arg(long, value_name = "NORM", value_parser = options::norm)]
    clip: Option<f64>,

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
        let model = LanguageModel::from_json(&device, &files.config(output)?, self.dropout)?;
        let seq = self.seq(model.context())?;
        let tokens =
            corpus::tokenize(&text, &files.path("tokenizer.json", output)?, model.vocab_size())?;
        drop(text);
        let corpus = Corpus::new(tokens, self.batch, seq, &self.text)?;
        let steps = self.steps.unwrap_or((corpus.batches_per_epoch() / self.accumulate).max(1));
        output.text(format_args!(
            "{} on {device}: {steps} steps of {} × {seq}, from {} tokens",
            self.model,
            self.batch,
            corpus.tokens(),
        ))?;

        // Planning needs only shapes, so a step that cannot fit is refused before the download.
        let optimizer =
            self.clip.into_iter().fold(AdamW::new(&model).lr(self.lr), AdamW::clip_norm);
        let started = Instant::now();
        let [x, y] = corpus.batches(&device, None).next().expect("batches never end");
        let plans = self.plans(&optimizer, || self.loss(&model, &x, &y))?;
        let plan = plans
            .iter()
            .map(|(plan, _)| plan)
            .max_by_key(|plan| plan.peak_bytes())
            .expect("a step has a plan");
        let plan_seconds = started.elapsed().as_secs_f64();
        output.text(format_args!("planned in {plan_seconds:.2} s: {plan}"))?;
        if self.dry_run {
            let total = |figure: fn(&Plan) -> u64| -> u64 {
                plans
                    .iter()
                    .map(|(plan, runs)| figure(plan).saturating_mul(*runs))
                    .fold(0, u64::saturating_add)
            };
            return output.record(json!({
                "planned_bytes": plan.peak_bytes(),
                "flops": total(Plan::flops),
                "recomputed_flops": total(Plan::recomputed_flops),
                "uploaded_bytes": total(Plan::uploaded_bytes),
                "plan_seconds": plan_seconds,
            }));
        }

        model.load(&files.weights(output)?)?;
        output.text("the trained weights will not be saved")?;
        Training { device, model, optimizer, corpus, steps }.run(self, output)
    }

    /// One batch's share of a step's loss.
    fn loss(&self, model: &LanguageModel, x: &Tensor, y: &Tensor) -> Tensor {
        model.loss(x, y) / self.accumulate as f64
    }

    /// The plans of one step, each with how often it runs.
    fn plans(&self, optimizer: &AdamW, loss: impl FnOnce() -> Tensor) -> Result<Vec<(Plan, u64)>> {
        if self.accumulate == 1 {
            return Ok(vec![(optimizer.plan(loss)?, 1)]);
        }
        let [accumulate, apply] = optimizer.plan_accumulation(loss)?;
        Ok(vec![(accumulate, self.accumulate as u64), (apply, 1)])
    }

    fn seq(&self, context: usize) -> Result<usize> {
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
    model: LanguageModel,
    optimizer: AdamW,
    corpus: Corpus,
    steps: usize,
}

impl Training {
    fn run(self, options: &Finetune, output: Output) -> Result<()> {
        let Self { device, model, mut optimizer, corpus, steps } = self;
        device.set_seed(options.seed);
        let mut batches = corpus.batches(&device, (!options.no_shuffle).then_some(options.seed));
        for step in 1..=steps {
            let started = Instant::now();
            let (mut loss, mut tokens, mut planned_bytes) = (0.0, 0, 0);
            device.reset_peak();
            for [x, y] in batches.by_ref().take(options.accumulate) {
                let share = options.loss(&model, &x, &y);
                let plans = options.plans(&optimizer, || share.clone())?;
                planned_bytes =
                    plans.iter().map(|(plan, _)| plan.peak_bytes()).fold(planned_bytes, u64::max);
                let share = if options.accumulate == 1 {
                    optimizer.step(|| share)
                } else {
                    optimizer.accumulate(|| share)
                };
                loss += share?.item::<f32>()?;
                tokens += x.numel();
            }
            if options.accumulate > 1 {
                optimizer.apply()?;
            }
            let (seconds, memory) = (started.elapsed().as_secs_f64(), device.memory());
            if !loss.is_finite() {
                return Err(invalid(format!(
                    "the loss of step {step} is {loss}; lower --lr, or check the weights"
                )));
            }
            output.text(format_args!(
                "step {step}/{steps}  loss {loss:.4}  {:.0} tokens/s  peak {} of {}",
                tokens as f64 / seconds,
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
