//! The forms in which a closure may return tensors.

use super::Tensor;

/// A tensor, or an array or a vector of them. For an optimizer's step, the first is the loss and
/// the others are metrics.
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
