//! Parameters with a learning rate or a weight decay of their own.

use rustc_hash::FxHashSet;

use super::{Optimizer, Rule, checked};
use crate::Param;
use crate::nn::Module;

/// Some of an optimizer's parameters, and the settings in which they differ from the rest.
///
/// ```
/// use tightrope::optim::{AdamW, Group};
/// use tightrope::{Device, nn::Linear};
///
/// let model = [4, 2].map(|outputs| Linear::new(&Device::cpu(), 4, outputs));
/// let optimizer = AdamW::new(&model)
///     .lr(1e-4)
///     .group(Group::of(&model[1]).lr(1e-2))
///     .group(Group::matching(&model, |path, _| path.ends_with("bias")).weight_decay(0.0));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Group {
    params: Vec<Param>,
    own: Overrides,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Overrides {
    pub lr: Option<f64>,
    pub weight_decay: Option<f64>,
}

impl Group {
    /// All of a module's parameters.
    pub fn of(module: &(impl Module + ?Sized)) -> Self {
        Self::matching(module, |_, _| true)
    }

    /// Those of a module's parameters that `belongs` accepts, given each with its path.
    pub fn matching(
        module: &(impl Module + ?Sized),
        belongs: impl Fn(&str, &Param) -> bool,
    ) -> Self {
        let members =
            module.named_params().into_iter().filter(|(path, param)| belongs(path, param));
        Self { params: members.map(|(_, param)| param).collect(), own: Overrides::default() }
    }

    /// Sets their learning rate. A schedule scales it, and [`Optimizer::set_lr`] leaves it alone.
    #[track_caller]
    pub fn lr(mut self, lr: f64) -> Self {
        self.own.lr = Some(checked("lr", lr));
        self
    }

    /// Sets their weight decay.
    #[track_caller]
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.own.weight_decay = Some(checked("weight_decay", weight_decay));
        self
    }
}

impl<R: Rule> Optimizer<R> {
    /// Gives a group its settings. Where groups overlap, the last to name a setting decides it.
    ///
    /// # Panics
    /// If the group has none of the optimizer's parameters.
    #[track_caller]
    pub fn group(mut self, group: Group) -> Self {
        let members: FxHashSet<usize> = group.params.iter().map(Param::identity).collect();
        let mut found = (self.tracked.iter_mut())
            .filter(|tracked| members.contains(&tracked.param.identity()))
            .peekable();
        assert!(found.peek().is_some(), "group: it has none of the optimizer's parameters");
        for tracked in found {
            tracked.own.lr = group.own.lr.or(tracked.own.lr);
            tracked.own.weight_decay = group.own.weight_decay.or(tracked.own.weight_decay);
        }
        self
    }
}
