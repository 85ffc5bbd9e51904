//! The user's say in what is stored.

/// What to do with a forward value that the backward pass needs.
///
/// Apply one to a tensor with [`Tensor::hint`](crate::Tensor::hint), or to all that a closure makes
/// with [`Hint::scope`]. Without hints the planner chooses by cost, which is usually better.
///
/// ```
/// use tightrope::{Device, ErrorKind, Hint, Tensor};
///
/// let device = Device::cpu();
/// let x = Tensor::randn(&device, [64, 64]).eval()?;
/// let squares = x.square().hint(Hint::NeverStore);
/// assert!(device.plan([&squares.sum(1)]).is_ok());
/// assert_eq!(device.plan([&squares.matmul(&x)]).unwrap_err().kind(), ErrorKind::WouldStore);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hint {
    /// Store it rather than fuse it, and leave the rest to the planner.
    Store,
    /// Keep it on the device, even if the step then does not fit.
    Keep,
    /// Drop it after the forward pass and compute it again, even if there is room.
    Recompute,
    /// Move it to the offload tier after the forward pass, even if there is room. On a device
    /// without a tier the planner chooses.
    Offload,
    /// Never write it to memory, not even in pieces. This one is a guarantee: if it cannot be
    /// fused into all of its users, planning fails and says why.
    NeverStore,
}
