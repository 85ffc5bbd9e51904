//! Adam with decoupled weight decay.

use super::Outputs;
use crate::nn::Module;
use crate::runtime::Origin;
use crate::tensor::gradients;
use crate::{Error, ErrorKind, Param, Plan, Result, Role, Step, Tensor};

/// Adam with decoupled weight decay, with PyTorch's arithmetic and defaults.
///
/// ```
/// use tightrope::{Device, Tensor, nn::Linear, optim::AdamW};
///
/// let device = Device::cpu();
/// let (model, x) = (Linear::new(&device, 4, 1), Tensor::randn(&device, [16, 4]));
/// let mut optimizer = AdamW::new(&model).lr(0.05);
/// let first = optimizer.step(|| model.forward(&x).square().mean(..))?;
/// let second = optimizer.step(|| model.forward(&x).square().mean(..))?;
/// assert!(second.item::<f32>()? < first.item::<f32>()?);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct AdamW {
    lr: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    states: Vec<State>,
}

#[derive(Debug)]
struct State {
    param: Param,
    /// The running means of the gradient and of its square.
    moments: [Param; 2],
    steps: u64,
}

impl AdamW {
    /// An optimizer of the model's parameters, at rate 1e-3 with a weight decay of 0.01.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        let state = |(name, param): (String, Param)| {
            let moments = ["exp_avg", "exp_avg_sq"].map(|moment| {
                let zeros = Param::with_role(param.tensor().zeros_like(), Role::Optimizer);
                zeros.name_once(format!("{name}.{moment}").trim_start_matches('.'));
                zeros
            });
            if !name.is_empty() {
                param.name_once(&name);
            }
            State { param, moments, steps: 0 }
        };
        let states = Origin::caller().pin(|| model.named_params().into_iter().map(state).collect());
        Self { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01, states }
    }

    /// Sets the learning rate.
    pub fn lr(mut self, lr: f64) -> Self {
        self.set_lr(lr);
        self
    }

    /// Changes the learning rate between steps. That plans and compiles nothing.
    pub fn set_lr(&mut self, lr: f64) {
        self.lr = lr;
    }

    /// Sets the decay rates of the two moments. The defaults are 0.9 and 0.999.
    ///
    /// # Panics
    /// Unless both are at least 0 and less than 1.
    #[track_caller]
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        self.betas = [first, second];
        let valid = self.betas.iter().all(|beta| (0.0..1.0).contains(beta));
        assert!(valid, "AdamW: betas must be in [0, 1), not {first} and {second}");
        self
    }

    /// Sets what is added to the denominator. The default is 1e-8.
    pub fn eps(mut self, eps: f64) -> Self {
        self.eps = eps;
        self
    }

    /// Sets the weight decay, which applies to every parameter.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.weight_decay = weight_decay;
        self
    }

    /// Computes a loss and its gradients, and updates the parameters, all in one plan.
    ///
    /// Returns what `forward` returned, as computed before the update. Parameters that are frozen,
    /// or that the loss does not depend on, are left alone.
    ///
    /// # Errors
    /// [`ErrorKind::NoGradient`] if that leaves none, and those of [`Step::run`].
    #[track_caller]
    pub fn step<O: Outputs>(&mut self, forward: impl FnOnce() -> O) -> Result<O> {
        pollster::block_on(self.step_async(forward))
    }

    /// [`step`](Self::step) without blocking. `forward` is called at once.
    #[track_caller]
    pub fn step_async<O: Outputs, F: FnOnce() -> O>(
        &mut self,
        forward: F,
    ) -> impl Future<Output = Result<O>> + Send + use<'_, O, F> {
        let mut outputs = forward();
        let origin = Origin::caller();
        let running = (self.build(outputs.tensors()))
            .map(|(step, updated)| (origin.pin(|| step.run_async()), updated));
        async move {
            let (running, updated) = running?;
            outputs.tensors().clone_from_slice(&running.await?);
            for position in updated {
                self.states[position].steps += 1;
            }
            Ok(outputs)
        }
    }

    /// What [`step`](Self::step) would cost. Nothing runs, and nothing is loaded or allocated.
    #[track_caller]
    pub fn plan<O: Outputs>(&self, forward: impl FnOnce() -> O) -> Result<Plan> {
        self.build(forward().tensors())?.0.plan()
    }

    /// The step, and the positions of the states that it updates.
    #[track_caller]
    fn build(&self, outputs: &[Tensor]) -> Result<(Step, Vec<usize>)> {
        assert!(!outputs.is_empty(), "step: the closure returned no loss");
        let loss = &outputs[0];
        let trainable = (0..self.states.len()).filter(|&at| self.states[at].param.is_trainable());
        let (positions, weights): (Vec<usize>, Vec<Tensor>) =
            trainable.map(|at| (at, self.states[at].param.tensor())).unzip();
        let gradients = gradients(loss, &weights.iter().collect::<Vec<_>>());

        let mut step = loss.device().step_for(outputs);
        let mut updated = Vec::new();
        for (position, gradient) in positions.into_iter().zip(gradients) {
            if let Some(gradient) = gradient {
                step = self.add_update(step, &self.states[position], &gradient);
                updated.push(position);
            }
        }
        if updated.is_empty() {
            let message = format!(
                "the loss made at {} depends on none of the optimizer's trainable parameters; build \
                 it inside the step's closure, without `eval` or `detach` on the way",
                loss.node.origin
            );
            return Err(Error::new(ErrorKind::NoGradient, message));
        }
        Ok((step, updated))
    }

    #[track_caller]
    fn add_update(&self, step: Step, state: &State, gradient: &Tensor) -> Step {
        let State { param, moments: [first, second], steps } = state;
        let [beta1, beta2] = self.betas;
        let [unbias1, unbias2] =
            self.betas.map(|beta| 1.0 / (1.0 - beta.powf(*steps as f64 + 1.0)));
        let mean = first.tensor() * beta1 + gradient * (1.0 - beta1);
        let square = second.tensor() * beta2 + gradient.square() * (1.0 - beta2);
        let change = &mean * (self.lr * unbias1) / (square.sqrt() * unbias2.sqrt() + self.eps);
        let weight = param.tensor() * (1.0 - self.lr * self.weight_decay) - change;
        step.update(first, mean).update(second, square).update(param, weight)
    }
}
