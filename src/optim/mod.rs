//! Optimizers. A step plans the forward pass, the backward pass and the update together.

mod adamw;

pub use adamw::AdamW;

use crate::Tensor;

/// What a step's closure returns: the loss, or an array or vector of the loss and then metrics.
///
/// The step returns the same, evaluated.
pub trait Outputs: sealed::Outputs {}

mod sealed {
    use crate::Tensor;

    pub trait Outputs: Send {
        fn tensors(&mut self) -> &mut [Tensor];
    }
}

macro_rules! outputs {
    ($([$($generics:tt)*] $type:ty => $slice:expr),*) => {$(
        impl<$($generics)*> Outputs for $type {}

        impl<$($generics)*> sealed::Outputs for $type {
            fn tensors(&mut self) -> &mut [Tensor] {
                $slice(self)
            }
        }
    )*};
}

outputs!(
    [] Tensor => std::slice::from_mut,
    [] Vec<Tensor> => Vec::as_mut_slice,
    [const N: usize] [Tensor; N] => <[Tensor; N]>::as_mut_slice
);
