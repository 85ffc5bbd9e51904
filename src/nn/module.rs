//! Models as trees of named parameters.

use rustc_hash::FxHashSet;

use crate::Param;

/// Something that has parameters. [`module!`](crate::module) implements it for a struct.
pub trait Module {
    /// Shows each child to the visitor.
    fn visit(&self, visitor: &mut Visitor);

    /// Every parameter with its dotted path, such as `blocks.0.attention.weight`. A tied one
    /// appears once, under its first path.
    fn named_params(&self) -> Vec<(String, Param)> {
        let mut visitor =
            Visitor { path: Vec::new(), seen: FxHashSet::default(), found: Vec::new() };
        self.visit(&mut visitor);
        visitor.found
    }

    /// Every parameter, once.
    fn params(&self) -> Vec<Param> {
        self.named_params().into_iter().map(|(_, param)| param).collect()
    }
}

/// Collects the parameters of a [`Module`].
#[derive(Debug)]
pub struct Visitor {
    path: Vec<String>,
    seen: FxHashSet<usize>,
    found: Vec<(String, Param)>,
}

impl Visitor {
    /// Visits a parameter or a module under `name`.
    pub fn child(&mut self, name: &str, child: &(impl Module + ?Sized)) {
        self.path.push(name.to_owned());
        child.visit(self);
        self.path.pop();
    }
}

/// Implements [`Module`](crate::nn::Module) for a struct, given the fields that hold parameters.
///
/// ```
/// use tightrope::nn::{Linear, Module};
/// use tightrope::{Device, module};
///
/// struct Mlp {
///     layers: Vec<Linear>,
/// }
/// module!(Mlp { layers });
///
/// let mlp = Mlp { layers: vec![Linear::new(&Device::cpu(), 4, 2)] };
/// assert_eq!(mlp.named_params()[1].0, "layers.0.bias");
/// ```
#[macro_export]
macro_rules! module {
    ($type:ty { $($field:ident),+ $(,)? }) => {
        impl $crate::nn::Module for $type {
            fn visit(&self, visitor: &mut $crate::nn::Visitor) {
                $(visitor.child(stringify!($field), &self.$field);)+
            }
        }
    };
}

impl Module for Param {
    fn visit(&self, visitor: &mut Visitor) {
        if visitor.seen.insert(self.identity()) {
            visitor.found.push((visitor.path.join("."), self.clone()));
        }
    }
}

impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor) {
        for (position, child) in self.iter().enumerate() {
            visitor.child(&position.to_string(), child);
        }
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().for_each(|inner| inner.visit(visitor));
    }
}

macro_rules! transparent {
    ($([$($generics:tt)*] $type:ty => $inner:ty),*) => {$(
        impl<$($generics)*> Module for $type {
            fn visit(&self, visitor: &mut Visitor) {
                <$inner>::visit(self, visitor);
            }
        }
    )*};
}

transparent!(
    [M: Module] Vec<M> => [M],
    [M: Module, const N: usize] [M; N] => [M],
    [M: Module + ?Sized] &M => M,
    [M: Module + ?Sized] Box<M> => M
);
