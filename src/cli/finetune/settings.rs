//! The settings of a run: as given on the command line, and as settled.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::Args;
use tightrope::Result;
use tightrope::optim::Schedule;

use crate::data::Order;
use crate::state::{Decay, Format, Precision, Settings};
use crate::{invalid, options};

const DEFAULT_SEQ: usize = 512;

/// What is left out comes from the run that is resumed, or else from the defaults.
#[derive(Args)]
pub struct Given {
    /// The data to train on: plain text, or JSON Lines
    #[arg(long, value_name = "FILE", required_unless_present_any = ["resume", "dry_run"])]
    pub text: Option<PathBuf>,

    /// The layout of the data; auto goes by its name and first line [default: auto]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// The field that holds the text in JSON Lines [default: text]
    #[arg(long, value_name = "NAME")]
    pub field: Option<String>,

    /// Held-out data, whose loss is reported before and after training
    #[arg(long, value_name = "FILE")]
    eval: Option<PathBuf>,

    /// Also report the held-out loss every N steps
    #[arg(long, value_name = "N", value_parser = options::count::<NonZeroU64>)]
    eval_every: Option<NonZeroU64>,

    /// Save every N steps instead of every hour
    #[arg(long, value_name = "N", requires = "out", value_parser = options::count::<NonZeroU64>)]
    save_every: Option<NonZeroU64>,

    /// Sequences in a batch [default: 4]
    #[arg(long, value_parser = options::count::<NonZeroUsize>)]
    batch: Option<NonZeroUsize>,

    /// Tokens in a sequence [default: 512, or the model's context if that is shorter]
    #[arg(long, value_parser = options::count::<NonZeroUsize>)]
    seq: Option<NonZeroUsize>,

    /// Steps in all, those before a resume included [default: one pass over the text]
    #[arg(long, value_parser = options::count::<NonZeroU64>)]
    steps: Option<NonZeroU64>,

    /// Batches whose gradients are averaged for each step [default: 1]
    #[arg(long, value_name = "N", value_parser = options::count::<NonZeroU64>)]
    accumulate: Option<NonZeroU64>,

    /// AdamW's learning rate [default: 5e-5]
    #[arg(long, value_parser = options::rate)]
    lr: Option<f64>,

    /// How the rate falls to zero over the steps [default: constant]
    #[arg(long, value_enum)]
    schedule: Option<Decay>,

    /// Steps over which the rate first rises from zero [default: 0]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,

    /// AdamW's weight decay [default: 0.01]
    #[arg(long, value_parser = options::rate)]
    weight_decay: Option<f64>,

    /// Scale the gradients down to this global norm if it is larger
    #[arg(long, value_name = "NORM", value_parser = options::norm)]
    clip: Option<f64>,

    /// The probability of every dropout in the model [default: the model's own]
    #[arg(long, value_parser = options::probability)]
    dropout: Option<f64>,

    /// The type of activations and products; sums and trained weights stay f32 [default: f32]
    #[arg(long, value_enum)]
    precision: Option<Precision>,

    /// The seed of shuffling, dropout and new adapters [default: 0]
    #[arg(long)]
    seed: Option<u64>,

    /// Take the text in order
    #[arg(long)]
    no_shuffle: bool,
}

impl Given {
    pub fn settle(&self, saved: Option<&Settings>, context: usize) -> Result<Settings> {
        let old = saved.cloned().unwrap_or_else(|| Settings::default_for(context));
        let new = Settings {
            text: self.text.clone().or(old.text),
            format: self.format.unwrap_or(old.format),
            field: self.field.clone().unwrap_or(old.field),
            eval: self.eval.clone().or(old.eval),
            eval_every: self.eval_every.or(old.eval_every),
            save_every: self.save_every.or(old.save_every),
            batch: self.batch.unwrap_or(old.batch),
            seq: self.seq.unwrap_or(old.seq),
            steps: self.steps.or(old.steps),
            accumulate: self.accumulate.unwrap_or(old.accumulate),
            lr: self.lr.unwrap_or(old.lr),
            schedule: self.schedule.unwrap_or(old.schedule),
            warmup: self.warmup.unwrap_or(old.warmup),
            weight_decay: self.weight_decay.unwrap_or(old.weight_decay),
            clip: self.clip.or(old.clip),
            dropout: self.dropout.or(old.dropout),
            precision: self.precision.unwrap_or(old.precision),
            seed: self.seed.unwrap_or(old.seed),
            shuffle: old.shuffle && !self.no_shuffle,
        };
        saved.map_or(Ok(()), |saved| new.check_same_order(saved))?;
        new.check(context).map(|()| new)
    }
}

impl Settings {
    fn default_for(context: usize) -> Self {
        let count = |count| NonZeroUsize::new(count).expect("a model has a context");
        Self {
            text: None,
            format: Format::Auto,
            field: "text".into(),
            eval: None,
            eval_every: None,
            save_every: None,
            batch: count(4),
            seq: count(DEFAULT_SEQ.min(context)),
            steps: None,
            accumulate: NonZeroU64::MIN,
            lr: 5e-5,
            schedule: Decay::Constant,
            warmup: 0,
            weight_decay: 0.01,
            clip: None,
            dropout: None,
            precision: Precision::F32,
            seed: 0,
            shuffle: true,
        }
    }

    /// A batch's rows, and the tokens in each.
    pub fn shape(&self) -> [usize; 2] {
        [self.batch.get(), self.seq.get()]
    }

    pub fn order(&self) -> Order {
        if self.shuffle { Order::Shuffled { seed: self.seed } } else { Order::AsWritten }
    }

    pub fn total_steps(&self) -> u64 {
        self.steps.map_or(1, NonZeroU64::get)
    }

    pub fn schedule(&self) -> Schedule {
        let decay = match self.schedule {
            Decay::Constant => Schedule::constant(),
            Decay::Linear => Schedule::linear(self.total_steps()),
            Decay::Cosine => Schedule::cosine(self.total_steps()),
        };
        decay.warmup(self.warmup)
    }

    /// A saved position means nothing in another order of the data.
    fn check_same_order(&self, saved: &Self) -> Result<()> {
        let order = |settings: &Self| {
            let [batch, seq] = settings.shape();
            let shuffling = if settings.shuffle { "shuffling" } else { "--no-shuffle" };
            [
                format!("--batch {batch}"),
                format!("--seq {seq}"),
                format!("--seed {}", settings.seed),
                shuffling.into(),
            ]
        };
        match order(self).into_iter().zip(order(saved)).find(|(new, old)| new != old) {
            Some((new, old)) => Err(invalid(format!(
                "the saved run had {old}, so it cannot resume with {new}; to start a new run from \
                 its weights, give the folder to --model"
            ))),
            None => Ok(()),
        }
    }

    fn check(&self, context: usize) -> Result<()> {
        let [batch, seq] = self.shape();
        if seq > context {
            return Err(invalid(format!(
                "--seq {seq} is longer than the model's context of {context} tokens"
            )));
        }
        if batch.saturating_mul(seq) > i32::MAX as usize {
            return Err(invalid(format!(
                "a batch of {batch} × {seq} is more than 2³¹ tokens; lower --batch"
            )));
        }
        // With more, the scores of all heads may not even have a shape.
        if (batch * seq) as u64 * seq as u64 > 1 << 44 {
            return Err(invalid(format!(
                "a batch of {batch} × {seq} has more than 2⁴⁴ attention scores; lower --seq or --batch"
            )));
        }
        if self.eval_every.is_some() && self.eval.is_none() {
            return Err(invalid("--eval-every needs --eval FILE".into()));
        }
        Ok(())
    }
}
