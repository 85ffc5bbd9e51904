//! The training loop, with its evaluations and saves.

use std::time::Instant;

use serde_json::json;
use tightrope::{Bytes, ErrorKind, Result};

use super::cadence::{Cadence, insist};
use super::interrupt::Interrupt;
use super::saves::Saver;
use super::trainee::Trainee;
use crate::data::Corpus;
use crate::invalid;
use crate::output::Output;
use crate::state::State;
use crate::weights::first_not_finite;

pub struct Run {
    pub trainee: Trainee,
    pub state: State,
    pub corpus: Corpus,
    pub held_out: Option<Corpus>,
    pub saver: Option<Saver>,
    pub interrupt: Interrupt,
    pub output: Output,
}

impl Run {
    /// Returns the signal that stopped it early, if one did.
    pub fn train(mut self) -> Result<Option<u8>> {
        self.evaluate()??;
        if self.saver.is_some() {
            self.interrupt.catch(self.output)?;
        }
        let mut cadence = Cadence::new(self.state.settings.save_every, Instant::now());
        loop {
            let mut printed = self.step()?;
            let State { step, ref settings, .. } = self.state;
            let is_last = step >= settings.total_steps();
            let is_eval_due = settings.eval_every.is_some_and(|every| step % every == 0);
            if printed.is_ok() && (is_last || is_eval_due) {
                printed = self.evaluate()?;
            }
            let is_due = is_last || cadence.is_due(step, Instant::now());
            let is_saved = is_due && self.save(&mut cadence, is_last)?;
            if is_last {
                return printed.map(|()| None);
            }
            // A closed pipe ends the run too, but only after a save: Ctrl-C also ends `tee`.
            if printed.is_err() || self.interrupt.signal().is_some() {
                if !is_saved {
                    self.save(&mut cadence, true)?;
                }
                return self.stopped(printed);
            }
        }
    }

    /// Takes a step. The inner result is that of printing it.
    fn step(&mut self) -> Result<Result<()>> {
        let Self { trainee, state, corpus, output, .. } = self;
        let (settings, device) = (&state.settings, trainee.device.clone());
        let (step, total, lr) =
            (state.step + 1, settings.total_steps(), trainee.optimizer.next_lr());
        let started = Instant::now();
        // A step's dropout depends on nothing that came before it, so a resumed run draws the same.
        device.set_seed(settings.seed.rotate_left(32) ^ step);
        device.reset_peak();
        let end = state.batches.saturating_add(settings.accumulate.get());
        let batches = (state.batches..end)
            .map(|index| corpus.batch(&device, settings.shape(), settings.order(), index));
        let outcome = trainee.step(batches)?;
        let (loss, seconds, memory) =
            (outcome.loss, started.elapsed().as_secs_f64(), device.memory());
        if !loss.is_finite() {
            return Err(invalid(format!(
                "the loss of step {step} is {loss}; lower --lr, or check the weights"
            )));
        }
        (state.step, state.batches) = (step, end);

        let text = output.text(format_args!(
            "step {step}/{total}  loss {loss:.4}  lr {lr:.2e}  {:.0} tokens/s  peak {} of {}",
            outcome.tokens as f64 / seconds,
            Bytes::new(memory.peak_bytes),
            Bytes::new(memory.budget_bytes),
        ));
        Ok(text.and(output.record(json!({
            "step": step,
            "loss": loss,
            "lr": lr,
            "seconds": seconds,
            "planned_bytes": outcome.planned_bytes,
            "peak_bytes": memory.peak_bytes,
        }))))
    }

    /// Reports the held-out loss. The outer error is a loss that is not finite, and forbids a save.
    fn evaluate(&self) -> Result<Result<()>> {
        let (loss, tokens) = match self.held_out_loss() {
            Ok(Some(measured)) => measured,
            other => return Ok(other.map(drop)),
        };
        let step = self.state.step;
        if !loss.is_finite() {
            return Err(invalid(format!(
                "the held-out loss after step {step} is {loss}; lower --lr, or check the weights"
            )));
        }
        let text = self.output.text(format_args!(
            "held-out loss {loss:.4} (perplexity {:.2}) on {tokens} tokens, after step {step}",
            loss.exp()
        ));
        let record = json!({ "eval_loss": loss, "eval_tokens": tokens, "after_step": step });
        Ok(text.and(self.output.record(record)))
    }

    /// The mean loss and its count of tokens, unless there is no held-out text or a signal comes.
    fn held_out_loss(&self) -> Result<Option<(f64, usize)>> {
        let Some(held_out) = &self.held_out else { return Ok(None) };
        let (mut sum, mut tokens) = (0.0, 0);
        for batch in held_out.cover(&self.trainee.device, self.state.settings.shape()) {
            if self.interrupt.signal().is_some() {
                return Ok(None);
            }
            let batch = batch?;
            sum += f64::from(self.trainee.evaluate(&batch)?) * batch.tokens as f64;
            tokens += batch.tokens;
        }
        // Its arena would count toward the next step's peak.
        self.trainee.device.release_cache();
        Ok(Some((sum / tokens as f64, tokens)))
    }

    /// Returns whether it saved. With more steps to come, a full disk is only a warning: there may be
    /// room next time.
    fn save(&mut self, cadence: &mut Cadence, is_final: bool) -> Result<bool> {
        if self.saver.is_some() {
            self.check_weights()?;
        }
        let Some(saver) = &mut self.saver else { return Ok(false) };
        let pauses = if is_final { cadence.pauses(Instant::now()) } else { Vec::new() };
        let outcome = insist(&pauses, self.output, || saver.save(&self.trainee, &self.state));
        cadence.note(outcome.is_ok(), Instant::now());
        let (step, folder) = (self.state.step, saver.folder.path().display());
        match outcome {
            Ok(()) => {
                self.output.log(format_args!("saved step {step} in {folder}"));
                Ok(true)
            }
            Err(error) if is_final || error.kind() != ErrorKind::Io => Err(error),
            Err(error) => {
                self.output.note(format_args!("warning: step {step} was not saved: {error}"));
                Ok(false)
            }
        }
    }

    /// A step's loss comes before its update, so only another pass shows that the update did no harm.
    fn check_weights(&self) -> Result<()> {
        let (State { step, batches, settings, .. }, device) = (&self.state, &self.trainee.device);
        if let Some(name) = first_not_finite(&self.trainee.model)? {
            return Err(invalid(format!(
                "`{name}` is not finite after step {step}, so that step is not saved; lower --lr"
            )));
        }
        let row =
            self.corpus.batch(device, [1, settings.shape()[1]], settings.order(), *batches)?;
        let loss = self.trainee.evaluate(&row);
        device.release_cache();
        match loss {
            Ok(loss) if !loss.is_finite() => Err(invalid(format!(
                "the loss after step {step} is {loss}, so that step is not saved; lower --lr"
            ))),
            // The check is no reason to lose the work.
            _ => Ok(()),
        }
    }

    fn stopped(&self, printed: Result<()>) -> Result<Option<u8>> {
        if let Some(saver) = &self.saver {
            let folder = crate::folder::as_argument(saver.folder.path());
            self.output.note(format_args!(
                "stopped after step {}; continue with --resume {folder} --out {folder}, and the same device options",
                self.state.step
            ));
        }
        match self.interrupt.signal() {
            None => printed.map(|()| None),
            signal => Ok(signal),
        }
    }
}
